"""Dispatch modes, fake tensors, and what a mode needs to know of an operator and its arguments."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

aten = torch.ops.aten
disable_current_modes = _disable_current_modes
_NESTED, _SEQUENCES = (tuple, list, dict), {tuple, list}
_SCALARS = {int, float, bool, type(None)}
_BATCH_NORMS = (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm)


def schema_of(op: Any) -> Any:
    return op._schema


def op_name(op: Any) -> str:
    """Return the operator's name without its namespace or overload: `addmm` for `aten.addmm.default`."""
    return str(op._opname)


def storage_id(tensor: Tensor) -> int:
    """Return a number that identifies the tensor's storage while it is alive, even if it has no memory."""
    return int(tensor.untyped_storage()._cdata)


def arguments_by_name(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All the arguments of an operator's call, with the defaults that it leaves out."""
    declared = func._schema.arguments
    defaults = {argument.name: argument.default_value for argument in declared}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that an operator writes to."""
    if not (names := _written_names(func)):
        return []
    given = arguments_by_name(func, args, kwargs)
    return [t for t in tensors_among([given[name] for name in names]) if t.layout == torch.strided]


@functools.cache
def _written_names(func: Any) -> list[str]:
    return [arg.name for arg in func._schema.arguments if arg.alias_info and arg.alias_info.is_write]


def tensors_among(value: Any) -> list[Tensor]:
    """The tensors in an operator's arguments or result, in order.

    pytree would be too slow for a mode. The usual types need no call here, since a probe logs each call.
    """
    found: list[Tensor] = []
    for item in value if type(value) in _SEQUENCES else (value,):
        if type(item) in _SCALARS:
            continue
        if type(item) is Tensor or isinstance(item, Tensor):
            found += [item]
        elif isinstance(item, _NESTED) and item:
            found += tensors_among([*(item.values() if isinstance(item, dict) else item)])
    return found


def running_statistics(func: Any, args: Sequence[Any]) -> list[Any]:
    """Return the running mean and variance that a batch norm call updates in training.

    The operator's schema does not declare these writes. Its output does not depend on them.
    """
    if func.overloadpacket not in _BATCH_NORMS or not args[5]:
        return []
    return [value for value in args[3:5] if value is not None]


def has_mask(indices: Sequence[Tensor | None]) -> bool:
    """Whether any of the indices is a boolean mask."""
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)


def talks_to_ranks(func: Any) -> bool:
    """Whether the operator is a torch.distributed collective or point-to-point call."""
    return "c10d" in func.namespace


def is_functional_collective(func: Any) -> bool:
    """Whether it is one of DTensor's collectives, which return a new tensor as other operators do."""
    return func.namespace == "_c10d_functional" and not func.name().endswith(("wait_tensor", "_autograd"))
