"""From the recorded steps to figures: the peak, what it is made of, and whether it fits."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from stepbench.core.gpus import CONTEXT_BYTES, Target
from stepbench.core.results import KINDS, PHASES, Fits, Memory, ModuleMemory
from stepbench.forecast.allocator import Allocator, OutOfMemory
from stepbench.forecast.tape import Block, Change, Event

_SURE_SHARE = 0.98
_MORE_STEPS = 2  # for the allocator's layout to settle
_MODULES_LISTED = 10


class Recording(NamedTuple):
    building: list[Event]
    first_step: list[Event]
    steady_step: list[Event]


def account(recording: Recording, target: Target, beside: int) -> tuple[Memory, Fits | None]:
    """`beside` is what the process may hold outside the allocator."""
    memory = _at_peak(recording)
    reserved = _reserved(recording, math.inf)
    fits: Fits | None = None
    if target.memory_bytes is not None:
        least_context = CONTEXT_BYTES * (3 if target.capability >= (9, 0) else 1) // 4  # small GPUs need less
        least = (memory.peak_bytes or 0) + least_context
        fits, reserved = _fit(recording, least, reserved, target.memory_bytes, beside)
    memory.reserved_bytes, memory.process_bytes = reserved, reserved + beside
    return memory, fits


def _fit(recording: Recording, least: int, reserved: int, capacity: int, beside: int) -> tuple[Fits, int]:
    """The verdict, and what the allocator holds on that GPU: short of room, it gives back its cache."""
    if reserved + beside <= _SURE_SHARE * capacity:
        return "yes", reserved
    if least > capacity:
        return "no", reserved
    with contextlib.suppress(OutOfMemory):
        return "yes", _reserved(recording, _SURE_SHARE * capacity - beside)
    with contextlib.suppress(OutOfMemory):
        return "marginal", _reserved(recording, capacity - beside)
    return "marginal", reserved


def _play(allocator: Allocator[Block], events: Sequence[Event]) -> int:
    """Returns the most that was reserved."""
    most = allocator.reserved
    for event in events:
        if isinstance(event, str):
            continue
        if event.taken:
            allocator.take(event.block, event.block.size, event.block.stream)
            most = max(most, allocator.reserved)
        else:
            allocator.free(event.block)
    return most


def _built(recording: Recording, limit: float) -> Allocator[Block]:
    allocator = Allocator[Block](limit)
    _play(allocator, recording.building)
    allocator.empty_cache()  # as `run` does
    return allocator


def _reserved(recording: Recording, limit: float) -> int:
    step = recording.steady_step
    changes = Counter(event.block for event in step if isinstance(event, Change))
    repeatable = [event for event in step if isinstance(event, Change) and changes[event.block] == 2]
    return _play(_built(recording, limit), [*recording.first_step, *step, *repeatable * _MORE_STEPS])


def _at_peak(recording: Recording) -> Memory:
    step, allocator = recording.steady_step, _built(recording, math.inf)
    _play(allocator, recording.first_step)
    sizes, changes = allocator.sizes(), list[tuple[Block, int]]()
    peaks: dict[str, tuple[int, int]] = {}  # the bytes, and how many changes lead there
    peak = allocator.allocated, 0
    for event in step:
        if isinstance(event, str):
            peaks[event] = max(peaks.get(event, peak), peak, key=lambda found: found[0])
            peak = allocator.allocated, len(changes)
            continue
        _play(allocator, [event])
        changes.append((event.block, allocator.size_of(event.block) if event.taken else 0))
        if allocator.allocated > peak[0]:
            peak = allocator.allocated, len(changes)

    phase = max(peaks, key=lambda name: peaks[name][0])
    sizes.update(changes[: peaks[phase][1]])
    return Memory(
        peak_bytes=peaks[phase][0],
        by_phase={name: peaks[name][0] if name in peaks else None for name in PHASES},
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
