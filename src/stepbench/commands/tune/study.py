"""The parent process of `tune`: it runs the search, and then the confirmation run."""

import dataclasses

from stepbench.axes import AXES
from stepbench.base.errors import UsageError
from stepbench.commands.tune import findings
from stepbench.commands.tune.emit.script import training_script
from stepbench.commands.tune.emit.trainer import training_arguments
from stepbench.commands.tune.search.confirm import ConfirmationRun
from stepbench.commands.tune.search.executor import Executor
from stepbench.commands.tune.search.goal import Goal
from stepbench.commands.tune.search.search import Search
from stepbench.commands.tune.search.space import Choice, Space
from stepbench.commands.tune.search.trial import Trial, is_compiled
from stepbench.results.results import Results
from stepbench.results.row import Comparison, Row
from stepbench.results.tune import Tuning
from stepbench.spec.job import Facts
from stepbench.spec.settings import flag
from stepbench.study import grid
from stepbench.study.base import GridStudy
from stepbench.study.launcher import Launcher, OutOfTime
from stepbench.study.out_file import OutFile
from stepbench.study.probe import ProbedModel, preload_for_rows
from stepbench.study.request import Request
from stepbench.study.run_state import runs_again, stopping_rule

_MAX_CONFIGS = 20_000


class TuneStudy(GridStudy):
    """Runs `tune`. The results are rebuilt after every process, so an interrupted run still has a report."""

    _confirmation: ConfirmationRun | None = None

    def succeeded(self) -> bool:
        """Whether there is a best config. Trials that fail are a normal part of a search."""
        return self.results.best is not None

    def _prepare_files(self) -> None:
        emit, out = self._settings.emit, self._settings.out
        self._script = OutFile(emit, False, self._listener.notice, "--emit") if emit else None
        if emit and out and emit.resolve() == out.resolve():
            raise UsageError(f"--emit {emit} would replace --out. Name another.")

    def _plan(self, facts: Facts, models: list[ProbedModel]) -> list[grid.Planned]:
        """Build the goal and the search space, and return every distinct config, the defaults first."""
        (model,) = models
        if model.failure:
            raise UsageError(model.failure.reason)
        self._spec = model.spec
        self._goal = Goal.of(self._request, facts)
        needs_peak = self._goal.peak_cap or not self._goal.wants_speed
        if self._request.has_scripts and needs_peak and not facts.gpu:
            raise UsageError("a script's tensors are counted only on a GPU. --gpu-memory caps its RAM.")
        self._space = Space(self._request, facts, model, self._goal.fx_budget)
        if self._space.size > _MAX_CONFIGS:
            raise UsageError(f"there are {self._space.size:,} configs, and the limit is {_MAX_CONFIGS:,}.")
        self._choices: dict[str, Choice] = {}
        for choice in self._space.choices():
            self._choices.setdefault(self._space.planned(choice).id, choice)
        planned = [self._space.planned(choice) for choice in self._choices.values()]
        own = {name: values for name, values in self._request.axes.items() if name != "memory_budget"}
        for notice in grid.unused_axes(dataclasses.replace(self._request, axes=own), planned):
            self._listener.notice(notice)
        return planned

    def _carry_out(self, launcher: Launcher, facts: Facts, planned: list[grid.Planned]) -> None:
        self.planned_rows = [entry.blank_row() for entry in planned]
        self._tuning = self.results.tuning = Tuning(
            space=self._space.values, set_ups=len(planned), defaults=planned[0].id
        )
        self.results.settings["memory_budget"] = self._goal.peak_cap
        self._note_caps(facts)
        earlier = self._out.resumable(self.results, planned) if self._out else None
        if self._settings.dry_run:
            return
        if not self._request.has_scripts:
            preload_for_rows(self._request, launcher, any(is_compiled(entry.variant) for entry in planned))
        executor = Executor(
            launcher, self._settings, facts, self._goal, self._announce, self._listener.finished
        )
        self._search = Search(
            self._space, self._goal, executor, self._deadline, self._settings.rounds, self._save
        )
        for row in earlier.rows if earlier else ():
            if not runs_again(row) and row.source == "measured":
                self._search.add(self._choices[row.id], row)
        try:
            self._search_and_confirm(earlier)
        except OutOfTime:
            self._listener.notice(
                "--time-limit was reached. If you gave --out, --resume continues from here."
                if self._search.trials
                else "--time-limit was reached before the first trial had finished. Raise it."
            )
        finally:
            if self._search.trials:
                self._emit()
                self._save()

    def _note_caps(self, facts: Facts) -> None:
        """Tell the user where a memory cap does not mean what they might expect."""
        cap, capacity = self._goal.process_cap, self._goal.capacity
        if cap and not facts.gpu:
            self._listener.notice(
                "On a CPU, the cap limits the RAM of the whole process. --memory-budget limits only tensors."
            )
        elif cap and capacity and capacity < cap:
            self._listener.notice("This GPU has less memory than the cap, so its own memory is the limit.")
        if self._settings.gpu:
            self._listener.notice("--gpu sets only the memory cap. Times are measured on this machine.")

    def _search_and_confirm(self, earlier: Results | None) -> None:
        """Search, and confirm the best config. If the confirmation run disqualifies a config, search on."""
        final = earlier.tuning.final if earlier and earlier.tuning else []
        if not all(row.id in self._search.trials for row in final):  # the model has changed since
            final = []
        rule = stopping_rule(self._settings.rounds, earlier if final else None)
        self.results.settings["sequential"] = rule.sequential
        while True:
            self._confirmation = None
            self._search.run()
            leaderboard = self._search.leaderboard()
            if not (leaderboard.baseline and leaderboard.best):
                return
            pair = list(dict.fromkeys([leaderboard.baseline, leaderboard.best]))
            self._confirmation = ConfirmationRun(self._search, pair, rule, final)
            if self._confirmation.run():
                return

    def _announce(self, stage: str, row: Row) -> None:
        """Tell the progress display which process starts next."""
        self._listener.planned([self.planned_rows[0], row])
        stage = f"{stage} {len(self._search.trials) + 1}" if stage == "trial" else stage
        self._listener.trial_started(stage, row, self.planned_rows[0])

    def _save(self) -> None:
        self._publish()
        if self._out:
            self._out.save(self.results)

    def _publish(self) -> None:
        """Rebuild `self.results` from the trials and the confirmation run so far."""
        search, tuning, confirmation = self._search, self._tuning, self._confirmation
        if confirmation and not all(trial.can_win for trial in confirmation.pair):
            confirmation = None
        leaderboard = search.leaderboard()
        neighbors = search.neighbors(leaderboard)
        baseline, winner = leaderboard.baseline, leaderboard.best
        best_so_far, best = confirmation.pair[-1] if confirmation else winner, winner.row if winner else None
        if confirmation:
            position = -1 if confirmation.gain_is_confirmed() else 0
            winner, row = confirmation.pair[position], confirmation.rows[position]
            best = row if row.versus_baseline or (row.processes and not position) else winner.row
        if best and baseline and winner and winner is not baseline and not best.versus_baseline:
            best = best.model_copy(update={"versus_baseline": _from_trials(baseline, winner)})

        self.results.rows, self.results.best = [trial.row for trial in search.trials.values()], best
        tuning.baseline = baseline.row.id if baseline else None
        tuning.final = confirmation.rows if confirmation else []
        tuning.proven = bool(confirmation and confirmation.has_intervals)
        tuning.job_s = confirmation.job_seconds() if confirmation and self._goal.train_steps else {}
        tuning.contributions = findings.contributions(search, baseline, winner) if baseline and winner else []
        tuning.frontier = findings.frontier(search, winner)
        tuning.lost = findings.why_lost(search, best_so_far, winner)
        tuning.over_cap = [key for key, trial in search.trials.items() if trial.excess]
        tuning.skipped = neighbors.skipped
        self.results.unfinished = [self._space.planned(choice).id for choice in neighbors.untried]
        if best and self._spec.library == "transformers":
            tuning.training_arguments, tuning.not_in_trainer = training_arguments(
                best, self.results.environment
            )

    def _emit(self) -> None:
        """Update the results, and write the training script that --emit asks for."""
        self._publish()
        if self._script and (best := self.results.best):
            settings = dataclasses.replace(self._settings, device=self.results.environment["device"])
            text = training_script(
                best, self._spec, settings, self._goal.allocator_bytes, self._tuning.proven
            )
            self._tuning.script = self._script.put(text)


