"""CUDA's graphs and streams. `fast` uses them only here, so the rest can be tested without a GPU."""

import contextlib
import functools
import gc
import importlib.util
import types
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_JOBS_IN_FLIGHT = 2  # each holds a block's activations and gradients


class Lane:
    """Where work runs that nothing needs before `join`. This one runs it at once."""

    def run(self, work: Callable[[], None]) -> None:
        work()

    def join(self) -> None:
        pass


class _SideStream(Lane):
    """`work` must hold every tensor that it touches, and is kept until the main stream has waited for it.

    `record_stream` would do that too, but under capture it frees nothing before the end.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._jobs: deque[tuple[torch.cuda.Event, Callable[[], None]]] = deque()

    def run(self, work: Callable[[], None]) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                work()
        finally:
            self._jobs.append((self._stream.record_event(), work))
        self._retire(keep=_JOBS_IN_FLIGHT)

    def join(self) -> None:
        self._retire(keep=0)

    def _retire(self, keep: int) -> None:
        while len(self._jobs) > keep:
            torch.cuda.current_stream().wait_event(self._jobs.popleft()[0])


@functools.cache
def _streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    return torch.cuda.Stream(device, priority=-1), torch.cuda.Stream(device)


class Cuda:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._main, self._side = _streams(device)
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._pool = torch.cuda.graph_pool_handle()
        self.has_triton = importlib.util.find_spec("triton") is not None
        self.is_hopper = torch.cuda.get_device_capability(device)[0] == 9

    def lane(self) -> Lane:
        return _SideStream(self._side)

    @contextlib.contextmanager
    def own_stream(self) -> Iterator[None]:
        self.release_memory()  # each stream has a cache of its own
        try:
            with _own_workspaces(), torch.cuda.stream(self._main):
                yield
        finally:
            torch.cuda.synchronize(self._device)

    def release_memory(self) -> None:
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()

    def capture(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Record `work` without running it. Returns the replay, and the tensors that it fills."""
        gc.collect()  # a graph that died during the capture would spoil it
        if not self._graphs:  # a pool dies with its last graph
            self._pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        with self.own_stream():
            # Other threads, such as a data loader's, may go on using CUDA.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                torch.cuda.current_blas_handle()  # takes the workspace, which is no part of the first phase
                result = work()
                graph.capture_end()
            except BaseException:
                self._recover(graph)
                raise
        self._graphs.add(graph)
        return graph.replay, result

    def _recover(self, graph: torch.cuda.CUDAGraph) -> None:
        with warnings.catch_warnings(action="ignore"):  # that a graph is empty
            try:
                graph.capture_end()
            except RuntimeError:
                with contextlib.suppress(RuntimeError):
                    torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
                    torch._C._cuda_releasePool(self._device.index, self._pool)
            # The random generator refuses to work until some capture has ended well.
            blank = torch.cuda.CUDAGraph()
            blank.capture_begin(capture_error_mode="thread_local")
            blank.capture_end()

    def borrow(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same memory without owning it, so that the next graph can use it too."""
        storage = tensor.untyped_storage()
        if not storage.nbytes():
            return tensor
        layout = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": (storage.data_ptr(), False)}
        source: Any = types.SimpleNamespace(__cuda_array_interface__={**layout, "version": 2})
        flat = torch.as_tensor(source, device=self._device).view(tensor.dtype)
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@contextlib.contextmanager
def _own_workspaces() -> Iterator[None]:
    """PyTorch frees cuBLAS's workspaces when other graphs come and go, so ours must not use those."""
    torch.cuda.current_blas_handle()  # a first handle cannot be made under capture
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def open_gpu(device: torch.device) -> Cuda | None:
    return Cuda(device) if device.type == "cuda" else None
