"""How a step's time has changed between two runs that were not interleaved."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stepbench.core.results import Process, Row
from stepbench.core.stats import log_time, one_sided_t
from stepbench.core.summary import has_periodic_cost

ALPHA = 0.05  # for all rows together
_MOST_BORROWED = 8  # degrees of freedom: other rows say something about a row's noise, but not all
_ASSUMED_FREEDOM = 30
_ROUNDING = 1e-3
_LEAST_FREE_CORES = 0.05
_DRIFT_PER_JITTER, _MOST_DRIFT = 3, 0.2


@dataclass(frozen=True)
class Change:
    """New over old. It is `low` that is held to the limit."""

    ratio: float
    low: float
    high: float


@dataclass(frozen=True)
class Evidence:
    """All in logarithms."""

    change: float
    variance: float  # between processes. With no degree of freedom, the least that can be assumed
    freedom: int
    weight: float  # the change's variance for each unit of that
    copied: bool
    drift: float
    crowding: float = 0.0  # the change that a busier or slower host could explain


def drift_of(rows: Sequence[tuple[Row, Row]], least: float) -> float:
    """A host that shakes a row's steps also moves whole runs of it, where a few rounds may all miss that."""
    jitter = max(0.0 if _is_copy(*both) else _jitter(both) for both in rows)
    return max(least, min(_DRIFT_PER_JITTER * jitter, _MOST_DRIFT))


def _jitter(rows: Sequence[Row]) -> float:
    """The interquartile range of the typical process's steps, over their median."""
    timed = (process.step_ms for row in rows for process in row.processes if len(process.step_ms) > 1)
    quartiles = (statistics.quantiles(steps, method="inclusive") for steps in timed)
    return statistics.median([(high - low) / middle for low, middle, high in quartiles if middle] or [0.0])


def evidence(old: Sequence[Row], new: Sequence[Row], drift: float) -> Evidence | None:
    """Each side is a row, or a row and the baseline to divide it by. None if those two share no round."""
    rows = [*old, *new]
    by_mean = any(map(has_periodic_cost, rows))
    sides = [_logs(side, by_mean) for side in (old, new)]
    if not all(sides):
        return None
    change = statistics.fmean(sides[1]) - statistics.fmean(sides[0])
    weight, freedom = sum(1 / len(side) for side in sides), sum(len(side) - 1 for side in sides)
    if freedom:
        squares = [_squares(side) for side in sides]
        # Pooling alone would trust a few noisy rounds as much as many quiet ones.
        apart = sum(
            total / (len(side) - 1) / len(side) for total, side in zip(squares, sides, strict=True) if total
        )
        variance = max(sum(squares) / freedom, apart / weight)
    else:  # one round does not show how much two processes differ, so half the drift is assumed
        variance = sum(max(math.log1p(drift) / 2, _within(row)) ** 2 for row in rows) / 2
    return Evidence(change, variance, freedom, weight, all(map(_is_copy, old, new)), math.log1p(drift))


def _logs(side: Sequence[Row], by_mean: bool) -> list[float]:
    own, *baseline = (_by_round(row, by_mean) for row in side)
    if not baseline:
        return list(own.values())
    return [log - baseline[0][number] for number, log in own.items() if number in baseline[0]]


def _by_round(row: Row, by_mean: bool) -> dict[int, float]:
    """The level is the stated `step_ms`, and only the scatter is the samples'."""
    assert row.step_ms
    level, processes = math.log(row.step_ms.median), row.processes
    if not processes:
        return {0: level}
    shift = level - statistics.fmean(log_time(process.step_ms) for process in processes)
    logs = [log_time(process.step_ms, by_mean) + shift for process in processes]
    by_round = {process.round: log for process, log in zip(processes, logs, strict=True)}
    return by_round if len(by_round) == len(logs) else dict(enumerate(logs))  # `round` is optional


def _squares(logs: Sequence[float]) -> float:
    mean = statistics.fmean(logs)
    return sum((log - mean) ** 2 for log in logs)


def _within(row: Row) -> float:
    """The width of the row's own interval: unsteady steps are a sign of an unsteady machine."""
    step = row.step_ms
    if not (step and step.low and step.high and 0 < step.low < step.high):
        return 0.0
    return math.log(step.high / step.low)


def _is_copy(old: Row, new: Row) -> bool:
    """Whether these are the same samples, up to a factor. Their noise then cancels."""
    if list(map(_identity, old.processes)) != list(map(_identity, new.processes)):
        return False
    factors = [
        after / before
        for one, other in zip(old.processes, new.processes, strict=True)
        for before, after in zip(one.step_ms, other.step_ms, strict=True)
        if before
    ]
    return len(factors) > 1 and max(factors) <= min(factors) * (1 + _ROUNDING)


def _identity(process: Process) -> tuple[int | None, int]:
    return process.pid, len(process.step_ms)


def free_cores(row: Row, environment: Mapping[str, Any]) -> float | None:
    """Those that other processes left, up to as many as the step could notice."""
    taken = [process.other_cpu_cores for process in row.processes if process.other_cpu_cores is not None]
    cores, threads = environment.get("cpu_cores"), environment.get("threads")
    if not (taken and isinstance(cores, int) and isinstance(threads, int)):
        return None
    used = threads if environment.get("device") == "cpu" else 1
    # Twice as many, since a thread shares its core with a sibling.
    return max(_LEAST_FREE_CORES, min(2 * used, cores - statistics.fmean(taken)))


def crowding(old: float | None, new: float | None) -> float:
    """Threads wait for each other, so a step can slow by more than the share of the cores that it loses."""
    return 2 * math.log(old / new) if old and new else 0.0


def host_slowdown(old: Row, new: Row) -> float:
    """By the yardstick, which tends to move more than a step does."""
    before, after = (
        [math.log(ms) for one in row.processes if (ms := one.yardstick_ms or 0) > 0] for row in (old, new)
    )
    return statistics.fmean(after) - statistics.fmean(before) if before and after else 0.0


def changes(found: Sequence[Evidence]) -> list[Change]:
    """With bounds that hold for all rows at once, and allow for drift between the runs."""
    known = [one for one in found if one.freedom and not one.copied]
    # A few rounds can look steady by luck, so no row is taken to be steadier than the typical one.
    typical = statistics.median(one.variance for one in known) if known else 0.0
    all_freedom = sum(one.freedom for one in known)
    made = []
    for one in found:
        freedom = one.freedom + min(all_freedom - one.freedom, _MOST_BORROWED)
        noise = 0.0
        if not one.copied:
            quantile = one_sided_t(freedom if one.freedom else _ASSUMED_FREEDOM, ALPHA / len(found))
            noise = quantile * math.sqrt(max(one.variance, typical) * one.weight)
        below, above = (
            math.hypot(noise, one.drift, max(0.0, load)) for load in (one.crowding, -one.crowding)
        )
        logs = (one.change, one.change - below, one.change + above)
        made.append(Change(*(math.exp(min(log, 100.0)) for log in logs)))
    return made
