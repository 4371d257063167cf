"""The leader against the baseline in fresh processes. Of many noisy trials, the best one was also lucky."""

import itertools
import math
import time
from collections.abc import Callable, Iterator

from stepbench.core.results import Check, Row
from stepbench.core.stats import MIN_ROUNDS, SAME_WITHIN, Rule
from stepbench.study import schedule
from stepbench.study.check import check_group
from stepbench.study.compare import compare, log_ratios
from stepbench.study.launcher import OutOfTime
from stepbench.study.tuning.bench import Bench
from stepbench.study.tuning.search import Search
from stepbench.study.tuning.space import Choice
from stepbench.study.tuning.trial import Trial

_SAME_MATHEMATICS = ("attention", "compile", "optimizer_impl", "checkpointing")


class Proof:
    """`rows` are the baseline's and, if it is another, the leader's."""

    def __init__(
        self,
        search: Search,
        bench: Bench,
        pair: list[Trial],
        rule: Rule,
        earlier: list[Row],
        save: Callable[[], None],
    ) -> None:
        self._search, self._bench, self.pair, self._rule, self._save = search, bench, pair, rule, save
        resumes = [row.id for row in earlier] == [trial.row.id for trial in pair]
        self.rows = earlier if resumes else [trial.planned.blank_row() for trial in pair]

    @property
    def is_complete(self) -> bool:
        if len({len(row.processes) for row in self.rows}) > 1:
            return False
        if len(self.rows) == 1:
            return len(self.rows[0].processes) >= (self._rule.rounds or MIN_ROUNDS)
        return self._rule.comparison_settled(log_ratios(self.rows[0], self.rows[1]))

    def run(self) -> bool:
        """False if one of the two has failed, and is out of the search. Raises OutOfTime."""
        for round_index in itertools.count(min(len(row.processes) for row in self.rows)):
            if self.is_complete:
                break
            if sum(trial.later_s for trial in self.pair) > self._search.seconds_left() and round_index:
                raise OutOfTime
            for row in schedule.in_order(self.rows, round_index):
                if len(row.processes) == round_index and not self._measure(self.rows.index(row)):
                    return False
        return True

    def _measure(self, position: int) -> bool:
        trial, row, began = self.pair[position], self.rows[position], time.monotonic()
        is_first, unchecked = not row.processes, position == 1 and not trial.row.fingerprint
        row = self._bench.process("proof", trial.planned, row, math.inf, is_first and unchecked, self._rule)
        trial.seconds += [] if is_first else [time.monotonic() - began]
        if row.status == "ok" and is_first and not row.failed_check:
            if position == 1:
                trial.row.fingerprint = trial.row.fingerprint or row.fingerprint
                self._check(trial)
            row.check, row.fingerprint = trial.row.check, None
        if row.status != "ok":
            trial.row = row
        else:
            trial.excess = self._search.goal.excess(row)
            trial.row.check = row.check
        if trial.can_win:
            self.rows[position] = row
            if all(one.processes for one in self.rows):
                compare(self.rows, self._rule)
        self._save()
        return trial.can_win

    def _check(self, leader: Trial) -> None:
        """Against the plainest set-up that takes the same batch, and fits."""
        row = leader.row
        row.fingerprint = row.fingerprint or self._bench.fingerprint(leader.planned, math.inf)
        row.check = Check(verdict="skipped", reason="the proof was stopped before the check.")
        found = None
        for choice in self._references(leader) if row.fingerprint else ():
            planned = self._search.space.planned(choice)
            if planned.id == row.id:
                row.check = Check(verdict="skipped", reason="it is itself the plain step for its batch.")
                return
            tried = self._search.trials.get(planned.id)
            if tried and (tried.row.failed_check or tried.row.status != "ok") and not tried.is_too_large:
                continue
            reference = (
                tried.row.model_copy(deep=True) if tried and tried.row.processes else planned.blank_row()
            )
            reference.fingerprint = reference.fingerprint or self._bench.fingerprint(planned, math.inf)
            if reference.fingerprint and not reference.failed_check:
                check_group([reference, row])
                if (found := row.check).verdict != "skipped":
                    return
        lacking = (
            "no plainer set-up of its batch fits." if row.fingerprint else "the check's own process failed."
        )
        row.check = found or Check(verdict="skipped", reason=lacking)

    def _references(self, leader: Trial) -> Iterator[Choice]:
        baseline = self.pair[0].choice
        same_batch = baseline | {name: value for name, value in leader.choice.items() if name == "batch"}
        same_model = leader.choice | {name: baseline[name] for name in _SAME_MATHEMATICS if name in baseline}
        for choice in (same_batch, same_model):
            yield choice
            if self._search.space.planned(choice).variant["checkpointing"] == "off":
                yield choice | {"checkpointing": "on"}

    def leader_wins(self) -> bool:
        """A complete proof must show it. Otherwise this is the best guess."""
        baseline, leader = self.rows[0], self.rows[-1]
        if leader is baseline or not (gain := leader.versus_baseline) or not gain.speedup:
            return leader is not baseline
        goal = self._search.goal
        if not goal.wants_speed:
            return (gain.memory_saved or 0) > SAME_WITHIN / 2
        least = (gain.low if self.is_complete else None) or gain.speedup
        if not goal.train_steps:
            return least > 1 and gain.verdict != "same"
        jobs = self.job_seconds()
        stepping = self._stepping_s(leader)
        return jobs[leader.id] + stepping * (gain.speedup / least - 1) < jobs[baseline.id]

    def job_seconds(self) -> dict[str, float]:
        """The start is the trial's, whose caches were empty, and the steps are the proof's."""
        goal, baseline = self._search.goal, self.pair[0].row
        return {
            row.id: goal.job_s(trial.row, baseline) - self._stepping_s(trial.row) + self._stepping_s(row)
            for trial, row in zip(self.pair, self.rows, strict=True)
            if row.processes
        }

    def _stepping_s(self, row: Row) -> float:
        return self._search.goal.stepping_s(row, self.pair[0].row)
