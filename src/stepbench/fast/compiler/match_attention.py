"""The FX pass of `attend`: replace calls of SDPA, and `unpad`'s of FlashAttention, by our kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from stepbench.fast.compiler.match_linear import example
from stepbench.fast.kernels.arguments import MAX_ELEMENTS, MAX_SEQ_LEN
from stepbench.fast.ops.attention import attend, attend_packed
from stepbench.fast.ops.varlen_attention import flash

_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_HEAD_DIMS = (16, 32, 64)
_PACKED_HEAD_DIMS = (*_HEAD_DIMS, 128)  # cuDNN, which is faster at 128, takes no packed sequences
_MAX_DENSE_SEQ_LEN = 256  # without a mask or dropout, cuDNN is faster for more keys than this
_UNUSUAL = "the attention has unusual shapes or options"


def replace_attention(graph: fx.Graph) -> tuple[bool, str | None]:
    """Replace each call that qualifies. Returns whether any did, and why the last other did not."""
    replaced, reason = False, None
    for node in graph.find_nodes(op="call_function", target=functional.scaled_dot_product_attention):
        given: dict[str, Any] = {**dict(zip(_ARGUMENTS, node.args, strict=False)), **node.kwargs}
        if why_not := _unsupported_reason(node, given):
            reason = why_not
            continue
        output = example(node)
        scale = float(given.get("scale") or int(output.shape[-1]) ** -0.5)
        options = (given.get("is_causal", False), scale, float(given.get("dropout_p", 0)))
        # Keep SDPA's output layout. It decides whether a later reshape is a view or a copy.
        order = (*sorted(range(3), key=output.stride, reverse=True), 3)
        arguments = (*map(given.get, _ARGUMENTS[:4]), output.dtype, *options, order)
        _replace(node, attend, arguments)
        replaced = True
    for node in graph.find_nodes(op="call_function", target=flash):
        if why_not := _unsupported_when_packed(node):
            reason = why_not
            continue
        query, key, value, _, tiles, longest, window, *options = node.args
        _replace(node, attend_packed, (query, key, value, tiles, longest, window == (None, 0), *options))
        replaced = True
    return replaced, reason


def _replace(node: fx.Node, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    with node.graph.inserting_before(node):
        new = node.graph.call_function(function, arguments)
    node.replace_all_uses_with(new, propagate_meta=True)
    node.graph.erase_node(node)


def _unsupported_by_kernels(
    node: fx.Node, key: torch.Tensor, value: torch.Tensor, dropout_p: Any, scale: Any, is_causal: Any = None
) -> str | None:
    """What rules out our kernels, whether or not the sequences are packed."""
    if example(node).numel() >= MAX_ELEMENTS:
        return "the attention output has 2**31 elements or more"
    if example(node).dtype.itemsize != 2:
        return "the attention is not in bf16 or fp16"
    if any(isinstance(arg, fx.Node) for arg in (dropout_p, scale, is_causal)):
        return "the attention's `dropout_p`, `scale` or `is_causal` is not a constant"
    if key.shape != value.shape or not (0 <= dropout_p < 1 and (scale is None or scale > 0)):
        return _UNUSUAL
    return None


def _unsupported_when_packed(node: fx.Node) -> str | None:
    """Why our kernels cannot run this call of `flash`."""
    arguments: Any = node.args
    query, key, value = map(example, arguments[:3])
    window, scale, dropout_p = arguments[-3:]
    if reason := _unsupported_by_kernels(node, key, value, dropout_p, scale):
        return reason
    if window not in ((None, 0), (None, None)):
        return "its kernels have no sliding window for packed sequences"
    if query.shape[3] not in _PACKED_HEAD_DIMS:
        return "its kernels for packed sequences are for head dims of 16, 32, 64 or 128"
    return None


def _unsupported_reason(node: fx.Node, given: dict[str, Any]) -> str | None:
    """Why our kernels cannot, or should not, run this call. `given` has its arguments by name."""
    query, key, value = (example(given[name]) for name in _ARGUMENTS[:3])
    dropout_p, scale = given.get("dropout_p", 0), given.get("scale")
    if not all(sdpa_flags()) or any("sdpa_kernel" in str(other.target) for other in node.graph.nodes):
        return "one of SDPA's backends is turned off, as by `sdpa_kernel`"
    if given.get("attn_mask") is not None and example(given["attn_mask"]).dtype != torch.bool:
        return "the attention has a bias, or a mask that is not boolean"
    if reason := _unsupported_by_kernels(node, key, value, dropout_p, scale, given.get("is_causal")):
        return reason
    plain = query.ndim == key.ndim == 4 and query.shape[0] == key.shape[0]
    plain = plain and query.numel() > 0 and key.numel() > 0 and query.shape[1] % key.shape[1] == 0
    if not (plain and example(node).stride(3) == 1):
        return _UNUSUAL
    if query.shape[3] not in _HEAD_DIMS or query.shape[2] > MAX_SEQ_LEN or key.shape[2] > MAX_SEQ_LEN:
        return f"its kernels are for head dims of 16, 32 or 64, and up to {MAX_SEQ_LEN} tokens"
    is_dense = not (dropout_p or given.get("is_causal") or given.get("attn_mask"))
    if is_dense and key.shape[2] > _MAX_DENSE_SEQ_LEN:
        return f"cuDNN is faster beyond {_MAX_DENSE_SEQ_LEN} tokens, if there is no mask or dropout"
    return None


def sdpa_flags() -> tuple[bool, ...]:
    """Which SDPA backends are enabled. Compiled code depends on these, but Dynamo has no guard for them."""
    cuda = torch.backends.cuda
    fused = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    return *fused, cuda.math_sdp_enabled()
