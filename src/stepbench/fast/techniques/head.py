"""`head`: fuse the model's last linear layer with the cross-entropy loss.

A language model's logits, [tokens, vocabulary], are often its largest tensor. Eager code holds several
tensors of that size: the logits, their fp32 copy, the log-softmax, and the gradients. This technique
computes only the rows that have a label (`recording/capacity.py`), holds one chunk of them at a time, in the
matmul's dtype, and overwrites it with its own gradient.

The layer returns `LazyLogits`, which record what the loss does to them (`ops/lazy_logits.py`). If they reach
`F.cross_entropy`, `ops/cross_entropy.py` computes the loss. Any other use gets ordinary logits.
"""

from contextlib import AbstractContextManager, nullcontext

from stepbench.fast.ops.lazy_logits import Head, find_head
from stepbench.fast.techniques.technique import Pass, Requires, Technique


def _apply(current: Pass) -> AbstractContextManager[None]:
    if (layer := find_head(current.eager_modules)) is None:
        return nullcontext()
    gradients = current.gradients if "direct" in current.enabled else None
    head = current.state["head"] = Head(layer, gradients, current.capacity, current.is_checkpointed)
    current.before_backward.append(head.compute_kept)
    return head.deferring(lambda: not current.regions or current.regions.reached)


def _unused_reason(current: Pass) -> str | None:
    if (head := current.state.get("head")) is None:
        return "no plain nn.Linear outside the repeated blocks has more outputs than inputs"
    if head.fused:
        return None
    if head.came_first:
        return "the widest linear layer outside the repeated blocks runs before them"
    went = f"go to {head.needed_by} before they reach" if head.needed_by else "do not reach"
    return f"the logits {went} a call of cross_entropy that it supports"


TECHNIQUE = Technique(
    name="head",
    summary="fuses the last linear layer with cross-entropy, on labelled positions only and in chunks",
    fallback_order=30,
    requires=Requires.GPU | Requires.TRITON | Requires.PLAIN_PARAMS | Requires.OWN_AUTOGRAD,
    apply=_apply,
    unused_reason=_unused_reason,
)
