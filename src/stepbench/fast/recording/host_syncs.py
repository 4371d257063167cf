"""Host-device syncs in a forward pass, which a CUDA graph capture does not allow.

There are two kinds: reading a value from the GPU, as `if mask.all():` does, and uploading a CPU tensor. The
warm-up records both with `SyncRecorder`. During the capture, `SyncPlayer` returns the recorded results.

A value that was read may differ for another batch. So the read is kept as a *value guard*, together with the
operators that computed it from the batch. A graph is replayed only for batches that give the same values, so
it always takes the branches that eager mode would.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from stepbench.base.errors import UnsupportedError
from stepbench.compat.dispatch import TorchDispatchMode, schema_of, storage_id, tensors_among, written
from stepbench.compat.pytree import tree_leaves, tree_map_only
from stepbench.compat.tensors import uploads_visible_to_modes
from stepbench.fast.recording.bincount import minlength_of, static_bincount
from stepbench.introspection.source_lines import caller

T = TypeVar("T")

aten = torch.ops.aten
_READS = (aten._local_scalar_dense, aten.equal, aten.allclose, aten.is_nonzero, aten.item)
_TAKE_HOST_TENSORS = (aten._to_copy, aten.copy_, aten.index, aten.index_put, aten.index_put_)


class _Call(NamedTuple):
    """One call of an ATen operator."""

    func: Any
    arguments: Any  # args and kwargs
    result: Any


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor in a recorded call."""

    number: int


@dataclass
class ValueGuards:
    """A small program that recomputes the values that a forward pass branched on."""

    calls: list[_Call]  # with slots in place of tensors; a read's result is its expected value
    sources: dict[_Slot, int]  # positions among the tensors that a pass starts from

    def check(self, sources: Sequence[Tensor], device: torch.device) -> bool:
        """Whether these sources give the recorded values. It waits for the GPU unless they are on the CPU."""
        if all(sources[position].is_cpu for position in self.sources.values()):
            device = torch.device("cpu")
        values = {
            slot: sources[at].detach().to(device, copy=self._writes) for slot, at in self.sources.items()
        }

        def filled(value: Any) -> Any:  # it runs in every step, and a pytree map would take most of the time
            if type(value) is _Slot:
                return values[value]
            if type(value) in (list, tuple):
                return [filled(item) for item in value]
            return value.to(device, copy=True) if isinstance(value, Tensor) else value

        for func, (args, kwargs), expected in self.calls:
            named = {key: device if key == "device" else filled(value) for key, value in kwargs.items()}
            result = func(*filled(args), **named)
            if type(expected) is _Slot:
                values[expected] = result
            elif func.overloadpacket not in _READS:
                values.update(zip(tree_leaves(expected), tree_leaves(result), strict=True))
            elif result != expected:
                return False
        return True

    @functools.cached_property
    def _writes(self) -> bool:
        return any(schema_of(call.func).is_mutable for call in self.calls)


class RecordedSyncs(NamedTuple):
    """What `SyncRecorder` saw in the warm-up, in order."""

    value_guards: ValueGuards
    read_values: list[Any]
    uploads: list[Tensor]
    operators: list[Any]


