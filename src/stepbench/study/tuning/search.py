"""The search: cheap trials, then costly ones, with more processes wherever it is close."""

import math
import time
from collections.abc import Callable

from stepbench.core.results import Row
from stepbench.core.stats import MIN_ROUNDS
from stepbench.study.tuning.bench import Bench
from stepbench.study.tuning.goal import Goal
from stepbench.study.tuning.moves import Moves
from stepbench.study.tuning.references import References
from stepbench.study.tuning.space import Choice, Space
from stepbench.study.tuning.standings import Standings
from stepbench.study.tuning.trial import Trial, is_costly

_FOR_CHEAP_TRIALS = 0.15  # of the time limit, while costly ones wait
_TRIAL_AND_CHECK = 2.5  # a costly trial that wins needs this many times its own time, to be checked
_QUICK_COMPILE_S = 10.0
_START_AND_INSPECTION = 3.0  # times the baseline's trial: what a costly one may take beside its job
_SAFETY = 1.15


class Search:
    def __init__(
        self,
        space: Space,
        goal: Goal,
        bench: Bench,
        deadline: float,
        rounds: int | None,
        save: Callable[[], None],
    ) -> None:
        self.space, self.goal, self._bench, self._save = space, goal, bench, save
        self._deadline, self._rounds = deadline, rounds or MIN_ROUNDS
        self._cheap_until = time.monotonic() + _FOR_CHEAP_TRIALS * self.seconds_left()
        self.trials: dict[str, Trial] = {}
        self.references = References(space, bench, self.trials)

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def standings(self) -> Standings:
        return Standings(list(self.trials.values()), self.goal, self.space.planned(self.space.defaults).id)

    def moves(self, standings: Standings) -> Moves:
        return Moves(self.space, self.goal, self.trials, standings)

    def run(self) -> None:
        """Until nothing is left that may win, or only the time to prove the leader."""
        while self._take_a_step():
            self._save()

    def _take_a_step(self) -> bool:
        standings = self.standings()
        moves = self.moves(standings)
        choices = moves.open
        costly = [one for one in choices if is_costly(self.space.planned(one).variant)]
        cheap = [one for one in choices if one not in costly]
        races = standings.to_repeat()
        steps: list[tuple[Choice | Trial, ...]] = [
            (*cheap, *(trial for trial in races if not trial.is_costly)),
            tuple(costly),
        ]
        if standings.leader and time.monotonic() > self._cheap_until:
            steps.reverse()
        for step in (*steps[0], *steps[1], *races, *moves.on_the_way()):
            if isinstance(step, Trial):
                if step.later_s * _SAFETY < (spare := self._spare(standings)):
                    self._repeat(step, spare)
                    return True
            elif seconds := self._allowance(step, standings):
                self._try_out(step, seconds, standings)
                return True
        return False

    def _spare(self, standings: Standings) -> float:
        """What is left after the leader's proof."""
        leader, baseline = standings.leader, standings.baseline
        left = self.seconds_left()
        if not (leader and baseline):
            return left
        pair = {leader, baseline}
        unchecked = {trial for trial in pair if not trial.row.fingerprint}
        proof = sum(trial.first_s for trial in {leader} | unchecked)
        proof += self._rounds * sum(trial.later_s for trial in pair)
        # Where a proof is needless or too late, searching on is of more use, unless a check is still owed.
        return left if (leader is baseline or proof > left) and not unchecked else left - _SAFETY * proof

    def _allowance(self, choice: Choice, standings: Standings) -> float:
        """The seconds that a first process may take. 0 if it is not likely to finish in them."""
        seconds, baseline = self._spare(standings), standings.baseline
        if not (baseline and standings.leader):
            return max(0.0, seconds)
        variant = self.space.planned(choice).variant
        alike = [
            trial.first_s
            for trial in self.trials.values()
            if trial.row.processes and trial.planned.variant["compile"] == variant["compile"]
        ]
        if not is_costly(variant):
            return seconds if seconds > min(alike, default=baseline.first_s) else 0
        seconds = min(seconds, (self.seconds_left() - self._rounds * baseline.later_s) / _TRIAL_AND_CHECK)
        if seconds < min(alike, default=baseline.first_s + _QUICK_COMPILE_S):
            return 0
        return min(seconds, self._longest_start_s(standings))

    def _longest_start_s(self, standings: Standings) -> float:
        """Under --train-steps, a trial that compiles for longer than the leader's job cannot win."""
        if not (self.goal.train_steps and standings.leader and standings.baseline):
            return math.inf
        return math.exp(standings.cost(standings.leader)) + _START_AND_INSPECTION * standings.baseline.first_s

    def _try_out(self, choice: Choice, seconds: float, standings: Standings) -> None:
        """A costly one is checked only if it leads in the end, since the check may compile it again."""
        planned, began = self.space.planned(choice), time.monotonic()
        if refusal := self._bench.refusal(planned, seconds):
            self.add(choice, refusal)
            return
        started, is_cheap = time.monotonic(), not is_costly(planned.variant)
        row = self._bench.process("trial", planned, planned.blank_row(), began + seconds - started, is_cheap)
        if row.status == "timeout" and time.monotonic() - began >= self._longest_start_s(standings):
            row.reason = "its start alone outlasted the leader's whole job of --train-steps."
        if row.status == "ok" and not (row.fingerprint or row.failed_check):
            row.check.reason = "it would be checked in the proof."
        trial = self.add(choice, row)
        trial.seconds.append(time.monotonic() - started)
        if row.fingerprint and not row.failed_check:
            self.references.check(trial, self.seconds_left())

    def add(self, choice: Choice, row: Row) -> Trial:
        excess = self.goal.excess(row) if row.status == "ok" else None
        trial = self.trials[row.id] = Trial(choice, self.space.planned(choice), row, excess)
        return trial

    def _repeat(self, trial: Trial, seconds: float) -> None:
        began = time.monotonic()
        row = self._bench.process("again", trial.planned, trial.row, seconds, fingerprint=False)
        trial.seconds += [trial.first_s] * (not trial.seconds) + [time.monotonic() - began]
        if row.status != "timeout":
            trial.row = row
