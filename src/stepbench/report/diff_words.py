"""What a diff says, for the terminal and for Markdown alike."""

import collections
import json
import math
import statistics
from collections.abc import Iterator
from typing import Any

from stepbench.core.numbers import figure, size
from stepbench.core.results import Results, Row
from stepbench.report.labels import Labels
from stepbench.study.gate import surroundings
from stepbench.study.gate.diff import Diff
from stepbench.study.gate.findings import RSS_DRIFT, Finding, exceeds, is_sound

_LONGEST_VALUE = 100
_NOTABLY_CROWDED = 0.1


def name(finding: Finding, labels: Labels) -> str:
    row = finding.pair.row
    rank = f"rank {row.observed['rank']}" if "rank" in row.observed else ""
    return " ".join(filter(None, ["winner:" * finding.pair.winner, labels.variant(row), rank])).rstrip(":")


def origin(results: Results) -> str:
    facts = results.environment
    return ", ".join(str(facts[key]) for key in ("device_name", "started") if facts.get(key))


def percent(ratio: float) -> str:
    change = (ratio - 1) * 100
    if abs(change) < 0.05:
        return "0%"
    return ">+999%" if change > 999 else f"{change:+.{int(abs(change) < 9.95)}f}%"


def _limit(share: float) -> str:
    return f"{share * 100:g}%"


def step_cell(finding: Finding) -> str:
    times = [figure(row.step_ms.median) if row and row.step_ms else "" for row in _rows(finding)]
    return " → ".join(time or "–" for time in times) if any(times) else ""


def _rows(finding: Finding) -> tuple[Row | None, Row | None]:
    return finding.pair.old, finding.pair.new


def time_cell(finding: Finding) -> str:
    if not (change := finding.time):
        return ""
    low, high = (percent(bound).rstrip("%") for bound in (change.low, change.high))
    return f"{percent(change.ratio)} ({low} to {high})"


def memory_cell(finding: Finding) -> str:
    if not (finding.memory and finding.memory_bytes):
        return ""
    return f"{size(finding.memory_bytes[1])} {percent(finding.memory.ratio)}"


def verdict(finding: Finding, diff: Diff) -> str:
    old, new = _rows(finding)
    if finding.regressions:
        return ", ".join(finding.regressions)
    if new and not new.processes and new.id in diff.new.unfinished:
        return "not run"
    if old is None:
        return "new" if is_sound(new) else "new, fails"
    if not is_sound(old):
        return "mended" if is_sound(new) else "still fails" if new else "gone"
    limits = ((finding.time, diff.limits.slowdown), (finding.memory, diff.limits.memory_growth))
    if any(change and exceeds(change.ratio, limit) for change, limit in limits):
        return "unclear"
    if finding.not_gated:
        return "partly gated" if finding.gated else "not gated"
    # A better ratio could as well mean that the baseline has slowed.
    gained = finding.time and finding.time.high < 1 and not diff.host_differences
    return "faster" if gained else "passes"


def remarks(finding: Finding) -> Iterator[str]:
    old, new = _rows(finding)
    yield from finding.regressions.values()
    yield from finding.not_gated
    if old and new and finding.comparable:
        if altered := surroundings.of_rows(old, new):
            yield "; ".join(f"{key} {value(before)} → {value(after)}" for key, before, after in altered) + "."
        if "slower" in finding.regressions:
            yield from (f"NEW warns: {text}" for text in new.warnings)


def value(raw: Any) -> str:
    text = "–" if raw is None else raw if isinstance(raw, str) else json.dumps(raw, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "..."


def method(diff: Diff) -> Iterator[str]:
    """How each figure was gated."""
    drifts = sorted(round(math.expm1(one.drift), 3) for one in diff.evidence)
    allowed = " to ".join(dict.fromkeys(map(_limit, drifts[:1] + drifts[-1:])))
    how = f"limit {_limit(diff.limits.slowdown)}, allowing {allowed} for drift"
    other_host = f"Another host ({', '.join(diff.host_differences)} changed)"
    if not any(row and row.step_ms for finding in diff.findings for row in _rows(finding)):
        yield "Time is not gated: these results hold none."
    elif not diff.evidence:
        yield f"{other_host}: time is not gated." if diff.host_differences else "Time is not gated."
    elif diff.host_differences:
        yield (
            f"{other_host}: time is gated through each row's ratio to its own run's baseline ({how}). "
            "A slowdown that the baseline shares is not seen."
        )
    else:
        where = (
            "Same host"
            if diff.new.environment.get("host")
            else "No host is recorded, and no hardware differs"
        )
        yield f"{where}: time is gated directly ({how})."
    resident = any(one.memory and one.memory.low < one.memory.ratio for one in diff.findings)
    kind = (
        f"the process's resident memory, allowing {_limit(RSS_DRIFT)} for drift" if resident else "its peak"
    )
    if any(finding.memory for finding in diff.findings):
        yield f"Memory is gated by {kind} (limit {_limit(diff.limits.memory_growth)})."
    if diff.new.tuning:
        yield "The trials that both searches finished are compared, and the winner if it is the same."


def caveats(diff: Diff) -> Iterator[str]:
    """What limits the gate's sight."""
    real = [one for one in diff.evidence if not one.copied]
    if copies := len(diff.evidence) - len(real):
        yield (
            f"In {_counted(copies)}, NEW has the very samples of OLD, up to a factor, so noise cancels. "
            "Between two real runs the bounds are wider."
        )
    if single := sum(not one.freedom for one in real):
        yield f"In {_counted(single)}, each run had one process, so the noise between processes is assumed."
    if crowded := sum(abs(one.crowding) > _NOTABLY_CROWDED for one in real):
        yield f"In {_counted(crowded)}, the host was busier or slower in one run, which widens the bounds."
    if diff.new.unfinished:
        yield "NEW is unfinished: --resume would go on with it."
    if hidden := [one.time.ratio / one.time.low for one in diff.findings if one.time and one.time.low]:
        least = (1 + diff.limits.slowdown) * statistics.median(hidden)
        yield f"At this noise and drift, a typical row's time fails from {percent(least)} on."


def conclusion(diff: Diff) -> str:
    if regressed := diff.regressed:
        kinds = collections.Counter(word for finding in regressed for word in finding.regressions)
        listed = ", ".join(f"{count:,} {word}" for word, count in kinds.items())
        return f"Regression in {len(regressed):,} of {_counted(len(diff.findings))}: {listed}."
    parts = [f"No regression is shown in {_counted(sum(finding.gated for finding in diff.findings))}."]
    if unclear := sum(verdict(finding, diff) == "unclear" for finding in diff.findings):
        parts.append(f"Unclear in {unclear:,}: over the limit, but within noise and drift.")
    if partly := sum(bool(finding.not_gated) for finding in diff.findings):
        parts.append(f"Time or memory is not gated in {partly:,}.")
    return " ".join(parts)


def _counted(rows: int) -> str:
    return f"{rows:,} row{'s' * (rows != 1)}"
