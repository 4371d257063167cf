"""The processes of a search: estimates, trials and checks."""

import dataclasses
from collections.abc import Callable
from typing import Literal

from stepbench.core import gpus
from stepbench.core.errors import UsageError
from stepbench.core.job import Facts, Outcome, RowJob
from stepbench.core.results import Fingerprint, Row
from stepbench.core.settings import Settings
from stepbench.core.stats import Rule
from stepbench.core.summary import summarize
from stepbench.study.estimator import Estimator
from stepbench.study.grid import Planned
from stepbench.study.launcher import Launcher
from stepbench.study.tuning.goal import Goal

_ESTIMATE_S = 60.0
_ROOMY = 0.2  # of the capacity: no single change is then likely to exhaust it
_UNCOMPILED = {"compile": "off", "fullgraph": False, "memory_budget": "off"}  # one estimate serves all modes


class Bench:
    def __init__(
        self,
        launcher: Launcher,
        settings: Settings,
        facts: Facts,
        goal: Goal,
        on_start: Callable[[str, Row], None],
        on_end: Callable[[Row], None],
    ) -> None:
        self._launcher, self._settings, self._goal = launcher, settings, goal
        self._on_start, self._on_end = on_start, on_end
        self._device_name = facts.environment.get("device_name")
        target = facts.gpu or gpus.target(None, None)
        self._estimator = Estimator(launcher, dataclasses.replace(settings, weights="random"), target)
        self._roomy: set[tuple[object, ...]] = set()
        self._started: set[str] = set()  # ids
        self._filled: set[str] = set()  # caches

    def refusal(self, planned: Planned, seconds: float) -> Row | None:
        """The failed row of a set-up that has no chance."""
        if planned.failure:
            return planned.blank_row()
        if why := self._hopeless(planned, min(seconds, _ESTIMATE_S)):
            return planned.failed(Outcome(status="oom", reason=why)).blank_row("estimated")
        return None

    def _hopeless(self, planned: Planned, seconds: float) -> str | None:
        size = tuple(str(planned.variant[name]) for name in ("batch", "set", "train"))
        room = self._goal.room
        if not room or size in self._roomy:
            return None
        estimate = self._estimator.row(planned.model, planned.variant | _UNCOMPILED, seconds)
        if estimate.status != "ok" or (estimate.memory.peak_bytes or 0) < _ROOMY * room:
            self._roomy |= {size} if planned.variant["checkpointing"] == "off" else set()
            return None
        return self._goal.hopeless(estimate, planned.variant["compile"])

    def process(
        self,
        stage: str,
        planned: Planned,
        row: Row,
        seconds: float,
        fingerprint: bool,
        rule: Rule | None = None,
    ) -> Row:
        """The row with one more process, or failed."""
        self._on_start(stage, planned.blank_row())
        outcome = self._run("time", planned, seconds, inspect=not row.processes, fingerprint=fingerprint)
        if outcome.bad_input:
            raise UsageError(outcome.reason)
        if outcome.row is None:
            if outcome.status == "timeout" and seconds < self._settings.timeout:
                outcome.reason = f"it was stopped after {seconds:.0f} s, for the sake of --time-limit."
            row = planned.failed(outcome).blank_row()
        else:
            (process,) = outcome.row.processes
            process.round = len(row.processes)
            if row.processes:
                row.processes.append(process)
            else:
                row = outcome.row
            row.fingerprint = row.fingerprint or outcome.fingerprint
            summarize(row, rule or Rule(), self._device_name)
        self._on_end(row)
        return row

    def fingerprint(self, planned: Planned, seconds: float) -> Fingerprint | None:
        self._on_start("check", planned.blank_row())
        return self._run("check", planned, seconds, inspect=False, fingerprint=True).fingerprint

    def _run(
        self,
        task: Literal["time", "check"],
        planned: Planned,
        seconds: float,
        inspect: bool,
        fingerprint: bool,
    ) -> Outcome:
        # Where compile time counts, no trial may profit from another's.
        cache = planned.id if self._goal.train_steps else "shared"
        job = RowJob(
            task=task,
            settings=self._settings,
            id=planned.id,
            model=planned.model,
            variant=planned.variant,
            inspect=inspect,
            fingerprint=fingerprint,
            cold=planned.id not in self._started,
            cache=cache,
            allocator_bytes=self._goal.allocator_bytes,
        )
        outcome = self._launcher.run(job, min(seconds, self._settings.timeout))
        if outcome.row and job.cold and cache in self._filled:
            outcome.row.processes[0].cold = None
        self._started.add(planned.id)
        self._filled |= {cache} if not outcome.row or outcome.row.compilation else set()
        return outcome
