"""What has become of one row."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from stepbench.core.numbers import size
from stepbench.core.results import Row
from stepbench.study.gate.pairs import Pair
from stepbench.study.gate.times import Change

RSS_DRIFT = 0.03  # resident memory, unlike the peak of tensors, differs from run to run
_FAULTY_ENDINGS = ("failed", "killed")


@dataclass
class Finding:
    pair: Pair
    time: Change | None = None
    memory: Change | None = None
    memory_bytes: tuple[int, int] | None = None
    regressions: dict[str, str] = field(default_factory=dict)  # a word, and the whole of it
    not_gated: list[str] = field(default_factory=list)
    gated: bool = False  # whether any figure was held to a limit

    @property
    def comparable(self) -> bool:
        return all(row and row.status == "ok" for row in (self.pair.old, self.pair.new))


def is_sound(row: Row | None) -> bool:
    return row is not None and _fault(row) is None


def _fault(row: Row) -> tuple[str, str] | None:
    if row.status != "ok":
        return row.status, row.reason or "no reason is recorded."
    if row.failed_check:
        return row.check.verdict, row.check.reason or "it fails the check."
    if row.watch and row.watch.ending in _FAULTY_ENDINGS:
        return row.watch.ending, f"the script ended with status {row.watch.exit_status}."
    return None


def judge_health(finding: Finding) -> None:
    old, new = finding.pair.old, finding.pair.new
    if old is None or old.status != "ok":
        return
    if new is None:
        why = "no set-up both runs and fits any more." if finding.pair.winner else "NEW has no such row."
        finding.regressions["missing"] = why
    elif (fault := _fault(new)) and (is_sound(old) or new.status != "ok"):
        finding.regressions[fault[0]] = f"now {fault[0]}: {fault[1]}"


def judge_memory(finding: Finding, limit: float, same_capacity: bool) -> None:
    old, new = finding.pair.old, finding.pair.new
    assert old and new
    if same_capacity:
        finding.regressions.update(_worse_fit(old, new, limit))
        finding.gated |= bool(old.fits and new.fits)
    if not finding.pair.same_set_up:
        finding.not_gated.append("the winner is not gated: the search has found another set-up.")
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


def _worse_fit(old: Row, new: Row, limit: float) -> Iterator[tuple[str, str]]:
    if (old.fits, new.fits) == ("yes", "no"):
        yield "too large", "it no longer fits the GPU."
    if old.max_batch and new.max_batch is not None and new.max_batch * (1 + limit) < old.max_batch:
        yield "smaller batch", f"the largest batch fell from {old.max_batch:,} to {new.max_batch:,}."
    if old.min_gpus and new.min_gpus and new.min_gpus > old.min_gpus:
        yield "more GPUs", f"it needs {new.min_gpus:,} GPUs, up from {old.min_gpus:,}."


def exceeds(ratio: float, limit: float) -> bool:
    """A change of just the limit passes, however it rounds."""
    return ratio > (1 + limit) * (1 + 1e-9)
