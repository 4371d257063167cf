"""Which ranks the others wait for. docs/watch.md states the rule."""

import math
import statistics
from collections.abc import Sequence

from stepbench.core.results import Row
from stepbench.core.watched import Straggler

FEWEST_STEPS = 10
_PARTS = 5  # means of consecutive steps, since a machine's noise comes in bursts
_T = 4.6  # Student's, for 99% with 5 parts
_LEAST_SHARE = 0.05  # of the step

# Ranks leave the backward pass together, so these sums say when each arrives somewhere. A collective on the
# way evens a sum out, and the next one leaves that stretch out: FSDP waits in forward, and a metric in other.
_STRETCHES = (("optimizer", "other", "data", "forward"), ("optimizer", "other", "data"), ("data",))


def comparable(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.watch and row.watch.steps >= FEWEST_STEPS]


def mark_stragglers(rows: Sequence[Row]) -> None:
    if len(rows := comparable(rows)) < 2:
        return
    for stretch in _STRETCHES:
        ranked = sorted(rows, key=lambda row: _mean(row, stretch))
        typical = ranked[(len(ranked) - 1) // 2]
        for row in rows:
            if row.watch and not row.watch.straggler:
                row.watch.straggler = _straggler(row, typical, stretch)
    late = {row.observed["rank"]: own.late_ms for row in rows if row.watch and (own := row.watch.straggler)}
    for row in rows:
        row.straggler = max(late, key=late.__getitem__, default=None)


def _straggler(row: Row, typical: Row, stretch: Sequence[str]) -> Straggler | None:
    def lead(*phases: str) -> float:
        return _mean(row, phases) - _mean(typical, phases)

    leads = [own - other for own, other in zip(_parts(row, stretch), _parts(typical, stretch), strict=True)]
    at_least = statistics.fmean(leads) - _T * statistics.stdev(leads) / math.sqrt(_PARTS)
    late_ms, every_phase = lead(*stretch), (*_STRETCHES[0], "backward")
    if min(at_least, late_ms) < _LEAST_SHARE * _mean(row, every_phase):
        return None
    # Where its whole step is longer, the other did not wait for it: that one may have been evaluating.
    # And a rank that is first at the backward pass holds nobody up, however it spent the time until then.
    if lead(*every_phase) > late_ms / 2 or lead(*_STRETCHES[0]) < -late_ms / 2:
        return None
    return Straggler(late_ms=late_ms, phase=max(stretch, key=lead))


def _mean(row: Row, phases: Sequence[str]) -> float:
    assert row.watch
    return sum(row.watch.mean_ms[phase] or 0.0 for phase in phases)


def _parts(row: Row, phases: Sequence[str]) -> list[float]:
    process = row.processes[0]
    count = len(process.step_ms)
    series = [getattr(process, f"{phase}_ms") or [0.0] * count for phase in phases]
    sums = [sum(times) for times in zip(*series, strict=True)]
    return [
        statistics.fmean(sums[part * count // _PARTS : (part + 1) * count // _PARTS])
        for part in range(_PARTS)
    ]
