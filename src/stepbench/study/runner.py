"""Running a grid in interleaved rounds of fresh processes."""

import dataclasses
import itertools
import time
from collections.abc import Iterator
from typing import Literal

from stepbench.axes import uses_compiler
from stepbench.core.errors import UsageError
from stepbench.core.job import Facts, RowJob
from stepbench.core.results import Row
from stepbench.study import foresight
from stepbench.study.base import GridStudy
from stepbench.study.durations import Durations
from stepbench.study.estimator import Estimator
from stepbench.study.grid import Planned
from stepbench.study.launcher import Launcher, OutOfTime
from stepbench.study.ledger import Ledger
from stepbench.study.progress import Left
from stepbench.study.survey import preload_for_rows

_SHARE_FOR_ESTIMATES = 0.05  # of --time-limit


class Study(GridStudy):
    def _carry_out(self, launcher: Launcher, facts: Facts, planned: list[Planned]) -> None:
        self._durations = Durations()
        self._input_errors: list[str | None] = []
        earlier = self._out.resumable(self.results, planned) if self._out else None
        ledger = Ledger(self.results, planned, self._settings.rounds, earlier)
        self.planned_rows = ledger.rows
        self._listener.planned(ledger.rows)
        if self._settings.trace and (kept := sum(bool(row.processes) for row in ledger.rows)):
            self._listener.notice(f"--resume does not trace the {kept} rows that it keeps again.")
        compiles = not self._settings.dry_run and any(uses_compiler(entry.variant) for entry in planned)
        preload_for_rows(self._request, launcher, compiles)
        self._foresee(launcher, facts, ledger)
        if not self._settings.dry_run:
            self.results.environment["start_method"] = launcher.start_method
            self._run_rounds(launcher, ledger)

    def _foresee(self, launcher: Launcher, facts: Facts, ledger: Ledger) -> None:
        gpu = facts.gpu
        # Without a fork, each estimate would pay for the imports.
        if (
            self._request.command != "run"
            or not gpu
            or not gpu.memory_bytes
            or launcher.start_method != "fork"
        ):
            return
        waiting = [ledger.planned[row.id] for row in ledger.rows if row.status == "ok" and not row.processes]
        estimator = Estimator(launcher, dataclasses.replace(self._settings, weights="random"), gpu)
        budget_s = min(foresight.BUDGET_S, _SHARE_FOR_ESTIMATES * (self._deadline - time.monotonic()))
        for estimate in foresight.hopeless_rows(waiting, estimator, gpu.memory_bytes, budget_s):
            self._listener.hopeless(estimate, gpu.memory_bytes)

    def _run_rounds(self, launcher: Launcher, ledger: Ledger) -> None:
        began: dict[str, float] = {}
        try:
            for row in ledger.rows:  # a resumed row may have had nothing to be compared with
                self._check_if_owed(launcher, ledger, row)
            for done, (row, round_index) in enumerate(self._turns(ledger)):
                self._announce(ledger, row, round_index, done)
                began = {row.id: time.monotonic()}
                self._run_process(launcher, ledger, row, round_index)
                self._listener.finished(row)
        except OutOfTime:
            self._listener.notice("--time-limit was reached. With --out, --resume goes on from here.")
            ledger.close_unmeasured({id: time.monotonic() - start for id, start in began.items()})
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
        left = Left(sum(owed.values()), seconds_left, adaptive=self._settings.rounds is None)
        self._listener.started(row, round_index, done, left)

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
