"""What follows from each rank's samples: its times, the cost of communication, and a straggler."""

import statistics
from collections.abc import Sequence

from stepbench.core.results import RankSamples, Row
from stepbench.core.stats import Rule

_LAGGING, _LAGGING_IN_FEW, _FEW_PASSES = 1.1, 2.0, 8  # a busy moment can hold up a few


def summarize_ranks(row: Row, rule: Rule) -> None:
    rounds = [process.ranks for process in row.processes if process.ranks]
    if not (row.ranks and rounds):
        return
    for rank in row.ranks:
        own = [samples[rank.rank] for samples in rounds]
        rank.step_ms = rule.timing([one.step_ms for one in own])
        rank.work_ms = rule.timing(work) if (work := [one.work_ms for one in own if one.work_ms]) else None
    if row.ranks[0].work_ms:
        row.communication_ms = rule.added_time([_added(samples) for samples in rounds])
        row.straggler = straggler(rounds)


def _added(ranks: Sequence[RankSamples]) -> list[float]:
    """A pass ends with its slowest rank, so waiting for that one is no cost of communication."""
    together = zip(*(one.passes_ms or () for one in ranks), strict=True)
    apart = zip(*(one.work_ms or () for one in ranks), strict=True)
    return [max(passes) - max(work) for passes, work in zip(together, apart, strict=True)]


def straggler(rounds: Sequence[Sequence[RankSamples]]) -> int | None:
    passes = sum(len(ranks[0].work_ms or ()) for ranks in rounds)
    lag = _LAGGING if passes > _FEW_PASSES else _LAGGING_IN_FEW
    suspects = {_laggard(ranks, lag) if passes else None for ranks in rounds}
    return suspects.pop() if len(suspects) == 1 else None


def _laggard(ranks: Sequence[RankSamples], lag: float) -> int | None:
    """Even its quickest pass is well behind the usual rank's usual one."""
    work = [one.work_ms or [] for one in ranks]
    slowest = max(range(len(work)), key=lambda rank: min(work[rank]))
    others = [statistics.median(times) for rank, times in enumerate(work) if rank != slowest]
    return slowest if others and min(work[slowest]) > lag * statistics.median(others) else None
