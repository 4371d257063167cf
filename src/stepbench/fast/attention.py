"""Attention on our own kernels, where they are quicker than SDPA's.

cuDNN's and flash's take three to seven launches for a backward pass, and draw dropout's numbers twice.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from stepbench.fast.layers import example

_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_WIDTHS = (16, 32, 64)
LONGEST, KEYS_IN_A_WORD = 1024, 64
_LONGEST_DENSE = 256
_HEADS_SIDE_BY_SIDE = (0, 2, 1, 3)  # as linear layers have them
_MOST_ENTRIES = 2**31  # for offsets of 32 bits


def replace_attention(graph: fx.Graph) -> tuple[bool, str | None]:
    """Whether any call of SDPA was replaced, and why the last of the others was not."""
    replaced, reason = False, None
    for node in graph.find_nodes(op="call_function", target=functional.scaled_dot_product_attention):
        given: dict[str, Any] = {**dict(zip(_ARGUMENTS, node.args, strict=False)), **node.kwargs}
        if obstacle := _obstacle(node, given):
            reason = obstacle
            continue
        output = example(node)
        scale = float(given.get("scale") or int(output.shape[-1]) ** -0.5)
        options = (given.get("is_causal", False), scale, float(given.get("dropout_p", 0)))
        # SDPA's layout, on which it depends whether a later reshape is a view or a copy.
        order = (*sorted(range(3), key=output.stride, reverse=True), 3)
        with graph.inserting_before(node):
            new = graph.call_function(
                attend, (*map(given.get, _ARGUMENTS[:4]), output.dtype, *options, order)
            )
        node.replace_all_uses_with(new, propagate_meta=True)
        graph.erase_node(node)
        replaced = True
    return replaced, reason


def _obstacle(node: fx.Node, given: dict[str, Any]) -> str | None:
    query, key, value = (example(given[name]) for name in _ARGUMENTS[:3])
    rate, scale = given.get("dropout_p", 0), given.get("scale")
    if example(node).numel() >= _MOST_ENTRIES:
        return "the attention has over 2**31 outputs"
    if not all(switches()) or any("sdpa_kernel" in str(other.target) for other in node.graph.nodes):
        return "SDPA's kernel has been chosen"
    if given.get("attn_mask") is not None and example(given["attn_mask"]).dtype != torch.bool:
        return "the attention has a bias, or a mask that is not boolean"
    if example(node).dtype.itemsize != 2:
        return "the attention is not in 16 bits"
    if any(isinstance(one, fx.Node) for one in (rate, scale, given.get("is_causal"))):
        return "the attention's options vary"
    plain = query.ndim == key.ndim == 4 and key.shape == value.shape and query.shape[0] == key.shape[0]
    plain = plain and query.numel() > 0 and key.numel() > 0 and query.shape[1] % key.shape[1] == 0
    if not (plain and example(node).stride(3) == 1 and 0 <= rate < 1 and (scale is None or scale > 0)):
        return "the attention has unusual shapes or options"
    if query.shape[3] not in _WIDTHS or query.shape[2] > LONGEST or key.shape[2] > LONGEST:
        return f"its kernels are for heads of width 16, 32 or 64, and lengths up to {LONGEST}"
    if key.shape[2] > _LONGEST_DENSE and not (rate or given.get("is_causal") or given.get("attn_mask")):
        return f"beyond a length of {_LONGEST_DENSE}, cuDNN is quicker where nothing is masked or dropped"
    return None


def switches() -> tuple[bool, ...]:
    """Compiled code has these baked in, and Dynamo does not watch them."""
    cuda = torch.backends.cuda
    fused = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    return *fused, cuda.math_sdp_enabled()


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dtype: torch.dtype,
    causal: bool,
    scale: float,
    rate: float,
    order: Sequence[int] = _HEADS_SIDE_BY_SIDE,
) -> Tensor:
    """`order` is that of the output's dimensions in memory."""
    allowed = None if mask is None else _packed(mask, query.shape[2], key.shape[2])
    seed = torch.randint(2**62, (1,), device=query.device) if rate else None
    narrow = (one.to(dtype) for one in (query, key, value))
    return _forward(*narrow, allowed, seed, order, causal, scale, rate)[0]  # type: ignore[no-any-return]


