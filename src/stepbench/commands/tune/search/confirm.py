"""The confirmation run: the best config so far against the baseline, in fresh processes.

Picking the fastest of many noisy trials overstates its speed (selection bias), so the trials' times are not
reported as the gain. Both configs are measured again, as `run` would compare them:

1. Each round runs one fresh process of each config, so that a drift in the machine's speed affects both.
2. The rounds' log time ratios give a confidence interval for the speedup. Rounds are added until the stopping
   rule is met or time runs out.
3. Each config's first process also goes through the numerical check. A config that fails it, crashes or
   exceeds a memory cap is disqualified, and the search continues without it.
4. The baseline wins unless the interval's lower end shows a gain.
"""

import itertools
import math
import time

from stepbench.commands.tune.search.goal import SAME_PEAK
from stepbench.commands.tune.search.search import Search
from stepbench.commands.tune.search.trial import Trial
from stepbench.results.row import Row
from stepbench.results.stats import MIN_ROUNDS, Rule
from stepbench.study import schedule
from stepbench.study.compare import compare, log_ratios
from stepbench.study.launcher import OutOfTime


class ConfirmationRun:
    """Measures `pair` again, and collects the new measurements in `rows`.

    Both lists hold the baseline and then, if it is another config, the best so far. The rows in `earlier` are
    continued if they are those of the same pair.
    """

    def __init__(self, search: Search, pair: list[Trial], rule: Rule, earlier: list[Row]) -> None:
        self._search, self._executor, self.pair, self._rule = search, search.executor, pair, rule
        resumes = [row.id for row in earlier] == [trial.row.id for trial in pair]
        self.rows = earlier if resumes else [trial.planned.blank_row() for trial in pair]

    @property
    def is_complete(self) -> bool:
        """Whether both configs have run equally many rounds, and the stopping rule needs no more."""
        if len({len(row.processes) for row in self.rows}) > 1:
            return False
        if len(self.rows) == 1:
            return len(self.rows[0].processes) >= (self._rule.rounds or MIN_ROUNDS)
        return self._rule.comparison_settled(log_ratios(self.rows[0], self.rows[1]))

    @property
    def has_intervals(self) -> bool:
        return self.is_complete and len(self.rows[0].processes) > 1

    def run(self) -> bool:
        """Run rounds until complete. Return False if a config is disqualified. Raises OutOfTime."""
        for round_index in itertools.count(min(len(row.processes) for row in self.rows)):
            if self.is_complete:
                break
            if sum(trial.repeat_s for trial in self.pair) > self._search.seconds_left() and round_index:
                raise OutOfTime
            for row in schedule.in_order(self.rows, round_index):
                if len(row.processes) == round_index and not self._measure(self.rows.index(row)):
                    return False
        return True

    def _measure(self, position: int) -> bool:
        """Run one more process of the config at `position`, and return whether it can still win."""
        trial, row, began = self.pair[position], self.rows[position], time.monotonic()
        is_first = not row.processes
        fingerprint = is_first and not trial.row.fingerprint
        row = self._executor.measure("confirmation", trial.planned, row, math.inf, fingerprint, self._rule)
        trial.seconds += [] if is_first else [time.monotonic() - began]
        if row.status == "ok" and is_first and not (row.failed_check or row.watch):  # boost checks itself
            # Check the baseline too: it may be compiled, and it wins if the other config shows no gain.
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
            if all(final.processes for final in self.rows):
                compare(self.rows, self._rule)
        self._search.save()
        return trial.can_win

    def gain_is_confirmed(self) -> bool:
        """Whether the best config so far beats the baseline.

        The lower end of the speedup's interval decides. While an unfinished run has fewer than MIN_ROUNDS
        rounds, the point estimate decides, and before the first round the trials do.
        """
        baseline, best = self.rows[0], self.rows[-1]
        if best is baseline or not (gain := best.versus_baseline) or not gain.speedup:
            return best is not baseline
        goal = self._search.goal
        if not goal.wants_speed and abs(saved := gain.memory_saved or 0) > SAME_PEAK:
            return saved > 0
        can_show = self.is_complete or (gain.rounds or 0) >= MIN_ROUNDS
        least = (gain.low if can_show else None) or gain.speedup
        if not goal.train_steps:
            return least > 1 and gain.verdict != "same"
        jobs = self.job_seconds()
        stepping = self._stepping_s(best)
        return jobs[best.id] + stepping * (gain.speedup / least - 1) < jobs[baseline.id]

    def job_seconds(self) -> dict[str, float]:
        """Return, by row id, the time of a whole job of --train-steps.

        The startup time is the trial's, whose compiler caches were empty. The step time is this run's.
        """
        goal, baseline = self._search.goal, self.pair[0].row
        return {
            row.id: goal.job_s(trial.row, baseline) - self._stepping_s(trial.row) + self._stepping_s(row)
            for trial, row in zip(self.pair, self.rows, strict=True)
            if row.processes
        }

    def _stepping_s(self, row: Row) -> float:
        return self._search.goal.stepping_s(row, self.pair[0].row)
