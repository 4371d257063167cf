"""Running a grid in interleaved rounds of fresh processes."""

import dataclasses
import itertools
import time
from collections.abc import Iterator
from typing import Literal

from stepbench.axes import uses_compiler
from stepbench.base.errors import UsageError
from stepbench.commands.estimate.estimator import Estimator
from stepbench.commands.run import preflight
from stepbench.commands.run.durations import Durations
from stepbench.results.row import Row
from stepbench.spec.job import Facts, RowJob
from stepbench.study.base import GridStudy
from stepbench.study.grid import Planned
from stepbench.study.launcher import Launcher, OutOfTime
from stepbench.study.probe import preload_for_rows
from stepbench.study.progress import Remaining
from stepbench.study.run_state import RunState
from stepbench.study.subjects import subject_of

_PREFLIGHT_SHARE = 0.05  # of --time-limit


class RunStudy(GridStudy):
    """Times each row in rounds of fresh processes, and compares it with its baseline."""

    _state_class = RunState

    def _carry_out(self, launcher: Launcher, facts: Facts, planned: list[Planned]) -> None:
        self._durations = Durations()
        self._input_errors: list[str | None] = []
        earlier = self._out.resumable(self.results, planned) if self._out else None
        state = self._state_class(self.results, planned, self._settings.rounds, earlier)
        self.planned_rows = state.rows
        self._listener.planned(state.rows)
        if self._settings.trace and (kept := sum(bool(row.processes) for row in state.rows)):
            self._listener.notice(f"--resume does not trace the {kept} rows that it keeps again.")
        if not self._request.has_scripts:  # they start as under `python`, and not from the fork server
            compiles = not self._settings.dry_run and any(uses_compiler(entry.variant) for entry in planned)
            preload_for_rows(self._request, launcher, compiles)
            self._preflight(launcher, facts, state)
        if not self._settings.dry_run:
            self.results.environment["start_method"] = launcher.start_method
            self._run_rounds(launcher, state)

    def _preflight(self, launcher: Launcher, facts: Facts, state: RunState) -> None:
        """Warn about the rows that are predicted to run out of GPU memory. They still run."""
        gpu = facts.gpu
        # Without a fork, each estimate would pay for the imports.
        if not gpu or not gpu.memory_bytes or launcher.start_method != "fork":
            return
        waiting = [state.planned[row.id] for row in state.rows if row.status == "ok" and not row.processes]
        estimator = Estimator(launcher, dataclasses.replace(self._settings, weights="random"), gpu)
        budget_s = min(preflight.BUDGET_S, _PREFLIGHT_SHARE * (self._deadline - time.monotonic()))
        for estimate in preflight.predicted_ooms(waiting, estimator, gpu.memory_bytes, budget_s):
            self._listener.predicted_oom(estimate, gpu.memory_bytes)

    def _run_rounds(self, launcher: Launcher, state: RunState) -> None:
        """Run rounds until every row is settled or --time-limit is reached, and save the results."""
        began: dict[str, float] = {}
        try:
            for row in state.rows:  # a resumed row may have had nothing to be compared with
                self._check_if_needed(launcher, state, row)
            for done, (row, round_index) in enumerate(self._turns(state)):
                self._report_start(state, row, round_index, done)
                began = {row.id: time.monotonic()}
                self._run_process(launcher, state, row, round_index)
                self._listener.finished(row)
        except OutOfTime:
            self._listener.notice("--time-limit was reached. With --out, --resume goes on from here.")
            state.time_out_unmeasured({id: time.monotonic() - start for id, start in began.items()})
        # A bad model function shows only when it is called. If it fails every row, that is a usage error.
        if len(self._input_errors) == len(state.rows):
            raise UsageError(self._input_errors[0])
        self._save(state)

    def _turns(self, state: RunState) -> Iterator[tuple[Row, int]]:
        """Yield the row and round of each process to run. Raise `OutOfTime` if the next cannot finish."""
        first = state.last_round  # an interrupted round is finished first
        for round_index in itertools.count(first):
            rows = state.waiting(round_index)
            if not rows and round_index > first:
                return
            for row in rows:
                if time.monotonic() + self._durations.least(row) >= self._deadline:
                    raise OutOfTime
                yield row, round_index

    def _report_start(self, state: RunState, row: Row, round_index: int, done: int) -> None:
        """Tell the listener that a process starts, and how much work remains."""
        needed = state.processes_needed(round_index)
        seconds_left = self._durations.seconds_left(state.rows, needed)
        if seconds_left is not None:
            seconds_left = max(0.0, min(seconds_left, self._deadline - time.monotonic()))
        left = Remaining(sum(needed.values()), seconds_left, adaptive=self._settings.rounds is None)
        self._listener.started(row, round_index, done, left)

    def _run_process(self, launcher: Launcher, state: RunState, row: Row, round_index: int) -> None:
        """Time the row in one fresh process, then record and save the outcome."""
        start = time.monotonic()
        job = self._job("time", launcher, state, row)
        outcome = subject_of(job.model).run(job, launcher, self._settings.timeout)
        if outcome.bad_input and not state.planned[row.id].model.listed:
            self._input_errors.append(outcome.reason)
        state.record(row, round_index, outcome)
        self._save(state)
        self._check_if_needed(launcher, state, row)
        self._durations.record(row, time.monotonic() - start)

    def _check_if_needed(self, launcher: Launcher, state: RunState, row: Row) -> None:
        """Take the row's fingerprint in a separate process, if the timing process did not take it."""
        if row.processes and state.needs_fingerprint(row):
            outcome = launcher.run(self._job("check", launcher, state, row), self._settings.timeout)
            state.record_check(row, outcome)
            self._save(state)

    def _job(self, mode: Literal["time", "check"], launcher: Launcher, state: RunState, row: Row) -> RowJob:
        planned = state.planned[row.id]
        return RowJob(
            task=self._request.command.task,
            mode=mode,
            settings=self._settings,
            id=row.id,
            model=planned.model,
            variant=planned.variant,
            inspect=not row.processes,
            fingerprint=state.needs_fingerprint(row),
            cold=launcher.is_cold(row.id),
        )

    def _save(self, state: RunState) -> None:
        """Write --out, unless every row so far has failed on bad input."""
        if self._out and len(self._input_errors) < len(self.results.rows):
            self._out.save(self.results)
