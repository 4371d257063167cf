"""Watching ATen operators for side effects: those that a warm-up must undo, and those that a replay would
miss.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from stepbench.compat import dispatch
from stepbench.fast.recording.bincount import IndexBounds
from stepbench.introspection.source_lines import caller

aten = torch.ops.aten
_STATIC_WITHOUT_MASK = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class NotReplayable(BaseException):
    """A call cannot be deferred: it must run at once, in every step.

    It is a BaseException, so that an `except Exception` in library code does not catch it.
    """


class SideEffectProbe(dispatch.TorchDispatchMode):
    """A dispatch mode that logs in-place writes, and raises NotReplayable for what a graph cannot do.

    It may be entered several times. `undo` reverts all writes to tensors that existed before.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._created: dict[int, StorageWeakRef] = {}  # a weak reference keeps the id from being reused
        self._before: list[tuple[Tensor, Tensor]] = []
        self._uses = Counter[int]()
        self._bounds = IndexBounds()
        self._uniform: list[Tensor] = []
        self.rng_calls = 0  # from the device's generator
        self.cpu_rng_calls: list[Callable[[], object]] = []  # whose only effect is to advance the generator

    @property
    def written(self) -> list[Tensor]:
        """The tensors that existed before and were written to."""
        return [target for target, _ in self._before]

    def is_new(self, tensor: Tensor) -> bool:
        """Whether the tensor's storage was allocated under this mode."""
        return _storage(tensor) in self._created

    def uses(self, tensor: Tensor) -> int:
        """How often the tensor's storage was an operand, not counting views."""
        return self._uses[_storage(tensor)]

    def undo(self) -> None:
        for target, values in reversed(self._before):
            if target.shape == values.shape:  # a buffer that was resized is the snapshot's to put back
                target.data.copy_(values)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = dispatch.tensors_among((*args, *kwargs.values()))
        if dispatch.talks_to_ranks(func):  # one rank alone may meet a new shape, and warm up
            _refuse("talks to other ranks")
        if any(map(isinstance, (*args, *kwargs.values()), itertools.repeat(torch.Generator))):
            _refuse("uses its own torch.Generator")
        is_dynamic = _has_dynamic_shape(func, args, kwargs) and not self._bounds.is_static(func, args)
        if is_dynamic and operands[0].device == self._device:
            _refuse("waits for the GPU, for a shape that depends on values")
        for target in (*dispatch.written(func, args, kwargs), *dispatch.running_statistics(func, args)):
            self._before_write(func, target)
        if not func.is_view:
            self._uses.update(map(_storage, operands))
        result = func(*args, **kwargs)
        self._bounds.note(func, args, kwargs, result)
        results = dispatch.tensors_among(result)
        given = set() if func is aten.lift_fresh.default else set(map(_storage, operands))
        for output in results:
            if (storage := _storage(output)) and storage not in given:
                self._created[storage] = StorageWeakRef(output.untyped_storage())
        to_host = func.overloadpacket in (aten._to_copy, aten.copy_) and results[0].device != self._device
        if to_host and any(operand.device == self._device for operand in operands):
            _refuse("copies between the CPU and the GPU")
        self._track_rng_calls(func, args, kwargs, results)
        return result

    def _before_write(self, func: Any, target: Tensor) -> None:
        """Save a copy of an existing tensor that is about to be written to."""
        if self.is_new(target):
            return
        if torch.Tag.inplace_view in func.tags:
            _refuse("changes a tensor's shape in place")
        if target.device != self._device:
            _refuse("writes into a tensor on another device")
        if not any(target.is_set_to(earlier) for earlier, _ in self._before):
            self._before.append((target.detach(), target.detach().clone()))

    def _track_rng_calls(self, func: Any, args: Any, kwargs: Any, results: list[Tensor]) -> None:
        """Count the device's RNG calls, and refuse random numbers from the CPU, which a replay would not
        renew.

        There is one exception. LayerDrop evaluates `torch.rand(()) < rate` even at a rate of 0, where the
        number cannot matter. Such a call is repeated after each replay, to keep the CPU's generator in step
        with eager.
        """
        drawn = torch.Tag.nondeterministic_seeded in func.tags and bool(results)
        on_host = drawn and results[0].device != self._device
        self.rng_calls += drawn and not on_host
        uses_draw = any(given is draw for draw in self._uniform for given in dispatch.tensors_among(args))
        if on_host and func is aten.rand.default:
            self._uniform += results
            self.cpu_rng_calls.append(lambda: func(*args, **kwargs))
        elif uses_draw and func is aten.detach.default:
            self._uniform += results
        elif on_host or (uses_draw and not (func is aten.lt.Scalar and args[1] <= 0)):
            _refuse("uses a random number drawn on the CPU")


def _refuse(what: str) -> NoReturn:
    raise NotReplayable(f"{caller()} {what}")


def _has_dynamic_shape(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the shape of the operator's result depends on tensor values."""
    if func.overloadpacket is aten._pack_padded_sequence:
        return True
    if torch.Tag.dynamic_output_shape not in func.tags or kwargs.get("output_size") is not None:
        return False
    return dispatch.has_mask(args[1]) if func.overloadpacket in _STATIC_WITHOUT_MASK else True


def _storage(tensor: Tensor) -> int:
    """An id of the tensor's storage, or 0 if it has none of its own."""
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return dispatch.storage_id(tensor) if plain else 0
