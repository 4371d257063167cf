"""What the trials show beside the winner: what each change gave, the frontier, and why the rest lost."""

import itertools
import math

from stepbench.core.results import Row
from stepbench.core.tuned import Contribution
from stepbench.study.tuning.goal import Goal, log_ms_a_sample
from stepbench.study.tuning.search import Search
from stepbench.study.tuning.standings import Standings
from stepbench.study.tuning.trial import Trial, path

_WITHIN_NOISE = 0.02


def contributions(search: Search, baseline: Trial, winner: Trial) -> list[Contribution]:
    """A change after which the step could not be measured is counted with the next."""
    tried = (search.trials.get(search.space.planned(choice).id) for choice in path(baseline, winner))
    chain = dict.fromkeys([baseline, *(trial for trial in tried if trial and trial.row.status == "ok")])
    return between([trial.row for trial in chain])


def between(rows: list[Row]) -> list[Contribution]:
    found = []
    for before, after in itertools.pairwise(rows):
        changes = {name: value for name, value in after.variant.items() if value != before.variant[name]}
        old, new = before.memory.peak_bytes, after.memory.peak_bytes
        speedup = math.exp(log_ms_a_sample(before) - log_ms_a_sample(after))
        saved = 1 - new / old if old and new else None
        found.append(Contribution(changes=changes, row=after.id, speedup=speedup, memory_saved=saved))
    return found


def frontier(search: Search) -> list[str]:
    """Of the sound trials, those that no other beats in both time and memory, from the fastest on."""
    rows = (trial.row for trial in search.trials.values())
    sound = [row for row in rows if row.status == "ok" and not row.failed_check and row.memory.peak_bytes]
    ids, least = [], math.inf
    for row in sorted(sound, key=log_ms_a_sample):
        if row.memory.peak_bytes and row.memory.peak_bytes < least * (1 - _WITHIN_NOISE / 2):
            ids.append(row.id)
            least = row.memory.peak_bytes
    return ids


def why_lost(search: Search, leader: Trial | None, winner: Trial | None) -> dict[str, str]:
    """The two differ if the leader's gain did not hold."""
    standings, others = search.standings(), (trial for trial in search.trials.values() if trial is not winner)
    numbers = {trial: number for number, trial in enumerate(search.trials.values(), 1)}
    who = f"{'row' if leader is winner else 'the leading row'} {numbers[leader]}" if leader else ""
    return {trial.row.id: _why(trial, leader, who, standings, search.goal) for trial in others}


def _why(trial: Trial, leader: Trial | None, who: str, standings: Standings, goal: Goal) -> str:
    row = trial.row
    if row.status != "ok":
        return f"{row.reason}" if row.source == "estimated" else f"{row.status}: {row.reason}"
    if row.failed_check:
        return f"{row.check.verdict}: {row.check.reason}"
    if trial.excess:
        return trial.excess
    if trial not in standings.contenders:
        return "it is not checked, and its compile mode mismatched in another set-up."
    assert leader
    if trial is leader:
        return "it led the trials, but the proof did not show a gain."
    behind = math.exp(standings.cost(trial) - standings.cost(leader)) - 1
    if behind <= _WITHIN_NOISE:
        return (
            f"it is about as small as {who}, and no faster."
            if not goal.wants_speed
            else f"it is within {_WITHIN_NOISE:.0%} of {who}."
        )
    if not goal.wants_speed:
        return f"it needs {behind:.0%} more memory than {who}."
    what = "its job, with the start, would take" if goal.train_steps else "its trial took"
    unit = " a sample" * (not goal.train_steps and row.samples_per_step != leader.row.samples_per_step)
    return f"{what} {behind:.0%} longer{unit} than {who}'s."
