"""The leader against the baseline in fresh processes. Of many noisy trials, the best one was also lucky."""

import itertools
import math
import time
from collections.abc import Callable

from stepbench.core.results import Row
from stepbench.core.stats import MIN_ROUNDS, Rule
from stepbench.study import schedule
from stepbench.study.compare import compare, log_ratios
from stepbench.study.launcher import OutOfTime
from stepbench.study.tuning.bench import Bench
from stepbench.study.tuning.goal import SAME_PEAK
from stepbench.study.tuning.search import Search
from stepbench.study.tuning.trial import Trial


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

    @property
    def has_intervals(self) -> bool:
        return self.is_complete and len(self.rows[0].processes) > 1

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
        is_first, unchecked = not row.processes, not trial.row.fingerprint
        row = self._bench.process("proof", trial.planned, row, math.inf, is_first and unchecked, self._rule)
        trial.seconds += [] if is_first else [time.monotonic() - began]
        if row.status == "ok" and is_first and not row.failed_check:
            # The baseline too: it may be a compiled one, and it wins if the leader shows no gain.
            trial.row.fingerprint = trial.row.fingerprint or row.fingerprint
            self._search.references.check(trial, math.inf)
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

    def leader_wins(self) -> bool:
        """The proof must show it. Until that has a few rounds, this is the best guess."""
        baseline, leader = self.rows[0], self.rows[-1]
        if leader is baseline or not (gain := leader.versus_baseline) or not gain.speedup:
            return leader is not baseline
        goal = self._search.goal
        if not goal.wants_speed and abs(saved := gain.memory_saved or 0) > SAME_PEAK:
            return saved > 0
        can_show = self.is_complete or (gain.rounds or 0) >= MIN_ROUNDS
        least = (gain.low if can_show else None) or gain.speedup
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
