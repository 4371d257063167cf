"""Replay an allocation trace through the allocator's model, to find the peak, its split, and whether it fits.

The verdict is "yes" if the process stays within 98% of the GPU's memory, if need be by releasing cached
segments. It is "no" if the tensors and the smallest CUDA context alone are too large. In between it is
"marginal", since fragmentation decides.
"""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from stepbench.base.gpus import Target
from stepbench.results.fits import SURE_SHARE, least_context
from stepbench.results.row import KINDS, PHASES, Fits, Memory, ModuleMemory
from stepbench.simulator.memory.alloc_trace import EMPTY_CACHE, Block, Change, Event
from stepbench.simulator.memory.allocator import Allocator, OutOfMemory

_MORE_STEPS = 2  # replayed so that the allocator's layout settles
_MODULES_LISTED = 10


class Recording(NamedTuple):
    """The allocation traces of building the model, of the first step, and of a later step."""

    building: list[Event]
    first_step: list[Event]
    steady_step: list[Event]
    later: Sequence[Event] | None = None  # what is replayed after those. By default, the steady step again


def estimate_memory(recording: Recording, target: Target, overhead: int) -> tuple[Memory, Fits | None]:
    """Return the step's memory and its verdict. `overhead` is the memory held outside the allocator."""
    memory = _at_peak(recording)
    reserved = _reserved(recording, math.inf)
    fits: Fits | None = None
    if target.memory_bytes is not None:
        blocks = (event.block for event in recording.steady_step if isinstance(event, Change))
        optional = max((block.size for block in blocks if block.is_optional), default=0)
        least = (memory.peak_bytes or 0) - optional + least_context(target)
        fits, reserved = _fit(recording, least, reserved, target.memory_bytes, overhead)
    memory.reserved_bytes, memory.process_bytes = reserved, reserved + overhead
    return memory, fits


def _fit(recording: Recording, least: int, reserved: int, capacity: int, overhead: int) -> tuple[Fits, int]:
    """Return the verdict, and the reserved bytes on that GPU, where the allocator may release its cache."""
    if reserved + overhead <= SURE_SHARE * capacity:
        return "yes", reserved
    if least > capacity:
        return "no", reserved
    with contextlib.suppress(OutOfMemory):
        return "yes", _reserved(recording, SURE_SHARE * capacity - overhead)
    with contextlib.suppress(OutOfMemory):
        return "marginal", _reserved(recording, capacity - overhead)
    return "marginal", reserved


def _play(allocator: Allocator[Block], events: Sequence[Event]) -> int:
    """Apply the events to the allocator, and return the most bytes that it reserved."""
    most = allocator.reserved
    for event in events:
        if isinstance(event, str):
            if event == EMPTY_CACHE:
                allocator.empty_cache()
        elif event.allocated:
            allocator.allocate(event.block, event.block.size, event.block.stream)
            most = max(most, allocator.reserved)
        else:
            allocator.free(event.block)
    return most


def _built(recording: Recording, limit: float) -> Allocator[Block]:
    """Return an allocator in its state after the model is built."""
    allocator = Allocator[Block](limit)
    _play(allocator, recording.building)
    allocator.empty_cache()  # as `run` does
    return allocator


def _reserved(recording: Recording, limit: float) -> int:
    """Return the most bytes that are reserved over several steps, or raise OutOfMemory."""
    later = more_steps(recording.steady_step) if recording.later is None else recording.later
    return _play(_built(recording, limit), [*recording.first_step, *recording.steady_step, *later])


def more_steps(step: list[Event]) -> list[Change]:
    """Return further steps like this one, which repeat the blocks that it both allocates and frees."""
    changes = Counter(event.block for event in step if isinstance(event, Change))
    return [event for event in step if isinstance(event, Change) and changes[event.block] == 2] * _MORE_STEPS


def _at_peak(recording: Recording) -> Memory:
    """Return the steady step's peak of allocated bytes, split by phase, by kind and by module."""
    step, allocator = recording.steady_step, _built(recording, math.inf)
    _play(allocator, recording.first_step)
    sizes, changes = allocator.sizes(), list[tuple[Block, int]]()
    peaks: dict[str, tuple[int, int]] = {}  # by phase: the bytes, and the number of changes up to there
    peak = allocator.allocated, 0
    for event in step:
        if isinstance(event, str) and event != EMPTY_CACHE:
            peaks[event] = max(peaks.get(event, peak), peak, key=lambda found: found[0])
            peak = allocator.allocated, len(changes)
            continue
        _play(allocator, [event])
        if isinstance(event, Change):
            changes.append((event.block, allocator.size_of(event.block) if event.allocated else 0))
        if allocator.allocated > peak[0]:
            peak = allocator.allocated, len(changes)

    phase = max(peaks, key=lambda name: peaks[name][0])
    sizes.update(changes[: peaks[phase][1]])
    return Memory(
        peak_bytes=peaks[phase][0],
        by_phase=dict.fromkeys(PHASES) | {name: found[0] for name, found in peaks.items()},
        peak_phase=phase,
        at_peak=_by_kind(sizes),
        modules=_largest_modules(sizes),
    )


def _by_kind(sizes: dict[Block, int]) -> dict[str, int]:
    totals = dict.fromkeys(KINDS, 0)
    for block, size in sizes.items():
        if size:
            totals[block.kind] = totals.get(block.kind, 0) + size
    return totals


def _largest_modules(sizes: dict[Block, int]) -> list[ModuleMemory]:
    by_module: defaultdict[str, dict[Block, int]] = defaultdict(dict)
    for block, size in sizes.items():
        if block.module and size:
            by_module[block.module][block] = size
    found = [
        ModuleMemory(name=name, held_bytes=sum(held.values()), by_kind=_by_kind(held))
        for name, held in by_module.items()
    ]
    return sorted(found, key=lambda module: -module.held_bytes)[:_MODULES_LISTED]
