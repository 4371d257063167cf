"""Two results, held to the limits."""

import dataclasses
from dataclasses import dataclass

from stepbench.core.errors import UsageError
from stepbench.core.results import Results, Row
from stepbench.study.gate import surroundings, times
from stepbench.study.gate.findings import Finding, exceeds, judge_health, judge_memory
from stepbench.study.gate.pairs import pair_rows

_LEAST_DRIFT, _LEAST_DRIFT_ON_ONE_GPU = 0.10, 0.03


@dataclass(frozen=True)
class Limits:
    slowdown: float = 0.05
    memory_growth: float = 0.05
    drift: float | None = None


@dataclass
class Diff:
    old: Results
    new: Results
    limits: Limits
    findings: list[Finding]
    host_differences: list[str]
    evidence: list[times.Evidence] = dataclasses.field(default_factory=list)

    @property
    def regressed(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.regressions]


def diff(old: Results, new: Results, limits: Limits) -> Diff:
    """Raises UsageError where passing would mean nothing."""
    if old.command != new.command:
        raise UsageError(f"OLD is from `{old.command}` and NEW from `{new.command}`, which do not compare.")
    differences = surroundings.host_differences(old, new)
    made = Diff(old, new, limits, [Finding(pair) for pair in pair_rows(old, new)], differences)
    same_capacity = old.environment.get("device_bytes") == new.environment.get("device_bytes")
    for finding in made.findings:
        judge_health(finding)
        if finding.comparable:
            judge_memory(finding, limits.memory_growth, same_capacity)
    _judge_times(made)
    if not any(finding.gated or finding.regressions for finding in made.findings):
        reasons = (reason for finding in made.findings for reason in finding.not_gated)
        why = " ".join(dict.fromkeys(reasons)) or "no row is ok in both files."
        why += " The two searches have no sound trial in common." * bool(old.tuning)
        raise UsageError(f"there is nothing to compare: {why}")
    return made


def _judge_times(made: Diff) -> None:
    timed = [(one, found) for one in made.findings if one.comparable and (found := _evidence(one, made))]
    made.evidence = [found for _, found in timed]
    what = "its ratio to the baseline" if made.host_differences else "its step's time"
    slower = f"{what} has grown by more than the limit, beyond noise and drift."
    for (finding, _), change in zip(timed, times.changes(made.evidence), strict=True):
        finding.time, finding.gated = change, True
        if exceeds(change.low, made.limits.slowdown):
            finding.regressions = {"slower": slower, **finding.regressions}


def _drift(made: Diff, *rows: tuple[Row, Row]) -> float:
    if made.limits.drift is not None:
        return made.limits.drift
    on_one_gpu = str(made.new.environment.get("device")).startswith("cuda") and not made.host_differences
    return times.drift_of(rows, _LEAST_DRIFT_ON_ONE_GPU if on_one_gpu else _LEAST_DRIFT)


def _evidence(finding: Finding, made: Diff) -> times.Evidence | None:
    pair = finding.pair
    assert pair.old and pair.new
    if not (pair.same_set_up and (pair.old.step_ms or pair.new.step_ms)):
        return None
    found = None
    if not (pair.old.step_ms and pair.new.step_ms):
        why = "it was not measured in both runs"
    elif not made.host_differences:
        found = times.evidence([pair.old], [pair.new], _drift(made, (pair.old, pair.new)))
        assert found
        free = [
            times.free_cores(*side)
            for side in ((pair.old, made.old.environment), (pair.new, made.new.environment))
        ]
        same_python = made.old.environment.get("python") == made.new.environment.get("python")
        slowdown = times.host_slowdown(pair.old, pair.new) if same_python else 0.0
        return dataclasses.replace(found, crowding=max(times.crowding(*free), slowdown, key=abs))
    elif pair.baselines:
        drift = _drift(made, (pair.old, pair.new), pair.baselines)
        found = times.evidence([pair.old, pair.baselines[0]], [pair.new, pair.baselines[1]], drift)
        why = "it shares no round with its baseline"
    elif pair.old.versus_baseline:
        why = "the hosts differ, and its baseline has no time in NEW"
    else:
        why = "the hosts differ, and it has no baseline to be divided by"
    if found is None:
        finding.not_gated.append(f"time is not gated: {why}.")
    return found
