"""What to try next: the set-ups one change away from the leader, less those that have no chance."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from stepbench.axes import AXES, compile
from stepbench.study.tuning.goal import Goal
from stepbench.study.tuning.space import Choice, Space
from stepbench.study.tuning.standings import Standings
from stepbench.study.tuning.trial import Trial, is_costly, path

_SHORTEST_COMPILE_S = 3.0
_ON, _OFF = {"checkpointing": "on"}, {"checkpointing": "off"}


class Moves:
    """It follows from the trials alone, so a resumed search goes on where the last one stopped."""

    def __init__(self, space: Space, goal: Goal, trials: Mapping[str, Trial], standings: Standings) -> None:
        self._space, self._goal, self._trials, self._standings = space, goal, trials, standings
        self.skipped: dict[str, str] = {}  # why a value was not tried beside the leader
        found = {space.planned(choice).id: choice for choice in self._all()}
        self.open = [choice for key, choice in found.items() if key not in trials]

    def on_the_way(self) -> list[Choice]:
        """The cheap set-ups that are missing to tell what each of the leader's changes gave."""
        baseline, leader = self._standings.baseline, self._standings.leader
        steps = path(baseline, leader) if baseline and leader else ()
        return [one for one in steps if not (self._trial(one) or is_costly(self._space.planned(one).variant))]

    def _trial(self, choice: Choice) -> Trial | None:
        return self._trials.get(self._space.planned(choice).id)

    def _is_too_large(self, choice: Choice) -> bool:
        return bool((trial := self._trial(choice)) and trial.is_too_large)

    def _all(self) -> Iterator[Choice]:
        defaults, values = self._space.defaults, self._space.values
        yield defaults
        if leader := self._standings.leader:
            # What won beside another compile mode may be a loss beside this one, so undoing comes first.
            yield from sorted(
                self._around(leader.choice, leader), key=lambda one: not self._undoes(one, leader)
            )
            return
        if not self._is_too_large(defaults):  # compiling mends no other fault
            cheap = (one for one in self._around(defaults) if not is_costly(self._space.planned(one).variant))
            yield from cheap
            return
        leanest = {"checkpointing": "on", "batch": min(values.get("batch", [0]))}
        lean = defaults | {name: value for name, value in leanest.items() if name in values}
        yield from self._batches(defaults)
        yield from (defaults | _ON, lean) if "checkpointing" in values else [lean]
        yield from self._around(lean)
        measured = [trial for trial in self._trials.values() if trial.excess]
        if smallest := min(measured, key=lambda trial: trial.row.memory.peak_bytes or math.inf, default=None):
            yield from self._around(smallest.choice)

    def _undoes(self, choice: Choice, leader: Trial) -> bool:
        return any(
            choice[name] == usual != leader.choice[name] for name, usual in self._space.defaults.items()
        )

    def _around(self, centre: Choice, leader: Trial | None = None) -> Iterator[Choice]:
        ran = trial.row if not leader and (trial := self._trial(centre)) and trial.row.processes else None
        # Compiling gains most, so among costly trials its modes come first.
        for name in sorted(self._space.values, key=lambda name: name != "compile"):
            if name == "batch" and name not in self._space.listed:
                yield from self._batches(centre, leader)
                continue
            for value in self._space.values[name]:
                if value == centre[name] or (ran and AXES[name].pointless(value, ran)):
                    continue
                if self._is_worth_trying(name, value, leader):
                    moved = centre | {name: value}
                    yield from [moved] if name == "checkpointing" else self._checkpointed_if_needed(moved)

    def _batches(self, centre: Choice, leader: Trial | None = None) -> Iterator[Choice]:
        """The next larger one, and the next smaller one that fits."""
        if not (ladder := sorted(self._space.values.get("batch", ()))):
            return
        at = ladder.index(centre["batch"])
        for larger in ladder[at + 1 : at + 2]:
            if leader and self._goal.wants_speed and self._is_worth_trying("batch", larger, leader):
                yield from self._checkpointed_if_needed(centre | {"batch": larger})
        for smaller in reversed(ladder[:at]):
            moved = next(self._checkpointed_if_needed(centre | {"batch": smaller}))
            if centre | {"batch": smaller} == moved and not self._is_worth_trying("batch", smaller, leader):
                return
            yield moved
            if not self._is_too_large(moved):
                return

    def _checkpointed_if_needed(self, choice: Choice) -> Iterator[Choice]:
        """Checkpointing costs time, so each change is first tried without it."""
        if "checkpointing" not in choice or not self._goal.wants_speed:
            yield choice
            return
        yield choice | _OFF
        if self._is_too_large(choice | _OFF):
            yield choice | _ON

    def _is_worth_trying(self, name: str, value: Any, leader: Trial | None) -> bool:
        if leader is None or self._trial(leader.choice | {name: value}):
            return True
        if why := self._objection(name, value, leader):
            text = " ".join(
                f"{key.replace('_', '-')}={one}" for key, one in AXES[name].columns(value).items()
            )
            self.skipped[text] = why
        return not why

    def _objection(self, name: str, value: Any, leader: Trial) -> str | None:
        if why := AXES[name].pointless(value, leader.row) or self._lost_before(name, value, leader):
            return why
        if name == "compile" and value in self._standings.distrusted:
            return "it mismatched in another set-up"
        if name != "compile" or not self._goal.wants_speed:
            return None
        if self._goal.train_steps and compile.uses_dynamo(value) and self._standings.baseline:
            job_s = self._goal.job_s(leader.row, self._standings.baseline.row)
            if job_s < _SHORTEST_COMPILE_S:
                return f"the whole job takes {job_s:.1f} s, which is less than any compiling"
        recomputes = value == "fx" and self._goal.fx_budget and name not in self._space.listed
        if recomputes and not any(trial.is_too_large for trial in self._trials.values()):
            return "all fits without recomputing"
        wider = self._trial(leader.choice | {name: "reduce-overhead"}) if value == "default" else None
        if wider and wider.can_win and self._standings.is_clearly_behind(wider, leader):
            return "reduce-overhead does all that it does, and lost clearly"
        return None

    def _lost_before(self, name: str, value: Any, leader: Trial) -> str | None:
        """Against the leader's value, with all else equal."""
        pairs = [
            (other, trial)
            for trial in self._standings.contenders
            if trial.choice[name] == leader.choice[name]
            and (other := self._trial(trial.choice | {name: value}))
            and other is not trial
            and not (other.is_too_large or other.row.status == "timeout")
        ]
        if pairs and not any(other.can_win for other, _ in pairs):
            return "it failed in another set-up"
        ran = [(other, trial) for other, trial in pairs if other.can_win]
        if ran and all(self._standings.is_clearly_behind(*pair) for pair in ran):
            return "it lost clearly in another set-up"
        return None
