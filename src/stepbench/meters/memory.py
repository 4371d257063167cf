"""Live tensor memory, by phase."""

import contextlib
import gc
import resource
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch

from stepbench.meters.shards import own_part


@dataclass
class StepMemory:
    """The bytes that were live during one step."""

    peaks: dict[str, int] = field(default_factory=dict)
    activations: int | None = None  # what the first forward pass left for the backward pass

    def end_phase(self, phase: str, start: int, peak: int, end: int) -> None:
        self.peaks[phase] = max(peak, self.peaks.get(phase, 0))
        if self.activations is None:
            self.activations = max(0, end - start)


class CudaMemory:
    """Reads the allocator's own counters. They are kept on the host, so nothing synchronises."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        torch.cuda.reset_peak_memory_stats(device)
        self._live = torch.cuda.memory_allocated(device)
        self.step = StepMemory()
        self.reserved = 0

    def read(self) -> tuple[int, int, int]:
        """The live bytes at the previous reading, at their peak since, and now."""
        stats = torch.cuda.memory_stats_as_nested_dict(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        self.reserved = max(self.reserved, stats["reserved_bytes"]["all"]["peak"])
        allocated = stats["allocated_bytes"]["all"]
        start, self._live = self._live, allocated["current"]
        return start, allocated["peak"], self._live

    def mark(self, phase: str) -> None:
        self.step.end_phase(phase, *self.read())


@contextlib.contextmanager
def allocator_limit(device: torch.device, limit: int | None) -> Iterator[None]:
    """CUDA's allocator then frees its cache, or runs out of memory, as on a smaller GPU."""
    if limit is None:
        yield
        return
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)


def from_allocations(start: int, events: Iterable[int | str]) -> StepMemory:
    """Replay a step's allocations and frees, in bytes, between the names of the phases that end."""
    memory = StepMemory()
    live = peak = start
    for event in events:
        if isinstance(event, str):
            memory.end_phase(event, start, peak, live)
            start = peak = live
        else:
            live += event
            peak = max(peak, live)
    return memory


def storage_bytes(tensors: Iterable[torch.Tensor], device: torch.device) -> int:
    """Tied weights and views count once, and of a sharded tensor only this rank's part."""
    sizes = {}
    for tensor in map(own_part, tensors):
        if tensor.device.type != device.type:
            continue
        for part in (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,):
            if part.layout == torch.strided:
                storage = part.untyped_storage()
                sizes[storage.data_ptr()] = storage.nbytes()
    return sum(sizes.values())


def all_live_tensors() -> list[torch.Tensor]:
    """Those that Python holds, such as a constant in the closure of a loss function."""
    return [found for found in gc.get_objects() if type(found) in (torch.Tensor, torch.nn.Parameter)]


def free_ram_bytes() -> int:
    """A container's limit counts too."""
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # the file says "max" where there is none
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def peak_rss_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
