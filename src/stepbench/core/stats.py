"""Intervals, verdicts and the stopping rule. docs/method.md gives the reasoning."""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from stepbench.core.results import Speedup, Timing, Verdict

SAME_WITHIN = 0.02
MIN_ROUNDS, MAX_ROUNDS = 3, 10

_ALPHA = 0.05
# Eight looks (rounds 3 to 10) at this level miss the truth less than 5% of the time in all.
# benchmarks/verdicts.py measures it.
_ALPHA_PER_LOOK = 0.01
_LONE_ROW_WITHIN = 0.05
_SHORTEST_MS = 1e-6  # keeps logarithms finite for a phase below the clock's resolution


@functools.cache
def _t_quantile(count: int, alpha: float) -> float:
    from scipy.special import stdtrit  # slow to import, and not needed until a row is done

    return float(stdtrit(count - 1, 1 - alpha / 2))


def one_sided_t(freedom: int, alpha: float) -> float:
    """How many standard errors a bound must lie from the mean to be wrong with the chance `alpha`."""
    return _t_quantile(freedom + 1, 2 * alpha)


def _spread(values: Sequence[float]) -> float:
    mean = statistics.fmean(values)
    return math.sqrt(sum((value - mean) ** 2 for value in values) / (len(values) - 1))


def _half_width(spread: float, count: int, alpha: float) -> float:
    return _t_quantile(count, alpha) * spread / math.sqrt(count)


def _scaled(centre: float, log_factor: float) -> float:
    return centre * math.exp(min(log_factor, 100.0))


def log_time(samples: Sequence[float], by_mean: bool = False) -> float:
    """The logarithm of one process's typical step."""
    return math.log(max((statistics.fmean if by_mean else statistics.median)(samples), _SHORTEST_MS))


def within_process(samples: Sequence[float]) -> Timing:
    """The median of one process's steps, with the order statistics that bound it."""
    count, median = len(samples), statistics.median(samples)
    if count == 1:
        return Timing(median=median)
    if count < 6:  # even the extremes of so few samples cover less than 95%
        logs = [math.log(max(sample, _SHORTEST_MS)) for sample in samples]
        half = _half_width(_spread(logs), count, _ALPHA)
        return Timing(median=median, low=_scaled(median, -half), high=_scaled(median, half))
    ordered = sorted(samples)
    rank = max(0, math.floor((count + 1 - 1.96 * math.sqrt(count)) / 2) - 1)
    return Timing(median=median, low=ordered[rank], high=ordered[-1 - rank])


def verdict(low: float, high: float) -> Verdict:
    if low >= 1 - SAME_WITHIN and high <= 1 + SAME_WITHIN:
        return "same"
    if low > 1:
        return "faster"
    return "slower" if high < 1 else "unclear"


@dataclass(frozen=True)
class Rule:
    """When to stop, and how wide an interval must be to stay valid when stopping that way."""

    rounds: int | None = None
    sequential: bool = True  # whether the number of rounds depended on the figures seen

    @property
    def _alpha(self) -> float:
        return _ALPHA_PER_LOOK if self.sequential else _ALPHA

    def _interval(self, logs: Sequence[float]) -> tuple[float, float, float]:
        centre = math.exp(statistics.fmean(logs))
        half = _half_width(_spread(logs), len(logs), self._alpha)
        return centre, _scaled(centre, -half), _scaled(centre, half)

    def timing(self, processes: Sequence[Sequence[float]]) -> Timing:
        """A time over the samples of several processes, with the process as the unit."""
        if len(processes) == 1:
            return within_process(processes[0])
        centre, low, high = self._interval([log_time(samples) for samples in processes])
        return Timing(median=centre, low=low, high=high)

    def added_time(self, processes: Sequence[Sequence[float]]) -> Timing:
        """The same for differences of times, which noise can make negative. No figure is below 0."""
        values = processes[0] if len(processes) == 1 else [statistics.median(one) for one in processes]
        centre = statistics.median(values) if len(processes) == 1 else statistics.fmean(values)
        half = _half_width(_spread(values), len(values), self._alpha)
        return Timing(median=max(0.0, centre), low=max(0.0, centre - half), high=max(0.0, centre + half))

    def speedup(self, log_ratios: Sequence[float]) -> Speedup:
        if len(log_ratios) < 2:
            return Speedup(speedup=math.exp(log_ratios[0]) if log_ratios else None)
        centre, low, high = self._interval(log_ratios)
        return Speedup(speedup=centre, low=low, high=high, verdict=verdict(low, high))

    def comparison_settled(self, log_ratios: Sequence[float]) -> bool:
        if not self._may_choose(len(log_ratios)):
            return len(log_ratios) >= (self.rounds or MAX_ROUNDS)
        return self.speedup(log_ratios).verdict != "unclear"

    def lone_row_settled(self, log_times: Sequence[float]) -> bool:
        if not self._may_choose(len(log_times)):
            return len(log_times) >= (self.rounds or MAX_ROUNDS)
        centre, _, high = self._interval(log_times)
        return high / centre <= 1 + _LONE_ROW_WITHIN

    def _may_choose(self, count: int) -> bool:
        return self.rounds is None and MIN_ROUNDS <= count < MAX_ROUNDS


def rounds_to_settle(log_ratios: Sequence[float], most: int = 200) -> int | None:
    """About how many rounds would give a verdict if the ratio and its noise stayed as they are."""
    centre, spread = math.exp(statistics.fmean(log_ratios)), _spread(log_ratios)
    for count in range(len(log_ratios) + 1, most + 1):
        half = _half_width(spread, count, _ALPHA_PER_LOOK)
        if verdict(_scaled(centre, -half), _scaled(centre, half)) != "unclear":
            return count
    return None
