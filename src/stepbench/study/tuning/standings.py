"""Who leads among the trials so far, and which differences between them are more than noise."""

import functools
import math
import statistics
from collections.abc import Sequence

from stepbench.study.tuning.goal import Goal, log_ms_a_sample, log_steps
from stepbench.study.tuning.trial import Trial

_PER_CHANGE = 0.005  # a change must gain this much to be worth its lines
_TIME_BREAKS_TIES = 0.02  # under the memory objective
_USUAL_NOISE, _LEAST_NOISE = 0.04, 0.005  # between a row's processes; the first stands in until it is known
_CLEAR = 0.1  # a loss that another compile mode or kernel is unlikely to turn round
_WORTH_A_RACE = 0.015
_MOST_PROCESSES = 4


class Standings:
    def __init__(self, trials: Sequence[Trial], goal: Goal) -> None:
        self._goal = goal
        self.contenders = [trial for trial in trials if trial.can_win]
        self.baseline = next(iter(self.contenders), None)
        self.leader = min(self.contenders, key=self._score, default=None)

    def cost(self, trial: Trial) -> float:
        assert self.baseline
        return self._goal.cost(trial.row, self.baseline.row)

    def _score(self, trial: Trial) -> float:
        assert self.baseline
        changes = sum(value != self.baseline.choice[name] for name, value in trial.choice.items())
        tie_break = 0 if self._goal.wants_speed else _TIME_BREAKS_TIES * log_ms_a_sample(trial.row)
        return self.cost(trial) + _PER_CHANGE * changes + tie_break

    @functools.cached_property
    def _noise(self) -> float | None:
        """None until enough processes have been repeated."""
        repeated = [logs for trial in self.contenders if len(logs := log_steps(trial.row)) > 1]
        if not self._goal.wants_speed:
            return 0.0
        if (freedom := sum(len(logs) - 1 for logs in repeated)) < 2:
            return None
        pooled = sum(statistics.variance(logs) * (len(logs) - 1) for logs in repeated) / freedom
        return max(_LEAST_NOISE, math.sqrt(pooled))

    def _doubt(self, one: Trial, other: Trial) -> float:
        """Two standard errors of their difference."""
        noise = _USUAL_NOISE if self._noise is None else self._noise
        return 2 * noise * math.sqrt(1 / len(one.row.processes) + 1 / len(other.row.processes))

    def is_clearly_behind(self, trial: Trial, other: Trial) -> bool:
        return self.cost(trial) - self.cost(other) > max(_CLEAR, 1.5 * self._doubt(trial, other))

    def to_repeat(self) -> list[Trial]:
        """The leader and those that may in truth be better, by how much they need another process."""
        if (leader := self.leader) is None or not self._goal.wants_speed:
            return []
        if self._noise is None and self.baseline and len(self.contenders) > 1:
            return [self.baseline]
        rivals = [
            trial
            for trial in sorted(self.contenders, key=self._score)
            if trial is not leader
            and self._score(trial) - self._doubt(trial, leader) < self._score(leader) - _WORTH_A_RACE
        ]
        racing = [trial for trial in (leader, *rivals) if len(trial.row.processes) < _MOST_PROCESSES]
        return sorted(racing, key=lambda trial: len(trial.row.processes)) if rivals else []
