"""Count model FLOPs: the matmul work that the model's math requires, whichever kernels carry it out.

This is the numerator of MFU. A multiply-add counts as 2 FLOPs, and elementwise operators count as 0.

  matmul       (M, K) @ (K, N)                    2 M K N
  attention    B×H queries of length L, S keys    2 B H L S (d_qk + d_v), twice that in backward
  convolution                                     2 × output elements × weight elements per output channel
  RNN                                             2 × tokens × elements of the weight matrices

Attention counts the whole L × S matrix even when it is causal. Recomputation does not count, nor do gradients
that nothing needs. So the count is the same for every kernel, and with or without checkpointing.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from stepbench.compat.autograd_graph import current_node
from stepbench.compat.dispatch import TorchDispatchMode
from stepbench.compat.recomputation import is_recomputing
from stepbench.meters.needed_gradients import needed_gradients, of_attention, of_linear

_FUSED_ATTENTION = "_scaled_dot_product"
_FUSED_RECURRENT = ("mkldnn_rnn_layer", "_cudnn_rnn")
# torch has no formulas for the forms that work in place.
_OUT_OF_PLACE = {torch.ops.aten.addmm_: torch.ops.aten.addmm, torch.ops.aten.baddbmm_: torch.ops.aten.baddbmm}
_DTYPE_NAMES = {torch.float64: "fp64", torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


class FlopCounter(TorchDispatchMode):
    """Adds up the FLOPs of the operators that run under it. Set `in_backward` before the backward pass.

    Unlike torch's own counter, it counts fused attention and grouped matmuls, and skips recomputation.
    """

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.in_backward = False
        self.saw_sdpa = False
        self.saw_grouped_mm = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        # The math kernel has a softmax of its own.
        self.saw_sdpa |= name.startswith(_FUSED_ATTENTION) or name == "_safe_softmax"
        self.saw_grouped_mm |= "grouped_mm" in name
        if not (self.in_backward and is_recomputing()):
            self.flops += _needed_flops(func, args, kwargs, result)
        return result


def _needed_flops(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    """Return `matmul_flops`, less the gradients that a fused backward kernel computes but nothing needs."""
    flops = matmul_flops(func, args, kwargs, result)
    if not (flops and (needed := needed_gradients(current_node()))):
        return flops
    name = func.overloadpacket.__name__
    if not (name.startswith(_FUSED_ATTENTION) and name.endswith("_backward")):
        return of_linear(flops, needed)
    query, key, value = args[1:4]
    return of_attention(query.shape[:-1].numel() * key.shape[-2], query.shape[-1], value.shape[-1], needed)


def matmul_flops(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    """Return the FLOPs of one operator call, or 0 for an operator without matmuls."""
    name = func.overloadpacket.__name__
    if name.startswith(_FUSED_ATTENTION):
        return _attention_flops(args, backward=name.endswith("_backward"))
    if name.removesuffix("_backward") == "attend":  # ours, whose backward also starts with the query
        return _attention_flops(args, backward=False) * (2 if name.endswith("_backward") else 1)
    if name == "gemm_4bit":  # bitsandbytes' forward pass. Its third argument is the weight's shape
        return int(2 * args[0].numel() * args[2][0])
    if name == "convolution_backward":
        return _convolution_backward_flops(args)
    if name.removesuffix("_backward") in _FUSED_RECURRENT:
        return _recurrent_flops(name, args)
    if "grouped_mm" in name:  # also transformers' fallback, whose backward gives both gradients
        return _grouped_flops(*args[:2]) * (2 if name.endswith("backward") else 1)
    formula = flop_registry.get(_OUT_OF_PLACE.get(func.overloadpacket, func.overloadpacket))
    operands = [arg for arg in args if not isinstance(arg, torch.dtype)]  # older formulas lack `out_dtype`
    return int(formula(*operands, **kwargs, out_val=result)) if formula else 0


def _attention_flops(args: Sequence[Any], backward: bool) -> int:
    """Count as for eager attention: two matmuls forward and four backward, over the full score matrix."""
    query, key, value = args[1:4] if backward else args[:3]
    scores = query.shape[:-1].numel() * key.shape[-2]
    return int((4 if backward else 2) * scores * (query.shape[-1] + value.shape[-1]))


def _convolution_backward_flops(args: Sequence[Any]) -> int:
    """Count each gradient as one forward pass. torch's formula ignores `groups` in one of them."""
    output_gradient, inputs, weight, transposed, wanted = *args[:3], args[7], args[10]
    forward = 2 * (inputs if transposed else output_gradient).numel() * weight.shape[1:].numel()
    return int(forward * sum(wanted[:2]))


def _recurrent_flops(name: str, args: Sequence[Any]) -> int:
    """Count one matmul per token and weight matrix, and in backward one for each gradient that is needed."""
    inputs, backward = args[0], name.endswith("_backward")
    if name.startswith("mkldnn"):  # one direction of one layer
        matrices, on_inputs = args[1:3], args[1:2]
    else:  # cuDNN: all layers and directions, with args[2] tensors for each
        matrices = [weight for weight in args[1] if weight.ndim == 2]
        directions = 2 if args[17 if backward else 13] else 1
        on_inputs = args[1][:: args[2]][:directions]
    entries = sum(matrix.numel() for matrix in matrices)
    if backward:
        entries += sum(matrix.numel() for matrix in matrices if matrix.requires_grad)
        entries -= 0 if inputs.requires_grad else sum(matrix.numel() for matrix in on_inputs)
    return int(2 * inputs.shape[:-1].numel() * entries)


def _grouped_flops(left: torch.Tensor, right: torch.Tensor) -> int:
    """Count a grouped matmul.

    A 2-D operand is split among the groups, so only 3-D @ 3-D multiplies by them.
    """
    groups = len(left) if left.ndim == right.ndim == 3 else 1
    return 2 * groups * left.shape[-2:].numel() * right.shape[-1]


def dtype_name(dtype: torch.dtype) -> str:
    """Return the name that `--precision` uses for the dtype, such as bf16, or else torch's own."""
    name = str(dtype).removeprefix("torch.")
    return "fp8" if name.startswith("float8") else _DTYPE_NAMES.get(dtype, name)
