"""Operators whose schemas hide what they read, write or share, put so that passes can rely on them."""

from collections.abc import Sequence
from typing import Any

import torch

from stepbench.graph.program import Op, Value, make_op

aten = torch.ops.aten

# The first of each pair shares its input's memory without saying so.
DECLARED_VIEWS = {
    aten._unsafe_view.default: aten.view.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}

_BATCH_NORMS = (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm)
_BLANKS = (aten.empty_like, aten.new_empty, aten.new_empty_strided)
_FILLS = {aten.zeros_like: 0, aten.new_zeros: 0, aten.ones_like: 1, aten.new_ones: 1}


def running_statistics(func: Any, args: Sequence[Any]) -> list[Value]:
    """Batch norm updates them in training, and its output does not depend on them."""
    if func.overloadpacket not in _BATCH_NORMS or not args[5]:
        return []
    return [value for value in args[3:5] if value is not None]


def without_shape_operand(op: Op) -> Op:
    """`empty_like(x)` reads nothing of x, and should neither keep it alive nor need it recomputed."""
    packet = op.func.overloadpacket
    if op.writes or not (packet in _BLANKS or packet in _FILLS):
        return op
    result = op.outputs[0].example
    fields: dict[str, Any] = {"outputs": op.outputs, "phase": op.phase, "module": op.module}
    size, options = list(result.shape), {"dtype": result.dtype, "device": result.device}
    if packet in _BLANKS:
        return make_op(aten.empty_strided.default, (size, list(result.stride())), options, **fields)
    if result.stride() == torch.empty(size, device="meta").stride():
        return make_op(aten.full.default, (size, _FILLS[packet]), options, **fields)
    return op
