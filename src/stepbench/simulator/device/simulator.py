"""The dispatch mode that simulates each operator, and logs the GPU memory that it allocates.

For each operator, the simulator:

1. Decomposes it as CUDA would, if it is composite. A view just runs, since it touches no data.
2. Gets the results' layouts from the meta kernel.
3. Runs the real CPU kernel if the inputs' values are known and the results are small enough (see `values`).
   Otherwise the results are fake tensors.
4. Logs an allocation for each new storage on the GPU, and then the kernel's workspace.
5. Logs the operator itself, from which its time is predicted.

Each storage carries a `_StorageInfo`, whose finalizer logs the free. So lifetimes are exactly those that
Python and autograd give the tensors in a real step.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import enable_reentrant_dispatch

from stepbench.axes.precision import FP8_CAPABILITY
from stepbench.base.errors import UnsupportedError
from stepbench.compat import dispatcher
from stepbench.compat.autograd_graph import backward_is_running
from stepbench.compat.dispatch import (
    TorchDispatchMode,
    disable_current_modes,
    has_mask,
    is_functional_collective,
    schema_of,
)
from stepbench.compat.function_mode import DisableTorchFunction, without_function_modes
from stepbench.introspection.shards import plain_tensors
from stepbench.introspection.source_lines import quoted_caller
from stepbench.simulator.device import collectives, packed_attention, shapes, subclasses, values
from stepbench.simulator.device.fake_tensors import Layout, MetaKernels, MetaResult, tensors_of
from stepbench.simulator.device.values import Knowledge
from stepbench.simulator.memory.alloc_trace import AllocTrace, Block
from stepbench.simulator.memory.workspace import HAVE_FALLBACK, MATMULS, cublas_workspace, workspace_sizes
from stepbench.simulator.time.op_trace import OpTrace
from stepbench.simulator.time.records import Kind

aten = torch.ops.aten
# Under any dispatch mode, autograd calls these out of place where it would otherwise work in place.
_REALLY_IN_PLACE = frozenset({"add", "index_put", "index_add", "index_copy", "scatter", "scatter_add"})
# This check is skipped, so the update always runs. A step that overflows would need less memory.
_FINDS_OVERFLOW = aten._amp_foreach_non_finite_check_and_unscale_.default
_COMPOSITE = "CompositeImplicitAutograd"
# These write their first argument without reading it.
_OVERWRITES = frozenset({"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_"})
_COPIES = frozenset({"clone", "_to_copy", "copy_"})
_SERIALS = itertools.count()


class _Traits(NamedTuple):
    """What the simulator needs to know about an operator."""

    name: str
    is_view: bool
    is_composite: bool  # it decomposes into other operators
    needs_values: bool  # its result, or the result's shape, depends on the inputs' values
    is_random: bool
    takes_template: bool  # it uses only the shape or the dtype of its first argument
    written: list[tuple[int, str]]  # the position and name of each argument that it writes to


@functools.cache
def traits_of(func: Any) -> _Traits:
    name, tags = func.overloadpacket.__name__, torch.Tag
    reshapes = name == "set_" or (tags.inplace_view in func.tags and not name.startswith("resize"))
    has = functools.partial(dispatcher.has_kernel, func.name())
    return _Traits(
        name,
        is_composite=func.namespace == "aten" and has(_COMPOSITE) and not has("CPU") and not has("CUDA"),
        is_view=(func.is_view and name != "lift_fresh") or reshapes or func.namespace == "profiler",
        needs_values=tags.data_dependent_output in func.tags or tags.dynamic_output_shape in func.tags,
        is_random=tags.nondeterministic_seeded in func.tags,
        takes_template=name.endswith("_like") or name.startswith("new_"),
        written=[(i, arg.name) for i, arg in enumerate(schema_of(func).arguments) if arg.is_write],
    )


def _reads_values(func: Any, args: Sequence[Any]) -> bool:
    """Whether the host needs the inputs' values for this call's result, or for the result's shape."""
    return traits_of(func).needs_values and (func is not aten.index.Tensor or has_mask(args[1]))


class _StorageInfo:
    """The simulator's record of one storage. It is an attribute of the storage, and so is freed with it."""

    __slots__ = ("block", "on_gpu", "real_bytes", "serial", "simulator", "values")

    def __init__(self, simulator: "Simulator", known: Knowledge, on_gpu: bool, real_bytes: int) -> None:
        self.simulator, self.values, self.on_gpu, self.real_bytes = simulator, known, on_gpu, real_bytes
        self.block: Block | None = None
        self.serial = next(_SERIALS)

    def __del__(self) -> None:
        self.simulator.on_free(self)


