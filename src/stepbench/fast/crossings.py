"""Values that cross between the host and the GPU during a forward pass, which a capture forbids.

A rehearsal records them, and the capture is served from the record. A question about the batch, such as
whether its mask is all ones, is kept with the operations behind it and asked again of every batch. A
graph is replayed only for batches that answer as its own did, so it takes the branches that eager would.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from stepbench.core.errors import UnsupportedError
from stepbench.meters.dispatch import storage_id, written
from stepbench.meters.source_lines import caller

aten = torch.ops.aten
_READS = (aten._local_scalar_dense, aten.equal, aten.allclose, aten.is_nonzero, aten.item)
_TAKE_HOST_TENSORS = (aten._to_copy, aten.copy_, aten.index, aten.index_put, aten.index_put_)


class _Call(NamedTuple):
    func: Any
    arguments: Any  # args and kwargs
    result: Any


@dataclass(frozen=True)
class _Slot:
    number: int


@dataclass
class Questions:
    calls: list[_Call]  # with slots in place of tensors; a read's result is its answer
    sources: dict[_Slot, int]  # positions among the tensors that a pass starts from

    def answered_alike(self, sources: Sequence[Tensor], device: torch.device) -> bool:
        """On the CPU if the batch is still there. Otherwise it waits for the GPU."""
        if all(sources[position].is_cpu for position in self.sources.values()):
            device = torch.device("cpu")
        writes = any(call.func._schema.is_mutable for call in self.calls)
        values = {slot: sources[at].detach().to(device, copy=writes) for slot, at in self.sources.items()}
        for func, arguments, expected in self.calls:
            arguments = tree_map_only(Tensor, lambda constant: constant.to(device, copy=True), arguments)
            args, kwargs = tree_map_only(_Slot, values.__getitem__, arguments)
            result = func(*args, **{**kwargs, **({"device": device} if "device" in kwargs else {})})
            if func.overloadpacket not in _READS:
                values.update(zip(tree_leaves(expected), tree_leaves(result), strict=True))
            elif result != expected:
                return False
        return True


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class Crossings(TorchDispatchMode):
    """The part that a rehearsal and a capture share."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._entered = device, False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        lifted_on_cpu = torch._C._only_lift_cpu_tensors()
        torch._C._set_only_lift_cpu_tensors(True)  # or the upload in torch.tensor() is hidden from modes
        try:
            with self:
                self._entered = True
                yield
        finally:
            self._entered = False
            torch._C._set_only_lift_cpu_tensors(lifted_on_cpu)

    @contextlib.contextmanager
    def outside(self) -> Iterator[None]:
        """Dynamo does not compile under a dispatch mode."""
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

    def _is_read(self, func: Any, args: Sequence[Any]) -> bool:
        return func.overloadpacket in _READS and args[0].device == self._device

    def _with_uploads(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        if func.overloadpacket not in _TAKE_HOST_TENSORS or self._device.type == "cpu":
            return args
        if (kwargs.get("device") or args[0].device).type != self._device.type:
            return args
        return tree_map_only(Tensor, lambda t: self._upload(t) if t.is_cpu else t, args)  # type: ignore[no-any-return]

    def _upload(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError


class Recorder(Crossings):
    def __init__(self, device: torch.device, sources: Sequence[Tensor]) -> None:
        """`sources` are the batch's tensors and the buffers."""
        super().__init__(device)
        self._sources = sources
        self._known = {id(tensor) for tensor in sources}  # follow from the sources and from constants
        self._spoilt: set[int] = set()
        self._calls: list[_Call] = []
        self.answers: list[Any] = []
        self.uploads: list[Tensor] = []
        self.obstacle: str | None = None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is aten.lift_fresh.default:
            self._note(_Call(aten.clone.default, ((args[0].clone(),), {}), args[0]))
            return func(*args)
        result = func(*self._with_uploads(func, args, kwargs), **kwargs)
        repeatable = torch.Tag.nondeterministic_seeded not in func.tags and "empty" not in func.__name__
        known = repeatable and func.namespace == "aten" and all(map(self._is_known, _tensors((args, kwargs))))
        if self._is_read(func, args):
            self.answers.append(result)
            if known and (
                isinstance(result, bool) or not self._questions([_Call(func, args, result)]).sources
            ):
                self._calls.append(_Call(func, (args, kwargs), result))
            else:
                self.obstacle = self.obstacle or f"{caller()} reads a value from the GPU"
        elif known and _tensors(result):
            self._note(_Call(func, (args, kwargs), result))
        elif func._schema.is_mutable:
            self._spoilt.update(storage_id(tensor) for tensor in written(func, args, kwargs))
        return result

    def _note(self, call: _Call) -> None:
        self._calls.append(call)
        self._known.update(map(id, _tensors(call.result)))

    def _is_known(self, tensor: Tensor) -> bool:
        return (
            id(tensor) in self._known
            and tensor.layout == torch.strided
            and storage_id(tensor) not in self._spoilt
        )

    def _upload(self, tensor: Tensor) -> Tensor:
        if not self._is_known(tensor):
            self.obstacle = self.obstacle or f"{caller()} copies a tensor to the GPU in every step"
        self.uploads.append(tensor.detach().to(self._device))
        return self.uploads[-1]

    def questions(self) -> Questions:
        """Those whose answer another batch could change."""
        reads = (call for call in self._calls if call.func.overloadpacket in _READS)
        return self._questions([read for read in reads if self._questions([read]).sources])

    def _questions(self, reads: list[_Call]) -> Questions:
        """The reads with all that they follow from. Going by memory takes in views and writes."""
        needed = {storage_id(tensor) for read in reads for tensor in _tensors(read.arguments)}
        kept = []
        for call in reversed(self._calls):
            results = [tensor for tensor in _tensors(call.result) if tensor.layout == torch.strided]
            if any(call is read for read in reads) or not needed.isdisjoint(map(storage_id, results)):
                kept.append(call)
                needed.update(map(storage_id, _tensors(call.arguments)))

        def slot(tensor: Tensor) -> object:
            return _Slot(id(tensor)) if id(tensor) in self._known else tensor

        calls = [_Call(call.func, *tree_map_only(Tensor, slot, call[1:])) for call in reversed(kept)]
        sources = {
            _Slot(id(tensor)): position
            for position, tensor in enumerate(self._sources)
            if tensor.layout == torch.strided and storage_id(tensor) in needed
        }
        return Questions(calls, sources)


class Player(Crossings):
    def __init__(self, device: torch.device, answers: list[Any], uploads: list[Tensor]) -> None:
        super().__init__(device)
        self._answers, self._uploads = list(answers), list(uploads)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_read(func, args):
            return self._next(self._answers)
        return func(*self._with_uploads(func, args, kwargs), **kwargs)

    def _upload(self, tensor: Tensor) -> Tensor:
        return self._next(self._uploads)  # type: ignore[no-any-return]

    def _next(self, recorded: list[Any]) -> Any:
        if not recorded:
            raise UnsupportedError(f"{caller()} does under capture what it did not do before")
        return recorded.pop(0)

    def require_all_used(self) -> None:
        if self._answers or self._uploads:
            raise UnsupportedError("the forward pass takes another branch under capture")
