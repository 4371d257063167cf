"""Gradient accumulation, with each micro-batch weighted by its number of items (tokens, for example).

The sum is kept in the parameters' own `.grad`, as in a plain loop, so `zero_grad()` and other backward passes
act as they do in eager mode. With N micro-batches, of which number i has n_i items and a mean loss with
gradient g_i:

    after each micro-batch:   grad += (n_i / n_1) * g_i / N
    before the update:        grad *= N * n_1 / sum(n_i)

The result is sum(n_i * g_i) / sum(n_i), the mean over all items. Gradients that other backward passes have
added to `.grad` are not scaled, so the step's own part is also kept separately.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stepbench.base.errors import UsageError
from stepbench.compat import tensors
from stepbench.compat.autograd_graph import post_accumulate_hooks
from stepbench.fast.ops.gradients import GradsByParam
from stepbench.fast.ops.weighted_sum import WeightedSum
from stepbench.introspection.structure import transformers_models

COUNT_KEY = "num_items"
_IGNORED_LABEL = -100

Count = float | Tensor  # a tensor where reading it would wait for the GPU


class GradAccumulator:
    """Sums the gradients of one update's micro-batches."""

    def __init__(self, accumulate: int, group: "dist.ProcessGroup | None", device: torch.device) -> None:
        self._accumulate, self._group, self._device = accumulate, group, device
        self.micro_batches = 0
        self._counted = False
        self._first: Count = 1.0
        self._total: Count = 0.0
        self._own: GradsByParam = {}  # the micro-batches' part of `.grad`
        # Each parameter, its `.grad` as we left it, and the version of that. If it is `_own` alone, it is a
        # copy-on-write clone.
        self._left: list[tuple[Tensor, Tensor, int]] = []
        self._mixed: set[Tensor] = set()  # parameters for which our part of `.grad` is no longer known

    def weigh(self, count: Count | None) -> Count:
        """Count one more micro-batch, with `count` items, and return its weight."""
        if not self.micro_batches:
            self._counted, self._total = count is not None, 0.0
            self._first = 1.0 if count is None else self._unit(count)
        if self._counted != (count is not None):
            raise UsageError(f"only some micro-batches of this update have labels or `{COUNT_KEY}`.")
        self._total = self._total + (1.0 if count is None else count)
        self.micro_batches += 1
        return 1.0 if count is None else count / self._first

    def add(
        self, gradients: GradsByParam, borrowed: bool, count: Count | None, kernel: WeightedSum | None = None
    ) -> None:
        """Add one micro-batch with `count` items. It may write into `gradients`.

        `borrowed` gradients are valid only until the next replay, so they are copied. `kernel` is that of the
        graph which they come from, if it has one.
        """
        weight = self.weigh(count)
        self._take_back()
        for param, gradient in gradients.items():
            if param.grad is not None:
                _add_to_grad(param, gradient, weight)
        if kernel:
            kernel.add_to(self._own, weight)
            return
        scale(list(gradients.values()), weight)
        later = [param for param in gradients if param in self._own]
        if dense := [p for p in later if not self._own[p].is_sparse and not gradients[p].is_sparse]:
            torch._foreach_add_([self._own[p] for p in dense], [gradients[p] for p in dense])
        for param in set(later).difference(dense):
            self._own[param] = _sum(self._own[param], gradients[param])
        first = {param: grad for param, grad in gradients.items() if param not in self._own}
        self._own |= copies_of(first) if borrowed else first

    def owns_grads(self, params: list[Tensor]) -> bool:
        """Whether these parameters' gradients come from the micro-batches alone, so that `take` may be used.

        The sums are no longer in `.grad` afterwards, until `show` or `finish`.
        """
        self._take_back()
        return not self._mixed and all(param.grad is None for param in params)

    def with_sums(self, params: list[Tensor]) -> list[Tensor]:
        """Those of these parameters for which a micro-batch had a gradient."""
        return list(filter(self._own.__contains__, params))

    def take(self, params: list[Tensor]) -> tuple[GradsByParam, Count]:
        """Like `finish`, but these parameters' sums are returned, with the factor that makes means of them.

        The caller can then apply the factor without a pass of its own over the sums.
        """
        sums, factor = {param: self._own.pop(param) for param in params}, self._factor()
        self.finish(params=list)  # for other optimizers' parameters. With a graph, none has a hook
        return sums, factor

    def show(self) -> None:
        """Put the sums so far into `.grad`, where the user expects them between micro-batches."""
        self._left = []
        for param, own in self._own.items():
            if (grad := param.grad) is None:
                plain = type(own) is Tensor and not own.is_sparse
                param.grad = grad = tensors.copy_on_write_clone(own) if plain else own.clone()
            self._left.append((param, grad, tensors.version(grad)))

    def finish(self, params: Callable[[], list[Tensor]]) -> None:
        """Leave the weighted mean in `.grad`, and start over for the next update."""
        self._take_back()
        factor, own, mixed = self._factor(), self._own, self._mixed
        self.micro_batches, self._own, self._mixed = 0, {}, set()
        if isinstance(factor, Tensor) or factor != 1:
            if mixed or any(post_accumulate_hooks(p) and p.grad is not None for p in params()):
                add_to_grads({param: g for param, g in own.items() if param.grad is None}, borrowed=False)
                raise UsageError(
                    "the micro-batches must be weighted, but a hook or several writes have mixed their "
                    "gradients with others in `.grad`, where they are left. Add the other losses in loss_fn, "
                    "and clear gradients with zero_grad(set_to_none=True)."
                )
            for param, gradient in own.items():
                if param.grad is not None:
                    _add_to_grad(param, gradient * (factor - 1))
            scale([gradient for param, gradient in own.items() if param.grad is None], factor)
        add_to_grads({param: g for param, g in own.items() if param.grad is None}, borrowed=False)

    def _factor(self) -> Count:
        """N * n_1 / sum(n_i). With several ranks, the sum is the mean of all the ranks' sums."""
        total = self._mean_over_ranks(self._total) if self._counted else self._total
        return self._accumulate * self._first / _at_least_one(total)

    def _unit(self, first: Count) -> Count:
        """n_1, the count that has a weight of 1, given that of the first micro-batch."""
        return _at_least_one(first)

    def _mean_over_ranks(self, count: Count) -> Count:
        if not self._group or self._group.size() == 1:
            return count
        total = torch.as_tensor(count, dtype=torch.float32, device=self._device).clone()
        dist.all_reduce(total, group=self._group)
        return total / self._group.size()

    def _take_back(self) -> None:
        """Find out what the user has done to each `.grad` since `show`."""
        if self._left:
            while self._left:
                self._take_one_back(*self._left.pop())
            tensors.end_copy_on_write(self._own.values())  # it copies only those whose clone is still held

    def _take_one_back(self, param: Tensor, shown: Tensor, version: int) -> None:
        """Set an untouched `.grad` to None again, and drop the sum so far if `.grad` was cleared.

        Any other `.grad` stays, and holds more than this step's part.
        """
        grad = param.grad
        is_clone = grad is shown and type(grad) is Tensor and not grad.is_sparse
        is_shared = is_clone and tensors.is_copy_on_write(grad)
        if is_shared and tensors.version(shown) == version:
            param.grad = None
        elif grad is not shown or not grad.to_dense().any():  # a write through `.data` has no version
            del self._own[param]  # zero_grad()
            self._mixed.discard(param)
        elif is_shared:  # a foreach operator has written into both
            self._mixed.add(param)
        elif tensors.version(grad) > version + 1 or not self._own[param].to_dense().isfinite().all():
            # Perhaps zero_() and then a backward pass, or nan_to_num_().
            self._mixed.add(param)


