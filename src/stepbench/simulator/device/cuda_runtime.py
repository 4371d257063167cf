"""More of `torch.cuda`, for a whole script: the memory counters, the RNG's state, streams and events."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from stepbench.base.gpus import CONTEXT_BYTES
from stepbench.base.patches import Patch
from stepbench.compat.fake_cuda import cublas_cleanup_stub
from stepbench.simulator.memory.alloc_trace import AllocTrace


def _nothing(*args: Any, **kwargs: Any) -> None:
    """There is no queued work to wait for, and no device state to change."""


class _Event:
    """An event that has always completed. Times between events are the host's."""

    synchronize = wait = _nothing

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.record()

    def record(self, stream: object = None) -> None:
        self.at = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_Event") -> float:
        return 1000 * (end.at - self.at)


class _Stream(contextlib.nullcontext[None]):
    """A stream that is the default one, so all streams share the allocator's pools."""

    synchronize = wait_stream = wait_event = _nothing
    cuda_stream = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def record_event(self, event: _Event | None = None) -> _Event:
        return event or _Event()

    def query(self) -> bool:
        return True


def runtime_stubs(alloc_trace: AllocTrace) -> list[Patch]:
    """Return the patches. They go on top of `cuda_stubs`, and count the tensors that are live."""
    total = torch.cuda.get_device_properties(0).total_memory

    def live(device: object = None) -> int:
        return alloc_trace.live_bytes

    def peak(device: object = None) -> int:
        return alloc_trace.peak_bytes

    def statistics(device: object = None) -> dict[str, int]:
        kinds = ("allocated_bytes", "reserved_bytes", "active_bytes")
        counters = {"current": live(), "peak": peak()}
        return defaultdict(int, {f"{kind}.all.{name}": counters[name] for kind in kinds for name in counters})

    def rng_state(device: object = None) -> torch.Tensor:
        return torch.zeros(16, dtype=torch.uint8)

    memory: dict[str, Callable[..., Any]] = {
        "memory_allocated": live,
        "memory_reserved": live,
        "max_memory_allocated": peak,
        "max_memory_reserved": peak,
        "empty_cache": _nothing,
        "reset_peak_memory_stats": _nothing,
        "memory_stats": statistics,
    }
    cuda_memory = memory | {
        "mem_get_info": lambda device=None: (max(total - CONTEXT_BYTES - live(), 0), total),
        "memory_summary": lambda *_, **__: f"{live():,} bytes on a simulated GPU",
        **dict.fromkeys(("reset_max_memory_allocated", "reset_accumulated_memory_stats"), _nothing),
    }
    random = {"get_rng_state": rng_state, "get_rng_state_all": lambda: [rng_state()]}
    streams = dict.fromkeys(("Stream", "stream", "current_stream", "default_stream"), _Stream)
    stubs: dict[Any, dict[str, Any]] = {
        torch.cuda: cuda_memory | random | streams | {"Event": _Event, "init": _nothing},
        torch.cuda.memory: cuda_memory,
        torch.cuda.random: random,
        torch.cuda.nvtx: dict.fromkeys(("range_push", "range_pop", "mark"), _nothing),
        torch.accelerator: memory | {"current_device_index": lambda: 0, "set_device_index": _nothing},
        torch.Tensor: {"record_stream": _nothing},
    }
    patches = [(owner, *item) for owner, attributes in stubs.items() for item in attributes.items()]
    return [*patches, (torch.cuda, "ipc_collect", _nothing), *cublas_cleanup_stub()]
