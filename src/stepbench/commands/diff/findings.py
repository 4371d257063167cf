"""The finding for one row, and the checks of its status and memory. times.py handles its time."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from stepbench.base.numbers import size
from stepbench.commands.diff.pairs import Pair
from stepbench.commands.diff.times import Change
from stepbench.results.row import Row

RSS_DRIFT = 0.03  # resident memory, unlike the peak of tensors, differs from run to run
_FAILED_ENDINGS = ("failed", "killed")


@dataclass
class Finding:
    """How one row changed between the two runs, and whether that is a regression."""

    pair: Pair
    time: Change | None = None
    memory: Change | None = None
    memory_bytes: tuple[int, int] | None = None
    regressions: dict[str, str] = field(default_factory=dict)  # from a verdict to its explanation
    not_gated: list[str] = field(default_factory=list)  # why a metric could not be compared
    gated: bool = False  # whether any metric was compared with its limit

    @property
    def comparable(self) -> bool:
        return all(row and row.status == "ok" for row in (self.pair.old, self.pair.new))


def succeeded(row: Row | None) -> bool:
    """Whether the row exists, ran successfully, and did not fail the numerical check."""
    return row is not None and _fault(row) is None


def _fault(row: Row) -> tuple[str, str] | None:
    """Return the verdict and the reason if the row failed in any way."""
    if row.status != "ok":
        return row.status, row.reason or "no reason is recorded."
    if row.failed_check:
        return row.check.verdict, row.check.reason or "it fails the check."
    if row.watch and row.watch.ending in _FAILED_ENDINGS:
        return row.watch.ending, f"the script ended with status {row.watch.exit_status}."
    return None


def judge_status(finding: Finding) -> None:
    """Record a regression if a row that used to work is now missing or fails."""
    old, new = finding.pair.old, finding.pair.new
    if old is None or old.status != "ok":
        return
    if new is None:
        why = "no config both runs and fits any more." if finding.pair.winner else "NEW has no such row."
        finding.regressions["missing"] = why
    elif (fault := _fault(new)) and (succeeded(old) or new.status != "ok"):
        finding.regressions[fault[0]] = f"now {fault[0]}: {fault[1]}"


def judge_memory(finding: Finding, limit: float, same_capacity: bool) -> None:
    """Record the change in memory, and a regression if it is over `limit`.

    Whether the row fits its GPU is compared only if both GPUs have the same capacity.
    """
    old, new = finding.pair.old, finding.pair.new
    assert old and new
    if same_capacity:
        finding.regressions.update(_worse_fit(old, new, limit))
        finding.gated |= bool(old.fits and new.fits)
    if not finding.pair.is_gated:
        finding.not_gated.append(_why_not_gated(finding.pair, same_capacity))
        return
    before, after, drift = old.memory.peak_bytes, new.memory.peak_bytes, 0.0
    if not (before or after):
        before, after, drift = old.memory.process_bytes, new.memory.process_bytes, RSS_DRIFT
    if not (before and after):
        finding.not_gated.append("memory is not gated: it was not measured in both runs.")
        return
    ratio = after / before
    finding.memory = Change(ratio, ratio / (1 + drift), ratio * (1 + drift))
    finding.memory_bytes, finding.gated = (before, after), True
    if exceeds(finding.memory.low, limit):
        what = "resident memory" if drift else "the peak"
        finding.regressions["larger"] = (
            f"{what} grew by {ratio - 1:.1%}, from {size(before)} to {size(after)}."
        )


def _why_not_gated(pair: Pair, same_capacity: bool) -> str:
    if pair.winner:
        return "the winner is not gated: the search has found another config."
    answer = "the number of GPUs" if pair.row.max_batch is None else "the largest batch"
    if not same_capacity:
        return f"{answer} is not gated, since the GPUs' memory differs."
    return f"{answer} has changed, so the times and the peaks are of different steps, and are not gated."


def _worse_fit(old: Row, new: Row, limit: float) -> Iterator[tuple[str, str]]:
    """Yield a verdict and an explanation for each way in which an estimate fits its GPU less well."""
    if (old.fits, new.fits) == ("yes", "no"):
        yield "too large", "it no longer fits the GPU."
    if old.max_batch and new.max_batch is not None and new.max_batch * (1 + limit) < old.max_batch:
        yield "smaller batch", f"the largest batch fell from {old.max_batch:,} to {new.max_batch:,}."
    if old.min_gpus and new.min_gpus and new.min_gpus > old.min_gpus:
        yield "more GPUs", f"it needs {new.min_gpus:,} GPUs, up from {old.min_gpus:,}."


def exceeds(ratio: float, limit: float) -> bool:
    """Whether new / old is above 1 + `limit`. Exactly the limit passes, despite rounding error."""
    return ratio > (1 + limit) * (1 + 1e-9)