def copies_of(gradients: GradsByParam) -> GradsByParam:
    """Copies of the gradients, each with the dtype and layout of its parameter."""
    copies = {param: torch.empty_like(param) for param in gradients}
    if copies:
        torch._foreach_copy_(list(copies.values()), list(gradients.values()))
    return copies


def add_to_grads(gradients: GradsByParam, borrowed: bool) -> None:
    """Add the gradients to `.grad`, as a backward pass would. `borrowed` ones are copied, not kept."""
    first = {param: gradient for param, gradient in gradients.items() if param.grad is None}
    later = [(param, param.grad, grad) for param, grad in gradients.items() if param.grad is not None]
    if dense := [(total, grad) for _, total, grad in later if not total.is_sparse and not grad.is_sparse]:
        torch._foreach_add_(*map(list, zip(*dense, strict=True)))
    for param, total, gradient in later:
        if total.is_sparse or gradient.is_sparse:
            _add_to_grad(param, gradient)
    for param, gradient in (copies_of(first) if borrowed else first).items():
        param.grad = gradient


def count_labels(model: nn.Module, batch: Any) -> Count | None:
    """How many labels a transformers model's loss is the mean over, counted as Trainer counts them."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not isinstance(labels, Tensor):
        return None
    if isinstance(shifted := batch.get("shift_labels"), Tensor):
        labels = shifted
    elif any(map(_shifts_labels, transformers_models(model))):
        labels = labels[..., 1:]
    return as_count((labels != _IGNORED_LABEL).sum())


def as_count(value: Any) -> Count:
    """Check the user's `num_items`. A GPU tensor stays a tensor, so that nothing waits for the GPU."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return float(value) if value.is_cpu else value.detach().float().reshape(())
    if isinstance(value, int | float) and value >= 0:
        return float(value)
    raise UsageError(f"`{COUNT_KEY}` must be a count: a number or a one-element tensor, not {value!r:.60}.")


def _shifts_labels(model: Any) -> bool:
    """Whether the model has the causal loss, which never predicts the first label of a row."""
    losses = sys.modules["transformers.loss.loss_utils"]
    named = getattr(model, "loss_type", None)
    is_causal = losses.LOSS_MAPPING.get(named) is losses.ForCausalLMLoss
    if named is None:  # such a class falls back on the causal loss if it generates, as GPT2LMHeadModel does
        is_causal = model.can_generate()
    return is_causal and not getattr(model.config, "is_encoder_decoder", False)


def _at_least_one(count: Count) -> Count:
    """Replace a count of 0 by 1, to avoid dividing by it. The gradients are multiplied by 0 in that case."""
    return torch.where(count > 0, count, 1.0) if isinstance(count, Tensor) else count or 1.0


def scale(gradients: list[Tensor], factor: Count) -> None:
    """Multiply the gradients in place."""
    if gradients and (isinstance(factor, Tensor) or factor != 1):
        torch._foreach_mul_(gradients, factor)


def _sum(one: Tensor, other: Tensor) -> Tensor:
    return other + one if one.is_sparse else one + other


def _add_to_grad(param: Tensor, gradient: Tensor, weight: Count = 1.0) -> None:
    assert param.grad is not None
    if param.grad.is_sparse:
        param.grad = _sum(param.grad, gradient.to(param.dtype) * weight)
    elif isinstance(weight, Tensor):
        param.grad.add_(gradient.to(param.dtype) * weight)
    else:
        param.grad.add_(gradient, alpha=weight)
