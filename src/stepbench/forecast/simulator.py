"""Runs each operator on phantoms, or for real where that is cheap, and records the memory that it takes."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stepbench.core.errors import UnsupportedError
from stepbench.forecast import collectives, shapes, values
from stepbench.forecast.phantoms import Plan, Planner, tensors_of
from stepbench.forecast.scratch import PRODUCTS, cublas_workspace, scratch
from stepbench.forecast.tape import Block, Tape
from stepbench.forecast.values import Values
from stepbench.meters.dispatch import has_mask
from stepbench.meters.shards import is_sharded
from stepbench.meters.source_lines import quoted_caller

aten = torch.ops.aten
# Under any dispatch mode, autograd calls these where it would work in place.
_REALLY_IN_PLACE = frozenset({"add", "index_put", "index_add", "index_copy", "scatter", "scatter_add"})
# A step in which the gradients overflow skips the update, and is not the largest.
_FINDS_OVERFLOW = aten._amp_foreach_non_finite_check_and_unscale_.default

Observer = Callable[[Any, Sequence[Any], dict[str, Any], Any], None]


class _Traits(NamedTuple):
    name: str
    is_view: bool
    needs_values: bool
    draws: bool
    takes_template: bool  # of its first argument it uses only the shape or the type
    written: list[tuple[int, str]]


@functools.cache
def _traits(func: Any) -> _Traits:
    name, tags = func.overloadpacket.__name__, torch.Tag
    reshapes = name == "set_" or (tags.inplace_view in func.tags and not name.startswith("resize"))
    return _Traits(
        name,
        is_view=(func.is_view and name != "lift_fresh") or reshapes or func.namespace == "profiler",
        needs_values=tags.data_dependent_output in func.tags or tags.dynamic_output_shape in func.tags,
        draws=tags.nondeterministic_seeded in func.tags,
        takes_template=name.endswith("_like") or name.startswith("new_"),
        written=[(i, arg.name) for i, arg in enumerate(func._schema.arguments) if arg.is_write],
    )


def _is_distributed(kind: type) -> bool:
    """A DTensor or a collective's pending result."""
    return kind.__module__.startswith("torch.distributed.")


class _Tag:
    """Lives on a storage, and so ends with it."""

    __slots__ = ("block", "on_gpu", "real_bytes", "simulator", "values")

    def __init__(self, simulator: "Simulator", known: Values, on_gpu: bool, real_bytes: int) -> None:
        self.simulator, self.values, self.on_gpu, self.real_bytes = simulator, known, on_gpu, real_bytes
        self.block: Block | None = None

    def __del__(self) -> None:
        self.simulator.forget(self)


