"""What every command over a grid begins with: its results, its --out file, and the plan."""

import abc
import contextlib
import datetime
import time
from typing import Literal

from stepbench.core.errors import UsageError
from stepbench.core.job import Facts
from stepbench.core.results import Results, Row
from stepbench.study import grid
from stepbench.study.launcher import Launcher
from stepbench.study.out_file import OutFile, prepare_trace_folder
from stepbench.study.progress import Listener
from stepbench.study.request import Request
from stepbench.study.rerun import command_line, saved_settings
from stepbench.study.survey import Surveyed, preload_for_rows, survey


class GridStudy(abc.ABC):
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
        self._prepare_files()
        self.planned_rows: list[Row] = []
        self.results = Results(
            command=request.command,
            environment={"started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")},
            command_line=command_line(request),
            settings=saved_settings(request),
            rows=[],
        )

    def _prepare_files(self) -> None:
        """Those beside --out."""
        if self._settings.trace and not self._settings.dry_run:
            prepare_trace_folder(self._settings.trace)

    def run(self, launcher: Launcher | None = None) -> Results:
        """A launcher that is passed in stays open, so that several studies can share its imports."""
        with contextlib.nullcontext(launcher) if launcher else Launcher() as active:
            active.deadline = self._deadline
            self._listener.preparing()
            facts, models = survey(self._request, active)
            planned = self._plan(facts, models)
            self.results.environment.update(facts.environment)
            self.results.environment["models"] = {
                one.spec.name: one.facts[0].digest for one in models if one.facts
            }
            self._carry_out(active, facts, planned)
        return self.results

    def _plan(self, facts: Facts, models: list[Surveyed]) -> list[grid.Planned]:
        planned = grid.plan(self._request, facts, models)
        for notice in grid.idle_axes(self._request, planned):
            self._listener.notice(notice)
        return planned

    @abc.abstractmethod
    def _carry_out(self, launcher: Launcher, facts: Facts, planned: list[grid.Planned]) -> None:
        """Set `planned_rows` and, unless this is a dry run, fill the results."""


class OneJobStudy(GridStudy):
    """Each row is made in one go, and compared with none."""

    _source: Literal["measured", "estimated"] = "measured"

    def _carry_out(self, launcher: Launcher, facts: Facts, planned: list[grid.Planned]) -> None:
        self.planned_rows = [entry.blank_row(self._source) for entry in planned]
        self._listener.planned(self.planned_rows)
        if self._settings.dry_run:
            return
        preload_for_rows(self._request, launcher, compiles=False)
        self._bad_input: set[str] = set()  # ids
        for done, (entry, blank) in enumerate(zip(planned, self.planned_rows, strict=True)):
            self._listener.making(blank, done, len(planned))
            self.results.rows.append(blank if entry.failure else self._row(entry, launcher, facts))
            # The user's function can only be found wanting by calling it.
            useless = all(one.id in self._bad_input and not one.model.listed for one in planned[: done + 1])
            if useless and done + 1 == len(planned):
                raise UsageError(self.results.rows[0].reason)
            if self._out and not useless:
                self._out.save(self.results)

    @abc.abstractmethod
    def _row(self, entry: grid.Planned, launcher: Launcher, facts: Facts) -> Row:
        """It notes the row in `_bad_input` if the user's function is at fault."""
