"""The leak detector: it judges from one reading per step whether memory grows.

Memory varies with the batch, and rises at first as caches fill. A leak differs from both in that it keeps
raising the lowest reading. So the detector looks at minima:

1. It drops the first fifth of the run, and cuts the rest into five parts.
2. It takes the lowest reading of each part. The four rises between them give the total growth and its rate.
3. It measures the readings' scatter about that line, as their median absolute deviation.

The verdict is "steady" if the rise has leveled off, is within four times the scatter, or is too small to
count. It is "slight" if the rise stays below 1 GB even over 100,000 steps. It is "growing" if the rise is
larger and every part contributes to it, and otherwise "unclear".
"""

import itertools
import statistics
from typing import Literal

from stepbench.results.watch import Growth

MIN_STEPS = 12
_MAX_BLOCKS = 512
_PARTS = 5
_SETTLING = 0.2  # the share of the run in which allocators and caches may still fill
_EVEN = 0.25  # each part must rise by this share of the mean rise: warm-up levels off, and a leak does not
# The smallest rise that counts, in bytes in total and per step. Host memory creeps in any program that logs.
_MIN_RISE = {"tensors": (1, 0), "heap": (2**16, 2**10), "resident": (2**19, 2**11)}
_NEVER_CREEP = 2**26  # a rise of this many bytes is never dismissed as creep, however slow
# Growth matters if it reaches _MATTERS_BYTES in a long run, or already has. A Trainer's logs stay below that.
LONG_RUN_STEPS = 100_000
_MATTERS_BYTES = 10**9


class MemoryTrend:
    """Tracks one measure of memory over a run of any length, in bounded space.

    It keeps the lowest reading of each block of steps. When there are too many blocks, neighbors are merged.
    """

    def __init__(self, of: Literal["tensors", "heap", "resident"]) -> None:
        self._of = of
        self._min_rise, self._min_rise_per_step = _MIN_RISE[of]
        self._minima: list[int] = []
        self._block_steps = 1
        self._count = self._first = self._last = 0

    def add(self, size: int | None) -> None:
        """Record one step's reading, in bytes. None is ignored."""
        if size is None:
            return
        if self._count % self._block_steps:
            self._minima[-1] = min(self._minima[-1], size)
        else:
            if len(self._minima) == _MAX_BLOCKS:
                self._minima = list(map(min, self._minima[::2], self._minima[1::2]))
                self._block_steps *= 2
            self._minima.append(size)
        self._first, self._last = self._first if self._count else size, size
        self._count += 1

    def growth(self) -> Growth | None:
        """Return the verdict on the readings so far, or None if there are none."""
        if not self._count:
            return None
        growth = Growth(of=self._of, verdict="unclear", first_bytes=self._first, last_bytes=self._last)
        if self._count < MIN_STEPS:
            return growth
        width = round(len(self._minima) * (1 - _SETTLING)) // _PARTS
        minima = self._minima[-width * _PARTS :]
        lows = [min(minima[start : start + width]) for start in range(0, len(minima), width)]
        rises = [after - before for before, after in itertools.pairwise(lows)]
        total, slope = sum(rises), statistics.fmean(rises) / width
        growth.bytes_per_step = slope / self._block_steps
        # Batches of varying size can rise by chance, but then the readings scatter widely about the line.
        residuals = [minimum - slope * place for place, minimum in enumerate(minima)]
        center = statistics.median(residuals)
        scatter = statistics.median(abs(residual - center) for residual in residuals)
        creeps = growth.bytes_per_step < self._min_rise_per_step and total < _NEVER_CREEP
        leveled_off = max(rises[len(rises) // 2 :]) <= 0
        even, enough = min(rises) >= _EVEN * total / len(rises), total >= self._min_rise
        if creeps or leveled_off or total <= 4 * scatter or not (even or enough):
            growth.verdict = "steady"
        elif max(growth.bytes_per_step * LONG_RUN_STEPS, total) < _MATTERS_BYTES:
            growth.verdict = "slight"
        elif even and enough:
            growth.verdict = "growing"
        return growth