class HostSyncMode(TorchDispatchMode):
    """The dispatch mode that the recorder and the player share."""

    # Each subclass defines these two methods.
    _dispatch: Callable[[Any, Sequence[Any], dict[str, Any]], Any]
    _upload: Callable[[Tensor], Tensor]

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._entered = device, False
        self.operators: list[Any] = []  # those that ran outside compiled code

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with uploads_visible_to_modes(), self:
                self._entered = True
                yield
        finally:
            self._entered = False

    @contextlib.contextmanager
    def outside(self) -> Iterator[None]:
        """Leave the mode for the context, because Dynamo does not compile under a dispatch mode."""
        if not self._entered:
            yield
            return
        self.__exit__(None, None, None)
        self._entered = False
        try:
            yield
        finally:
            self._entered = True
            self.__enter__()

    def as_in_warm_up(self, choose: Callable[["SyncRecorder"], T]) -> T:
        """Return `choose(recorder)`, which runs only in the warm-up. The capture gets the same result.

        It may read any value, and leaves no guard. So its result must be right for every batch, or the caller
        must add a guard for it.
        """
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators.append(func)
        if (length := minlength_of(func, args)) and args[0].device == self._device:
            return static_bincount(args[0], length)  # the probe has refused it unless this is the same
        return self._dispatch(func, args, kwargs or {})

    def _is_read(self, func: Any, args: Sequence[Any]) -> bool:
        return func.overloadpacket in _READS and args[0].device == self._device

    def _with_uploads(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        """The arguments, with each CPU tensor that the operator would upload replaced by its GPU copy."""
        if func.overloadpacket not in _TAKE_HOST_TENSORS or self._device.type == "cpu":
            return args
        if (kwargs.get("device") or args[0].device).type != self._device.type:
            return args
        return tree_map_only(Tensor, lambda t: self._upload(t) if t.is_cpu else t, args)  # type: ignore[no-any-return]


class SyncRecorder(HostSyncMode):
    """Records the syncs of a real forward pass, and sets `unsupported_reason` if one rules out a graph.

    It tracks which tensors are *known*: computed from the sources and from constants by deterministic
    operators. Only those may be read or uploaded.
    """

    def __init__(self, device: torch.device, sources: Sequence[Tensor]) -> None:
        """`sources` are the tensors that a guard may start from, such as the batch and the buffers."""
        super().__init__(device)
        self._sources = sources
        self._known = {id(tensor) for tensor in sources}  # follow from the sources and from constants
        self._overwritten: dict[int, StorageWeakRef] = {}  # the reference keeps the id from being reused
        self._calls: list[_Call] = []
        self.read_values: list[Any] = []
        self.uploads: list[Tensor] = []
        self.unsupported_reason: str | None = None

    def _dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is aten.lift_fresh.default:
            self._note(_Call(aten.clone.default, ((args[0].clone(),), {}), args[0]))
            return func(*args)
        result = func(*self._with_uploads(func, args, kwargs), **kwargs)
        repeatable = torch.Tag.nondeterministic_seeded not in func.tags and "empty" not in func.__name__
        known = (
            repeatable and func.namespace == "aten" and all(map(self.is_known, tensors_among((args, kwargs))))
        )
        if self._is_read(func, args):
            self.read_values.append(result)
            read = _Call(func, args, result)
            if known and (isinstance(result, bool) or not self._guards_for([read]).sources):
                self._calls.append(_Call(func, (args, kwargs), result))
            else:
                self._refuse("reads a value from the GPU")
        elif known and tensors_among(result):
            self._note(_Call(func, (args, kwargs), result))
        elif schema_of(func).is_mutable:
            for tensor in written(func, args, kwargs):
                self._overwritten[storage_id(tensor)] = StorageWeakRef(tensor.untyped_storage())
        return result

    def as_in_warm_up(self, choose: Callable[["SyncRecorder"], T]) -> T:
        with self.outside():
            self.read_values.append(chosen := choose(self))
        return chosen

    def has_value_guards(self) -> bool:
        """Whether a read so far has become a guard."""
        return bool(self.recorded().value_guards.calls)

    def _refuse(self, what: str) -> None:
        self.unsupported_reason = self.unsupported_reason or f"{caller()} {what}"

    def _note(self, call: _Call) -> None:
        self._calls.append(call)
        self._known.update(map(id, tensors_among(call.result)))

    def is_known(self, tensor: Tensor) -> bool:
        """Whether the tensor follows from the sources and from constants."""
        is_tracked = id(tensor) in self._known and tensor.layout == torch.strided
        return is_tracked and storage_id(tensor) not in self._overwritten

    def _upload(self, tensor: Tensor) -> Tensor:
        if not self.is_known(tensor):
            self._refuse("copies a tensor to the GPU in every step")
        self.uploads.append(tensor.detach().to(self._device))
        return self.uploads[-1]

    def recorded(self) -> RecordedSyncs:
        """The record, with a guard for each read whose value depends on a source."""
        reads = (call for call in self._calls if call.func.overloadpacket in _READS)
        value_guards = self._guards_for([read for read in reads if self._guards_for([read]).sources])
        return RecordedSyncs(value_guards, self.read_values, self.uploads, self.operators)

    def sources_of(self, tensor: Tensor) -> set[int]:
        """The positions of the sources that a known tensor was computed from."""
        return set(self._guards_for([_Call(None, tensor, None)]).sources.values())

    def follows_from(self, tensor: Tensor, other: Tensor) -> bool:
        """Whether a known tensor was computed from the other, or shares its memory."""
        return storage_id(other) in self._behind([_Call(None, tensor, None)])[1]

    def _behind(self, reads: list[_Call]) -> tuple[list[_Call], set[int]]:
        """These reads with all the calls that they depend on, last first, and the storages that those read.

        Dependencies are followed by storage, which covers views and in-place writes.
        """
        needed = {storage_id(tensor) for read in reads for tensor in tensors_among(read.arguments)}
        kept = []
        for call in reversed(self._calls):
            results = [tensor for tensor in tensors_among(call.result) if tensor.layout == torch.strided]
            if any(call is read for read in reads) or not needed.isdisjoint(map(storage_id, results)):
                kept.append(call)
                needed.update(map(storage_id, tensors_among(call.arguments)))
        return kept, needed

    def _guards_for(self, reads: list[_Call]) -> ValueGuards:
        """A program that repeats these reads."""
        kept, needed = self._behind(reads)

        def slot(tensor: Tensor) -> object:
            return _Slot(id(tensor)) if id(tensor) in self._known else tensor

        used = _without_unread_views(kept, reads)
        calls = [_Call(call.func, *tree_map_only(Tensor, slot, call[1:])) for call in used]
        sources = {
            _Slot(id(tensor)): position
            for position, tensor in enumerate(self._sources)
            if tensor.layout == torch.strided and storage_id(tensor) in needed
        }
        return ValueGuards(calls, sources)


def _without_unread_views(last_first: list[_Call], reads: list[_Call]) -> list[_Call]:
    """The calls in their order, without the views that nothing reads."""
    calls, read = [], {id(tensor) for call in reads for tensor in tensors_among(call.arguments)}
    for call in last_first:
        if not (call.func.is_view and read.isdisjoint(map(id, tensors_among(call.result)))):
            calls.append(call)
            read.update(map(id, tensors_among(call.arguments)))
    return calls[::-1]


class SyncPlayer(HostSyncMode):
    """Stands in for each sync during the capture, with the result that the warm-up recorded."""

    def __init__(self, device: torch.device, recorded: RecordedSyncs) -> None:
        super().__init__(device)
        self._read_values, self._uploads = list(recorded.read_values), list(recorded.uploads)
        self._expected = recorded.operators

    def _dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._is_read(func, args):
            return self._next(self._read_values)
        return func(*self._with_uploads(func, args, kwargs), **kwargs)

    def _upload(self, tensor: Tensor) -> Tensor:
        return self._next(self._uploads)  # type: ignore[no-any-return]

    def as_in_warm_up(self, choose: Callable[[SyncRecorder], T]) -> T:
        return self._next(self._read_values)  # type: ignore[no-any-return]

    def _next(self, recorded: list[Any]) -> Any:
        if not recorded:
            raise UnsupportedError(f"{caller()} syncs with the CPU under capture, but did not in the warm-up")
        return recorded.pop(0)

    def require_same_operators(self) -> None:
        """Raise if the capture ran other operators than the warm-up did."""
        if list(filter(_computes, self._expected)) != list(filter(_computes, self.operators)):
            raise UnsupportedError("the forward pass takes another branch under capture")


def _computes(func: Any) -> bool:
    """False for views, allocations and copies, which autograd or a kernel's first launch may add."""
    return not (func.is_view or "empty" in func.__name__ or func.overloadpacket in (aten.set_, aten.copy_))