class Simulator(TorchDispatchMode):
    """Runs operators without a GPU, and logs them in `op_trace` and their allocations in `alloc_trace`."""

    guesses = False  # whether a read of unknown values gets a guess, and no error

    def __init__(self, capability: tuple[int, int], decompositions: dict[str, Callable[..., Any]]) -> None:
        """`decompositions` has, by name, the operators that decompose differently on CUDA than on a CPU."""
        super().__init__()
        self._decompositions = decompositions
        self.alloc_trace = AllocTrace()
        self.module: Callable[[], str] = lambda: ""  # returns the name of the running module
        self.is_compiled: Callable[[], bool] = lambda: False  # whether a compiled graph is running
        self.in_model = False  # whether a script is calling a module with parameters
        self.stepping = False  # False during setup, whose random numbers are the same in every step
        self.op_trace = OpTrace(lambda tensor: self._info(tensor).serial, lambda: self.module())
        # By a library's namespace: returns the Python function that is an operator's CUDA kernel.
        self.cuda_kernels: dict[str, Callable[[str], Callable[..., Any]]] = {}
        self.step_hooks: list[object] = []  # the global optimizer hooks that only the simulation has
        self.assumed_at: str | None = None  # the first line that relied on an evenly spread top-k
        self.random_read_at: str | None = None  # the first line that read a random number
        self.destination: bool | None = None  # True for the GPU and False for the host, if the call says
        self.among_gpu_tensors = True  # whether an operator without tensor inputs allocates on the GPU
        self.copies_block = True  # whether the host waits for a copy between it and the GPU
        self._capability = capability
        self._meta_kernels = MetaKernels()
        self._workspace_bytes = cublas_workspace(capability)
        self._workspaces: dict[bool, Block] = {}  # cuBLAS's, by whether it is the backward thread's
        self._real_bytes = 0
        self._kind = "temporaries"
        self._in_place: tuple[Block, _StorageInfo] | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Have Dynamo trace outside this mode, where it would otherwise not trace at all."""
        return True

    def on_gpu(self, tensor: torch.Tensor) -> bool:
        return self._info(tensor).on_gpu

    def block_of(self, tensor: torch.Tensor) -> Block | None:
        """Return the tensor's GPU allocation, or None if it has none."""
        return self._info(tensor).block

    def is_workspace(self, block: Block) -> bool:
        """Whether the block is one of cuBLAS's permanent workspaces."""
        return block in self._workspaces.values()

    def hide_values(self, tensors: Iterable[torch.Tensor]) -> None:
        """Mark the tensors' values as unknown."""
        for tensor in plain_tensors(tensors):
            self._info(tensor).values = Knowledge.UNKNOWN

    def use_workspaces(self, sizes: Iterable[int], are_optional: bool = False) -> None:
        """Allocate a kernel's workspaces together, and free them again."""
        for block in [self._allocate(size) for size in sizes]:
            block.is_optional = are_optional
            self.alloc_trace.free(block)

    @contextlib.contextmanager
    def keeping_values(self, tensors: Iterable[torch.Tensor]) -> Iterator[None]:
        """Restore what is known of the tensors' values on exit. It is for writes that change nothing."""
        before = [(info, info.values) for info in map(self._info, tensors)]
        yield
        for info, known in before:
            info.values = known

    @contextlib.contextmanager
    def allocating_as(self, kind: str) -> Iterator[None]:
        """Label the allocations within this context with `kind`."""
        before, self._kind = self._kind, kind
        try:
            yield
        finally:
            self._kind = before

    def resize(self, storage: Any, size: int) -> None:
        """Log that a storage is resized. Only the allocation trace changes."""
        info: _StorageInfo | None = getattr(storage, "stepbench", None)
        if info and info.on_gpu:
            old, info.block = info.block, self._allocate(size) if size else None
            if old:
                self.alloc_trace.free(old)

    def is_emptied(self, storage: Any) -> bool:
        """Whether the storage is on the GPU and has no allocation, as after a resize to 0."""
        info: _StorageInfo | None = getattr(storage, "stepbench", None)
        return bool(info and info.on_gpu and info.block is None)

    def is_known(self, tensor: torch.Tensor) -> bool:
        """Whether the values can be read. If they are assumed or random, note the line that reads them."""
        known = self._info(tensor).values
        if known is Knowledge.ASSUMED:
            self.assumed_at = self.assumed_at or quoted_caller()
        elif known is Knowledge.RANDOM:
            self.random_read_at = self.random_read_at or quoted_caller()
        return known is not Knowledge.UNKNOWN

    def is_certain(self, tensor: torch.Tensor) -> bool:
        """Whether the values follow from the batch and from constants alone."""
        return self._info(tensor).values is Knowledge.KNOWN

    def readable(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a real tensor to read in place of one whose values are unknown, or refuse."""
        raise values.unknown_values()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Within this context, torch runs as without the simulator. It must not touch a fake tensor."""
        with disable_current_modes(), without_function_modes():
            yield

    def fake_on_host(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Return a tensor without values that takes no memory, whatever its size and dtype."""
        with self.paused():
            fake = Layout.of(torch.empty(shape, dtype=dtype, device="meta")).make_fake()
        self.hide_values([fake])
        return fake

    def adopt(self, storage: Any) -> None:
        """Count a real storage, which no operator has made, as being on the GPU."""
        storage.stepbench = info = _StorageInfo(self, Knowledge.KNOWN, on_gpu=True, real_bytes=0)
        info.block = self._allocate(storage.nbytes()) if storage.nbytes() else None

    def place_on_gpu(self, wrapper: torch.Tensor) -> None:
        """Count a tensor subclass that has no memory as being on the GPU."""
        self._info(wrapper).on_gpu = True

    def on_free(self, info: _StorageInfo) -> None:
        """Log that a storage is freed, or hand its block to the result of a would-be in-place operator."""
        self._real_bytes -= info.real_bytes
        if info.block is None:
            return
        if self._in_place and self._in_place[0] is info.block and (result := self._in_place[1]).block:
            self.alloc_trace.undo_allocation(result.block)
            result.block, self._in_place = info.block, None
        else:
            self.alloc_trace.free(info.block)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._in_place = None
        if wrappers := list(filter(subclasses.has_own_operators, types)):
            subclasses.require_wrappers(wrappers)
            return NotImplemented  # the subclass then calls operators on the tensors that it wraps
        with DisableTorchFunction():
            traits, kwargs = traits_of(func), kwargs or {}
            if traits.is_composite:
                return self._decompose(func, args, kwargs)
            if not traits.is_view:
                return self._run(func, traits, args, kwargs)
            self.op_trace.add_host_op(func)
            return func(*args, **kwargs)

    def _decompose(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a composite operator's decomposition under this mode.

        Autograd normally does this, but not inside a subclass's operator or in inference mode. Left whole,
        `contiguous` or `to` would be taken for a view, and would really copy from a fake tensor.
        """
        default = functools.partial(dispatcher.call_composite, func)
        decomposition = self._decompositions.get(func.name().removeprefix("aten::"), default)
        with self:
            return decomposition(*args, **kwargs)

    def _run(self, func: Any, traits: _Traits, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Simulate an operator that is not a view: get its result, and log what it allocates."""
        inputs = tensors_of([args, *kwargs.values()])
        device = kwargs.get("device")
        if device.type == "meta" if device else any(tensor.is_meta for tensor in inputs):
            return func(*args, **kwargs)
        if "sparse" in traits.name:
            raise UnsupportedError(f"{quoted_caller()} uses sparse tensors, whose size is not known.")
        if traits.name.startswith("_scaled_mm") and self._capability < FP8_CAPABILITY:
            raise UnsupportedError(f"{quoted_caller()} runs an FP8 matmul, which needs an Ada or newer GPU.")
        infos = [self._info(tensor) for tensor in inputs]
        if collectives.is_collective(func):
            return self._communicate(func, args, kwargs, infos)
        on_gpu = self.destination
        if traits.name == "lift_fresh":  # created without an operator, from a list or by NumPy
            if on_gpu:
                self._track(args[0], Knowledge.KNOWN, on_gpu)
                self.op_trace.add("to_gpu", "transfer", {}, [], args, syncs=self.copies_block)
            return func(*args)
        if on_gpu is None:
            on_gpu = any(info.on_gpu for info in infos) if infos else self.among_gpu_tensors
        if func is _FINDS_OVERFLOW:
            return self.op_trace.add_operator(func, "kernel", args, kwargs, None, inputs, args[0])

        known = min((info.values for info in infos[traits.takes_template :]), default=Knowledge.KNOWN)
        if traits.is_random and self.stepping:
            known = min(known, Knowledge.RANDOM)
        if is_library := on_gpu and func.namespace in self.cuda_kernels:
            result, known = self._run_cuda_kernel(func, args, kwargs), Knowledge.UNKNOWN
        else:
            result, known = self._result(func, args, kwargs, inputs, known, on_gpu)
        written = tensors_of(
            [args[at] if at < len(args) else kwargs.get(name) for at, name in traits.written]
        )
        for tensor in written:
            self._info(tensor).values = min(known, self._info(tensor).values)
        outputs = tensors_of(result)
        for tensor in outputs:
            if not hasattr(tensor.untyped_storage(), "stepbench"):
                self._track(tensor, known, on_gpu)
                written.append(tensor)
            elif is_library:  # its kernel has made the tensor under this mode
                written.append(tensor)
        if on_gpu:
            self._log_workspaces(traits, args, outputs)
        if self.op_trace.is_recording:
            self._log_operator(func, args, kwargs, result, inputs, written)
        return result

    def _log_operator(
        self, func: Any, args: Any, kwargs: dict[str, Any], result: Any, inputs: Any, written: Any
    ) -> None:
        """Add the operator to `op_trace`, as a kernel, a copy between devices or work of the host."""
        traits = traits_of(func)
        reads = inputs[traits.takes_template or traits.name in _OVERWRITES :]
        from_gpu, to_gpu = any(map(self.on_gpu, reads)), any(map(self.on_gpu, written))
        reads_values = from_gpu and _reads_values(func, args)
        only_allocates = "empty" in traits.name or traits.name.startswith("resize")
        if only_allocates or not (written or reads_values):
            self.op_trace.add_host_op(func)
        elif not (from_gpu or to_gpu):
            self.op_trace.add_operator(func, "host", args, kwargs, result, reads, written)
        elif traits.name in _COPIES and from_gpu != to_gpu:
            self.op_trace.add_operator(
                func, "transfer", args, kwargs, result, reads, written, self.copies_block
            )
        else:
            kind: Kind = "collective" if is_functional_collective(func) else "kernel"
            flops = packed_attention.flops(func, args, kwargs, self.is_certain)
            self.op_trace.add_operator(func, kind, args, kwargs, result, reads, written, reads_values, flops)

    def _run_cuda_kernel(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a library's Python kernel under this mode, so that its temporaries are logged.

        The caller's autocast applies within it, as on a GPU. `op_trace` gets only the library's operator.
        """
        kernel = self.cuda_kernels[func.namespace](func.name())
        before, self.destination = self.destination, True
        try:
            with enable_reentrant_dispatch(), torch.no_grad(), self.op_trace.paused(), self:
                result = kernel(*args, **kwargs)
        finally:
            self.destination = before
        self.hide_values(tensors_of(result))
        return result

    def _communicate(self, func: Any, args: Any, kwargs: dict[str, Any], infos: list[_StorageInfo]) -> Any:
        """Simulate a collective, and label its buffers."""
        known = min((info.values for info in infos), default=Knowledge.KNOWN)
        if known is not Knowledge.UNKNOWN:  # the fake group acts as if all ranks sent the same
            func(*args, **kwargs)
        written = collectives.written(func, args, kwargs)
        for tensor in written:
            self._info(tensor).values = known
        reads = collectives.read(func, args, kwargs)
        is_copy = func.namespace == "fsdp"
        self.op_trace.add_operator(
            func, "kernel" if is_copy else "collective", args, kwargs, None, reads, written
        )
        for tensor, kind in collectives.kinds(func, args, kwargs):
            if block := self.block_of(tensor):
                block.kind = kind
        return collectives.result(func, args)

    def _result(
        self,
        func: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        inputs: Any,
        known: Knowledge,
        on_gpu: bool,
    ) -> tuple[Any, Knowledge]:
        """Return the operator's result, real or fake, and what is known of its values."""
        traits = traits_of(func)
        reads = _reads_values(func, args)
        if reads and known is not Knowledge.UNKNOWN and all(map(self.is_known, inputs)):
            return func(*args, **kwargs), known
        if known is Knowledge.UNKNOWN and traits.written and not schema_of(func).returns:
            return None, known
        if func is aten.equal.default and values.is_harmless_read():
            return False, known
        if func is aten._local_scalar_dense.default and values.is_harmless_read():
            return torch.zeros((), dtype=args[0].dtype).item(), known
        if reads:
            func, args = values.with_plain_sizes(func, args, self.is_known)
            inputs = tensors_of([args, *kwargs.values()])

        meta = self._meta_result(func, traits, args, kwargs)
        if meta.is_view:
            return func(*args, **kwargs), known
        if known is not Knowledge.UNKNOWN:
            is_buffer = "empty" in traits.name or (traits.takes_template and not torch.is_grad_enabled())
            if all(self._is_worth_computing(new, on_gpu, is_buffer) for new in meta.fresh):
                try:
                    return func(*args, **kwargs), known
                except NotImplementedError:  # it has only a CUDA kernel
                    pass
        result = meta.build(inputs)
        if func in values.CHOOSERS and (chosen := values.even_choice(func, args, meta.fresh[-1])) is not None:
            self._track(chosen, Knowledge.ASSUMED, on_gpu)
            result = (result[0], chosen) if isinstance(result, tuple) else chosen
        return result, Knowledge.UNKNOWN

    def _is_worth_computing(self, output: Layout, on_gpu: bool, is_buffer: bool) -> bool:
        return values.worth_computing(output, on_gpu, is_buffer, self._real_bytes)

    def _meta_result(self, func: Any, traits: _Traits, args: Any, kwargs: dict[str, Any]) -> MetaResult:
        """Get the result's layout from a meta kernel or, failing that, from the CPU kernel on zeros."""
        try:
            return self._meta_kernels.run(shapes.OWN_KERNELS.get(func, func), args, kwargs)
        except (RuntimeError, NotImplementedError) as error:
            if traits.needs_values and func is not aten.index.Tensor:
                raise values.unknown_values() from None
            if not shapes.lacks_kernel(error):
                raise
        return self._meta_kernels.run(shapes.on_zeros(func), args, kwargs)

    def _log_workspaces(self, traits: _Traits, args: Sequence[Any], outputs: list[torch.Tensor]) -> None:
        """Log the operator's workspaces, and note whether autograd would have run it in place."""
        in_backward = backward_is_running()
        if traits.name in MATMULS and in_backward not in self._workspaces:
            self._workspaces[in_backward] = self._allocate(self._workspace_bytes, "")
        self.use_workspaces(workspace_sizes(traits.name, args, outputs), traits.name in HAVE_FALLBACK)
        if (
            traits.name in _REALLY_IN_PLACE
            and in_backward
            and not (torch.is_grad_enabled() or self.is_compiled())
        ):
            old, new = self.block_of(args[0]), self._info(outputs[0])
            if old and new.block and old.size == new.block.size and not dispatcher.is_view(args[0]):
                self._in_place = old, new  # applies if the old one is freed before the next operator

    def _allocate(self, size: int, module: str | None = None) -> Block:
        module = self.module() if module is None else module
        return self.alloc_trace.allocate(size, module, self._kind, torch.cpu.current_stream())

    def _info(self, tensor: torch.Tensor) -> _StorageInfo:
        """Return the record of the tensor's storage. One without a record is a real tensor on the host."""
        while dispatcher.is_functorch_wrapped(tensor):  # under vmap
            tensor = dispatcher.functorch_unwrap(tensor)
        with DisableTorchFunction():  # a lazy module's uninitialized parameters would raise
            storage: Any = plain_tensors([tensor])[0].untyped_storage()
        if not hasattr(storage, "stepbench"):
            storage.stepbench = _StorageInfo(self, Knowledge.KNOWN, on_gpu=False, real_bytes=0)
        info: _StorageInfo = storage.stepbench
        return info

    def _track(self, tensor: torch.Tensor, known: Knowledge, on_gpu: bool) -> None:
        """Give a new storage its record, and log its allocation if it is on the GPU."""
        storage: Any = tensor.untyped_storage()
        size = storage.nbytes()
        storage.stepbench = info = _StorageInfo(self, known, on_gpu, size * (known is not Knowledge.UNKNOWN))
        self._real_bytes += info.real_bytes
        if on_gpu and size:
            info.block = self._allocate(size)