class Simulator(TorchDispatchMode):
    def __init__(self, capability: tuple[int, int]) -> None:
        super().__init__()
        self.tape = Tape()
        self.module: Callable[[], str] = lambda: ""  # the one that is running
        self.stepping = False  # what is drawn before is the same in every step
        self.observers: list[Observer] = []
        self.assumed_at: str | None = None  # the first line that relied on an even choice
        self.drawn_at: str | None = None  # the first that read a random number
        self.destination: bool | None = None  # whether the caller asks for the GPU, if it asks
        self.among_gpu_tensors = True  # and so whether tensors that are made from nothing go there
        self._planner = Planner()
        self._workspace_bytes = cublas_workspace(capability)
        self._workspaces: dict[bool, Block] = {}
        self._real_bytes = 0
        self._kind = "temporaries"
        self._in_place: tuple[Block, _Tag] | None = None

    def on_gpu(self, tensor: torch.Tensor) -> bool:
        return self._tag(tensor).on_gpu

    def block_of(self, tensor: torch.Tensor) -> Block | None:
        return self._tag(tensor).block

    def is_workspace(self, block: Block) -> bool:
        return block in self._workspaces.values()

    def hide_values(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            self._tag(tensor).values = Values.UNKNOWN

    @contextlib.contextmanager
    def keeping_values(self, tensors: Iterable[torch.Tensor]) -> Iterator[None]:
        """For writes that change nothing."""
        before = [(tag, tag.values) for tag in map(self._tag, tensors)]
        yield
        for tag, known in before:
            tag.values = known

    @contextlib.contextmanager
    def taking(self, kind: str) -> Iterator[None]:
        before, self._kind = self._kind, kind
        try:
            yield
        finally:
            self._kind = before

    def resize(self, storage: Any, size: int) -> None:
        """On the tape alone: a phantom has no memory to give back."""
        tag: _Tag | None = getattr(storage, "stepbench", None)
        if tag and tag.on_gpu:
            old, tag.block = tag.block, self._take(size) if size else None
            if old:
                self.tape.free(old)

    def is_emptied(self, storage: Any) -> bool:
        tag: _Tag | None = getattr(storage, "stepbench", None)
        return bool(tag and tag.on_gpu and tag.block is None)

    def is_known(self, tensor: torch.Tensor) -> bool:
        """For one who goes on to use the values."""
        known = self._tag(tensor).values
        if known is Values.ASSUMED:
            self.assumed_at = self.assumed_at or quoted_caller()
        elif known is Values.DRAWN:
            self.drawn_at = self.drawn_at or quoted_caller()
        return known is not Values.UNKNOWN

    def forget(self, tag: _Tag) -> None:
        self._real_bytes -= tag.real_bytes
        if tag.block is None:
            return
        if self._in_place and self._in_place[0] is tag.block and (heir := self._in_place[1]).block:
            self.tape.take_back(heir.block)
            heir.block, self._in_place = tag.block, None
        else:
            self.tape.free(tag.block)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._in_place = None
        if any(map(_is_distributed, types)):
            return NotImplemented  # it comes back with this rank's part
        with torch._C.DisableTorchFunction():
            traits, kwargs = _traits(func), kwargs or {}
            return func(*args, **kwargs) if traits.is_view else self._run(func, traits, args, kwargs)

    def _run(self, func: Any, traits: _Traits, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inputs = tensors_of([args, *kwargs.values()])
        device = kwargs.get("device")
        if device.type == "meta" if device else any(tensor.is_meta for tensor in inputs):
            return func(*args, **kwargs)
        if "sparse" in traits.name:
            raise UnsupportedError(f"{quoted_caller()} uses sparse tensors, whose size is not known.")
        tags = [self._tag(tensor) for tensor in inputs]
        if collectives.is_collective(func):
            return self._communicate(func, args, kwargs, tags)
        on_gpu = self.destination
        if traits.name == "lift_fresh":  # made unseen, from a list or by NumPy
            if on_gpu:
                self._adopt(args[0], Values.KNOWN, on_gpu)
            return func(*args)
        if on_gpu is None:
            on_gpu = any(tag.on_gpu for tag in tags) if tags else self.among_gpu_tensors
        if func is _FINDS_OVERFLOW:
            return None

        known = min((tag.values for tag in tags[traits.takes_template :]), default=Values.KNOWN)
        if traits.draws and self.stepping:
            known = min(known, Values.DRAWN)
        result, known = self._result(func, traits, args, kwargs, inputs, known, on_gpu)
        for index, name in traits.written:
            for tensor in tensors_of(args[index] if index < len(args) else kwargs.get(name)):
                self._tag(tensor).values = min(known, self._tag(tensor).values)
        outputs = tensors_of(result)
        for tensor in outputs:
            if not hasattr(tensor.untyped_storage(), "stepbench"):
                self._adopt(tensor, known, on_gpu)
        if on_gpu:
            self._use_gpu(traits, args, outputs)
            for observer in self.observers:
                observer(func, args, kwargs, result)
        return result

    def _communicate(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], tags: list[_Tag]) -> Any:
        known = min((tag.values for tag in tags), default=Values.KNOWN)
        if known is not Values.UNKNOWN:  # the fake group answers as if every rank had sent the same
            func(*args, **kwargs)
        for tensor in collectives.written(func, args, kwargs):
            self._tag(tensor).values = known
        for tensor, kind in collectives.kinds(func, args, kwargs):
            if block := self.block_of(tensor):
                block.kind = kind
        return collectives.result(func, args)

    def _result(
        self,
        func: Any,
        traits: _Traits,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        inputs: list[torch.Tensor],
        known: Values,
        on_gpu: bool,
    ) -> tuple[Any, Values]:
        reads = traits.needs_values and (func is not aten.index.Tensor or has_mask(args[1]))
        if reads and known is not Values.UNKNOWN and all(map(self.is_known, inputs)):
            return func(*args, **kwargs), known
        if known is Values.UNKNOWN and traits.written and not func._schema.returns:
            return None, known
        if func is aten.equal.default and values.is_harmless_read():
            return False, known
        if func is aten._local_scalar_dense.default and values.is_harmless_read():
            return torch.zeros((), dtype=args[0].dtype).item(), known
        if reads:
            func, args = values.with_plain_sizes(func, args, self.is_known)
            inputs = tensors_of([args, *kwargs.values()])

        plan = self._plan(func, traits, args, kwargs)
        if plan.is_view:
            return func(*args, **kwargs), known
        if known is not Values.UNKNOWN:
            blank = "empty" in traits.name or (traits.takes_template and not torch.is_grad_enabled())
            if all(values.worth_computing(new, on_gpu, blank, self._real_bytes) for new in plan.fresh):
                try:
                    return func(*args, **kwargs), known
                except NotImplementedError:  # CUDA alone has it
                    pass
        result = plan.build(inputs)
        if func in values.CHOOSERS and (chosen := values.even_choice(func, args, plan.fresh[-1])) is not None:
            self._adopt(chosen, Values.ASSUMED, on_gpu)
            result = (result[0], chosen) if isinstance(result, tuple) else chosen
        return result, Values.UNKNOWN

    def _plan(self, func: Any, traits: _Traits, args: Sequence[Any], kwargs: dict[str, Any]) -> Plan:
        try:
            return self._planner.plan(shapes.OWN_KERNELS.get(func, func), args, kwargs)
        except (RuntimeError, NotImplementedError) as error:
            if traits.needs_values and func is not aten.index.Tensor:
                raise values.unknown_values() from None
            if not shapes.lacks_kernel(error):
                raise
        return self._planner.plan(shapes.on_zeros(func), args, kwargs)

    def _use_gpu(self, traits: _Traits, args: Sequence[Any], outputs: list[torch.Tensor]) -> None:
        in_backward = torch._C._current_graph_task_id() >= 0
        if traits.name in PRODUCTS and in_backward not in self._workspaces:
            self._workspaces[in_backward] = self._take(self._workspace_bytes, "")
        for block in [self._take(size) for size in scratch(traits.name, args, outputs)]:
            self.tape.free(block)
        if traits.name in _REALLY_IN_PLACE and in_backward and not torch.is_grad_enabled():
            old, new = self.block_of(args[0]), self._tag(outputs[0])
            if old and new.block and old.size == new.block.size and not args[0]._is_view():
                self._in_place = old, new  # if the old one is let go of before the next operator

    def _take(self, size: int, module: str | None = None) -> Block:
        module = self.module() if module is None else module
        return self.tape.take(size, module, self._kind, torch.cpu.current_stream())

    def _tag(self, tensor: torch.Tensor) -> _Tag:
        """A tensor from before the simulation, or from NumPy, is a real one on the host."""
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # under vmap
            tensor = torch._C._functorch.get_unwrapped(tensor)
        with torch._C.DisableTorchFunction():  # a lazy module's weights would refuse
            tensor = tensor._local_tensor if is_sharded(tensor) else tensor
            storage: Any = tensor.untyped_storage()
        if not hasattr(storage, "stepbench"):
            storage.stepbench = _Tag(self, Values.KNOWN, on_gpu=False, real_bytes=0)
        tag: _Tag = storage.stepbench
        return tag

    def _adopt(self, tensor: torch.Tensor, known: Values, on_gpu: bool) -> None:
        storage: Any = tensor.untyped_storage()
        size = storage.nbytes()
        storage.stepbench = tag = _Tag(self, known, on_gpu, size * (known is not Values.UNKNOWN))
        self._real_bytes += tag.real_bytes
        if on_gpu and size:
            tag.block = self._take(size)
