"""Whether memory grows from step to step, from a bounded record of its floor."""

import itertools
import statistics
from typing import Literal

from stepbench.core.watched import Growth

FEWEST_STEPS = 12
_MOST_BLOCKS = 512
_PARTS = 5
_SETTLING = 0.2  # the share of the run in which allocators and caches may still fill
_EVEN = 0.25  # each part must rise by this share of the mean rise: warm-up levels off, and a leak does not
# Bytes in all, and in a step. The host's memory creeps in any Python program that keeps a log.
_LEAST = {"tensors": (1, 0), "heap": (2**16, 2**10), "resident": (2**19, 2**11)}
_NEVER_CREEP = 2**26  # bytes, however many steps they took


class MemoryTrend:
    """Keeps the lowest reading of each block of steps. The blocks double in length as the run goes on."""

    def __init__(self, of: Literal["tensors", "heap", "resident"]) -> None:
        self._of = of
        self._least, self._least_per_step = _LEAST[of]
        self._floors: list[int] = []
        self._block = 1
        self._count = self._first = self._last = 0

    def add(self, size: int | None) -> None:
        if size is None:
            return
        if self._count % self._block:
            self._floors[-1] = min(self._floors[-1], size)
        else:
            if len(self._floors) == _MOST_BLOCKS:
                self._floors = list(map(min, self._floors[::2], self._floors[1::2]))
                self._block *= 2
            self._floors.append(size)
        self._first, self._last = self._first if self._count else size, size
        self._count += 1

    def growth(self) -> Growth | None:
        if not self._count:
            return None
        growth = Growth(of=self._of, verdict="unclear", first_bytes=self._first, last_bytes=self._last)
        if self._count < FEWEST_STEPS:
            return growth
        width = round(len(self._floors) * (1 - _SETTLING)) // _PARTS
        floors = self._floors[-width * _PARTS :]
        lows = [min(floors[start : start + width]) for start in range(0, len(floors), width)]
        rises = [after - before for before, after in itertools.pairwise(lows)]
        total, slope = sum(rises), statistics.fmean(rises) / width
        growth.bytes_per_step = slope / self._block
        # Batches of many sizes can line up by chance, but then they scatter about the line.
        residuals = [floor - slope * place for place, floor in enumerate(floors)]
        centre = statistics.median(residuals)
        scatter = statistics.median(abs(residual - centre) for residual in residuals)
        creeps = growth.bytes_per_step < self._least_per_step and total < _NEVER_CREEP
        levelled_off = max(rises[len(rises) // 2 :]) <= 0
        even, enough = min(rises) >= _EVEN * total / len(rises), total >= self._least
        if creeps or levelled_off or total <= 4 * scatter or not (even or enough):
            growth.verdict = "steady"
        elif even and enough:
            growth.verdict = "growing"
        return growth
