"""Who leads among the trials so far, and which differences between them are more than noise."""

import functools
import math
import statistics
from collections.abc import Sequence

from stepbench.study.tuning.goal import SAME_PEAK, Goal, log_ms_a_sample, log_steps
from stepbench.study.tuning.trial import Trial

_PER_CHANGE = 0.005  # a change must gain this much to be worth its lines
_USUAL_NOISE, _LEAST_NOISE = 0.04, 0.005  # between a row's processes; the first stands in until it is known
_CLEAR = 0.1  # a loss that another compile mode or kernel is unlikely to turn round
_WORTH_A_RACE = 0.015
_MOST_PROCESSES = 4


class Standings:
    def __init__(self, trials: Sequence[Trial], goal: Goal, defaults_id: str) -> None:
        self._goal = goal
        wrong = (trial for trial in trials if trial.is_costly and trial.row.check.verdict == "mismatch")
        self.distrusted = {trial.row.variant["compile"] for trial in wrong}
        self.contenders = [
            trial
            for trial in trials
            if trial.can_win
            and (trial.row.variant["compile"] not in self.distrusted or trial.row.check.verdict == "match")
        ]
        self.baseline = min(self.contenders, key=lambda trial: trial.row.id != defaults_id, default=None)
        self._runners = self.contenders  # those between which time decides
        if not goal.wants_speed:
            least = min(map(self.cost, self.contenders), default=0)
            self._runners = [trial for trial in self.contenders if self.cost(trial) <= least + SAME_PEAK]
        self.leader = min(self._runners, key=self._score, default=None)

    def cost(self, trial: Trial) -> float:
        assert self.baseline
        return self._goal.cost(trial.row, self.baseline.row)

    def _score(self, trial: Trial) -> float:
        assert self.baseline
        changes = sum(value != self.baseline.choice[name] for name, value in trial.choice.items())
        time = self.cost(trial) if self._goal.wants_speed else log_ms_a_sample(trial.row)
        return time + _PER_CHANGE * changes

    @functools.cached_property
    def _noise(self) -> float | None:
        """None until enough processes have been repeated."""
        repeated = [logs for trial in self.contenders if len(logs := log_steps(trial.row)) > 1]
        if (freedom := sum(len(logs) - 1 for logs in repeated)) < 2:
            return None
        pooled = sum(statistics.variance(logs) * (len(logs) - 1) for logs in repeated) / freedom
        return max(_LEAST_NOISE, math.sqrt(pooled))

    def _doubt(self, one: Trial, other: Trial) -> float:
        """Two standard errors of their difference in time."""
        noise = _USUAL_NOISE if self._noise is None else self._noise
        return 2 * noise * math.sqrt(1 / len(one.row.processes) + 1 / len(other.row.processes))

    def is_clearly_behind(self, trial: Trial, other: Trial) -> bool:
        doubt = self._doubt(trial, other) if self._goal.wants_speed else 0.0
        return self.cost(trial) - self.cost(other) > max(_CLEAR, 1.5 * doubt)

    def to_repeat(self) -> list[Trial]:
        """The leader and those that may in truth be better, by how much they need another process."""
        if (leader := self.leader) is None:
            return []
        if self._noise is None and self.baseline and len(self._runners) > 1:
            return [self.baseline]
        rivals = [
            trial
            for trial in sorted(self._runners, key=self._score)
            if trial is not leader
            and self._score(trial) - self._doubt(trial, leader) < self._score(leader) - _WORTH_A_RACE
        ]
        racing = [trial for trial in (leader, *rivals) if len(trial.row.processes) < _MOST_PROCESSES]
        return sorted(racing, key=lambda trial: len(trial.row.processes)) if rivals else []
