"""Running a grid in interleaved rounds of fresh processes."""

import contextlib
import dataclasses
import datetime
import itertools
import time
from collections.abc import Iterator
from typing import Literal

from stepbench.axes import uses_compiler
from stepbench.core.errors import UsageError
from stepbench.core.job import RowJob
from stepbench.core.results import Results, Row
from stepbench.study import grid
from stepbench.study.commands import SETTINGS_OF
from stepbench.study.durations import Durations
from stepbench.study.launcher import Launcher, OutOfTime
from stepbench.study.ledger import Ledger
from stepbench.study.out_file import OutFile, prepare_trace_folder
from stepbench.study.progress import Listener
from stepbench.study.request import Request
from stepbench.study.survey import preload_for_rows, survey


class Study:
    """`results` is kept whole at every moment, so it is of use after Ctrl-C too."""

    def __init__(self, request: Request, listener: Listener, started: float | None = None) -> None:
        self._request, self._settings, self._listener = request, request.settings, listener
        limit = self._settings.time_limit
        self._deadline = (started or time.monotonic()) + limit if limit else float("inf")
        self._out = (
            OutFile(self._settings.out, self._settings.resume, listener.notice)
            if self._settings.out
            else None
        )
        if self._settings.trace and not self._settings.dry_run:
            prepare_trace_folder(self._settings.trace)
        self._durations = Durations()
        self._input_errors: list[str | None] = []
        self.planned_rows: list[Row] = []
        self.results = Results(
            command=request.command,
            environment={"started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")},
            settings={
                name: value
                for name, value in dataclasses.asdict(self._settings).items()
                if name in SETTINGS_OF[request.command] and name not in ("out", "trace", "resume", "dry_run")
            },
            rows=[],
        )

    def run(self, launcher: Launcher | None = None) -> Results:
        """A launcher that is passed in stays open, so that several studies can share its imports."""
        with contextlib.nullcontext(launcher) if launcher else Launcher() as active:
            active.deadline = self._deadline
            ledger = self._prepare(active)
            if not self._settings.dry_run:
                self._run_rounds(active, ledger)
        return self.results

    def _prepare(self, launcher: Launcher) -> Ledger:
        self._listener.preparing()
        facts, models = survey(self._request, launcher)
        planned = grid.plan(self._request, facts, models)
        for notice in grid.idle_axes(self._request, planned):
            self._listener.notice(notice)

        self.results.environment.update(facts.environment)
        self.results.environment["models"] = {
            one.spec.name: one.facts[0].digest for one in models if one.facts
        }
        earlier = self._out.resumable(self.results, {entry.id for entry in planned}) if self._out else None
        ledger = Ledger(self.results, planned, self._settings.rounds, earlier)
        self.planned_rows = ledger.rows
        self._listener.planned(ledger.rows)
        if not self._settings.dry_run:
            preload_for_rows(self._request, launcher, any(uses_compiler(entry.variant) for entry in planned))
            self.results.environment["start_method"] = launcher.start_method
        return ledger

    def _run_rounds(self, launcher: Launcher, ledger: Ledger) -> None:
        try:
            for row in ledger.rows:  # a resumed row may have had nothing to be compared with
                self._check_if_owed(launcher, ledger, row)
            for done, (row, round_index) in enumerate(self._turns(ledger)):
                self._announce(ledger, row, round_index, done)
                self._run_process(launcher, ledger, row, round_index)
                self._listener.finished(row)
        except OutOfTime:
            self._listener.notice("--time-limit was reached. With --out, --resume goes on from here.")
            ledger.close_unstarted("--time-limit was reached before it had run.")
        # The user's function can only be found wanting by calling it.
        if len(self._input_errors) == len(ledger.rows):
            raise UsageError(self._input_errors[0])
        self._save(ledger)

    def _turns(self, ledger: Ledger) -> Iterator[tuple[Row, int]]:
        first = ledger.last_round  # an interrupted round is finished first
        for round_index in itertools.count(first):
            rows = ledger.waiting(round_index)
            if not rows and round_index > first:
                return
            for row in rows:
                if time.monotonic() + self._durations.least(row) >= self._deadline:
                    raise OutOfTime
                yield row, round_index

    def _announce(self, ledger: Ledger, row: Row, round_index: int, done: int) -> None:
        owed = ledger.processes_owed(round_index)
        seconds_left = self._durations.seconds_left(ledger.rows, owed)
        if seconds_left is not None:
            seconds_left = max(0.0, min(seconds_left, self._deadline - time.monotonic()))
        self._listener.started(row, round_index, done, sum(owed.values()), seconds_left)

    def _run_process(self, launcher: Launcher, ledger: Ledger, row: Row, round_index: int) -> None:
        start = time.monotonic()
        outcome = launcher.run(self._job("time", launcher, ledger, row), self._settings.timeout)
        if outcome.bad_input and not ledger.planned[row.id].model.listed:
            self._input_errors.append(outcome.reason)
        ledger.record(row, round_index, outcome)
        self._save(ledger)
        self._check_if_owed(launcher, ledger, row)
        self._durations.record(row, time.monotonic() - start)

    def _check_if_owed(self, launcher: Launcher, ledger: Ledger, row: Row) -> None:
        """In a process of its own, where the one that timed the row did not take its fingerprint."""
        if row.processes and ledger.needs_fingerprint(row):
            ledger.record_check(
                row, launcher.run(self._job("check", launcher, ledger, row), self._settings.timeout)
            )
            self._save(ledger)

    def _job(self, task: Literal["time", "check"], launcher: Launcher, ledger: Ledger, row: Row) -> RowJob:
        planned = ledger.planned[row.id]
        return RowJob(
            task=task,
            settings=self._settings,
            id=row.id,
            model=planned.model,
            variant=planned.variant,
            inspect=not row.processes,
            fingerprint=ledger.needs_fingerprint(row),
            cold=launcher.is_cold(row.id),
        )

    def _save(self, ledger: Ledger) -> None:
        if self._out and len(self._input_errors) < len(self.results.rows):
            self._out.save(self.results)