def _from_trials(baseline: Trial, winner: Trial) -> Comparison:
    """Compare the winner with the baseline by their trials alone.

    Trials are not interleaved, and the winner was picked by them, so this has no interval or verdict.
    """
    (whole,) = findings.between([baseline.row, winner.row])
    return Comparison(baseline=baseline.row.id, speedup=whole.speedup, memory_saved=whole.memory_saved)


def require_one_workload(request: Request) -> None:
    """Raise UsageError unless the request has one model, one input shape and a consistent goal."""
    fixed = {name for name, axis in AXES.items() if axis.separates and name != "batch"} | {"memory_budget"}
    several = [flag(name) for name, values in request.axes.items() if name in fixed and len(values) > 1]
    settings = request.settings
    if several or len(request.models) > 1:
        raise UsageError(f"tune takes one {f'value for {several[0]}' if several else 'model'}.")
    if request.has_scripts and (settings.global_batch or request.auto_batch):
        raise UsageError('a script sets its own batch. Search it with "train.py --batch {b}" --set b=8,16.')
    if request.has_scripts and settings.emit:
        raise UsageError("--emit writes a loop for a model. For a script, tune prints the winning command.")
    if settings.global_batch and "accumulate" in request.axes:
        raise UsageError("--global-batch sets the accumulation, so leave out --accumulate.")
    if settings.train_steps and settings.objective == "memory":
        raise UsageError("--train-steps minimizes time, so it cannot go with --objective memory.")