def _words_for(keys: int) -> int:
    return (keys + KEYS_IN_A_WORD - 1) // KEYS_IN_A_WORD


def _packed(mask: Tensor, queries: int, keys: int) -> Tensor:
    """As bits, for as many batches and heads as the mask has itself."""
    mask = mask[(None,) * (4 - mask.ndim)].expand(-1, -1, queries, keys)
    words = _words_for(keys)
    bits = functional.pad(mask, (0, words * KEYS_IN_A_WORD - keys)).unflatten(3, (words, KEYS_IN_A_WORD))
    return torch.sum(bits.transpose(2, 3).long() << torch.arange(KEYS_IN_A_WORD, device=mask.device), 4)


def _like(tensor: Tensor, heads: int, order: Sequence[int]) -> Tensor:
    shape = (tensor.shape[0], heads, *tensor.shape[2:])
    return torch.empty_permuted(shape, [*order], dtype=tensor.dtype, device=tensor.device)


def _readable(*tensors: Tensor) -> list[Tensor]:
    return [
        one if one.stride(3) == 1 and one.shape[2] * one.stride(2) < _MOST_ENTRIES else one.contiguous()
        for one in tensors
    ]


def _for_each_head(words: Tensor | None, query: Tensor) -> Tensor | None:
    return None if words is None else words.contiguous().expand(*query.shape[:2], -1, -1)


def _new_outputs(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    allowed: Tensor | None,
    seed: Tensor | None,
    order: Sequence[int],
    *_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    batch, heads, queries, _width = query.shape
    log_sums = query.new_empty((batch, heads, queries), dtype=torch.float32)
    words = 0 if seed is None else _words_for(key.shape[2])
    return (
        _like(query, heads, order),
        log_sums,
        query.new_empty((batch, heads, words, queries), dtype=torch.int64),
    )


def _new_gradients(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> list[Tensor]:
    """A key and a value get one for each query head that shares them."""
    return [_like(one, query.shape[1], _HEADS_SIDE_BY_SIDE) for one in (query, key, value)]


@torch.library.custom_op("stepbench::attend", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    allowed: Tensor | None,
    seed: Tensor | None,
    order: Sequence[int],
    causal: bool,
    scale: float,
    rate: float,
) -> tuple[Tensor, Tensor, Tensor]:
    from stepbench.fast.kernels import attention as kernel

    out, log_sums, kept = _new_outputs(query, key, value, allowed, seed, order)
    if seed is not None:
        kernel.draw(kept, seed, causal, rate)
    bits = (_for_each_head(allowed, query), kept if rate else None)
    kernel.launch([*_readable(query, key, value), out, *bits], [log_sums], causal, scale, rate)
    return out, log_sums, kept


@torch.library.custom_op("stepbench::attend_backward", mutates_args=())
def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    upstream: Tensor,
    allowed: Tensor | None,
    kept: Tensor | None,
    log_sums: Tensor,
    dots: Tensor,
    causal: bool,
    scale: float,
    rate: float,
) -> list[Tensor]:
    from stepbench.fast.kernels import attention as kernel

    gradients = _new_gradients(query, key, value)
    bits = (_for_each_head(words, query) for words in (allowed, kept))
    tensors = [*_readable(query, key, value, upstream), *gradients, *bits]
    kernel.launch(tensors, [log_sums.contiguous(), dots.contiguous()], causal, scale, rate)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    query, key, value, allowed, seed, _order, *ctx.options = inputs
    out, log_sums, kept = output
    ctx.save_for_backward(query, key, value, out, allowed, None if seed is None else kept, log_sums)


def _differentiate(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, out, *saved = ctx.saved_tensors
    dots = (out.float() * upstream.float()).sum(-1).contiguous()
    for_query, *shared = _backward(query, key, value, upstream, *saved, dots, *ctx.options)
    if (group := query.shape[1] // key.shape[1]) > 1:
        shared = [one.unflatten(1, (-1, group)).sum(2) for one in shared]
    return for_query, *shared, *[None] * 6


_forward.register_fake(_new_outputs)
_forward.register_autograd(_differentiate, setup_context=_save)
_backward.register_fake(_new_gradients)
