"""Tensors without memory, and the results of operators on them.

A phantom is a plain CPU tensor at an address that no process can map, so that a stray read crashes and never
gives a wrong value. Unlike a FakeTensor it can be a module's `.data`, and views of it cost nothing.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map, tree_map_only

from stepbench.meters.dispatch import storage_id

_CPU, _META = torch.device("cpu"), torch.device("meta")
_ADDRESSES = itertools.count(2**55, 4096)


class Layout(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    storage_bytes: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes())

    def phantom(self, resized: torch.Tensor | None = None) -> torch.Tensor:
        storage = torch._C._construct_storage_from_data_pointer(next(_ADDRESSES), _CPU, self.storage_bytes)
        tensor = torch.empty(0, dtype=self.dtype) if resized is None else resized
        return tensor.set_(storage, 0, self.size, self.stride)


class Plan(NamedTuple):
    """What an operator returns for arguments of some shapes."""

    result: Any  # with meta tensors
    inputs: list[torch.Tensor]  # the meta tensors that stood for its inputs
    fresh: list[Layout]
    is_view: bool

    def build(self, inputs: Sequence[torch.Tensor]) -> Any:
        """The result, in phantoms."""
        layouts = iter(self.fresh)

        def make(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            for stand_in, given in zip(self.inputs, inputs, strict=True):
                if stand_in is leaf:
                    return given if given.shape == leaf.shape else Layout.of(leaf).phantom(given)
            return next(layouts).phantom()

        return make(self.result) if isinstance(self.result, torch.Tensor) else tree_map(make, self.result)


def tensors_of(values: Any) -> list[torch.Tensor]:
    """Those among an operator's arguments or results, in order."""
    if isinstance(values, torch.Tensor):
        return [values]
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in tensors_of(value)]
    return []


def _key(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return type(value), value


class Planner:
    """Asks meta kernels, which follow CUDA's. They are slow, so each answer is kept for the next layer."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, Plan] = {}

    def plan(self, kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Plan:
        key = kernel, _key(args), _key(list(kwargs.items())), torch.get_default_dtype()
        if key not in self._plans:
            self._plans[key] = _plan(kernel, args, kwargs)
        return self._plans[key]


def _plan(kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Plan:
    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)

    args, kwargs = tree_map_only(torch.Tensor, stand_in, (args, kwargs))
    inputs = tensors_of([args, *kwargs.values()])
    if "device" in kwargs:
        kwargs["device"] = _META
    result = kernel(*args, **kwargs)
    fresh = [tensor for tensor in tensors_of(result) if not any(tensor is given for given in inputs)]
    storages = set(map(storage_id, inputs))
    is_view = bool(fresh) and all(storage_id(tensor) in storages for tensor in fresh)
    return Plan(result, inputs, [Layout.of(tensor) for tensor in fresh], is_view)
