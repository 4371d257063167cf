"""Runs estimates in worker processes, for `estimate`, `run` and `tune`."""

import copy
import time
from collections.abc import Callable
from typing import Self

from stepbench.axes import row_id
from stepbench.axes.train import is_lora
from stepbench.base.gpus import Target
from stepbench.commands.estimate import COMMAND
from stepbench.commands.estimate.job import EstimateJob
from stepbench.results.row import Row, Variant
from stepbench.spec.job import Outcome
from stepbench.spec.model_spec import ModelSpec
from stepbench.spec.settings import Settings
from stepbench.study.grid import Planned
from stepbench.study.launcher import Launcher

Estimate = Callable[[Variant], Row]  # estimates one row with the given axes changed

_SEGFAULT_HINT = (
    " Code that reads a fake tensor's memory directly, such as an extension or torch.save, causes this. "
    "The log in --out names the line."
)


class Estimator:
    """Estimates variants for one target GPU, each in a process of its own, and caches the rows."""

    def __init__(
        self, launcher: Launcher, settings: Settings, target: Target, only_memory: bool = False
    ) -> None:
        """With `only_memory`, the rows have no time, and are quicker to make."""
        self._launcher, self._settings, self._target = launcher, settings, target
        self._only_memory = only_memory
        self._rows: dict[str, Row] = {}
        self.bad_input: set[str] = set()  # ids of the rows that failed because of the user's input

    def on(self, launcher: Launcher) -> Self:
        """Return an estimator with another launcher, which shares this one's rows."""
        other = copy.copy(self)
        other._launcher = launcher
        return other

    def row(self, model: ModelSpec, variant: Variant, timeout: float | None = None) -> Row:
        """Return a copy of the variant's estimated row. If the estimate failed, its status says so."""
        key = row_id(model.name, variant)
        if key not in self._rows:
            job = EstimateJob(
                task=COMMAND.task,
                settings=self._settings,
                id=key,
                model=model,
                variant=variant,
                target=self._target,
                only_memory=self._only_memory,
            )
            outcome = self._run(job, timeout or self._settings.timeout)
            if outcome.bad_input:
                self.bad_input.add(key)
            if outcome.status == "oom":
                outcome.status, outcome.reason = "error", "this machine's RAM ran out while it was estimated."
            elif outcome.reason and "SIGSEGV" in outcome.reason:
                outcome.reason += _SEGFAULT_HINT
            row = outcome.row or Planned(key, model, variant, outcome).blank_row("estimated")
            if row.status == "timeout" and timeout:  # a later caller may have more time
                return row
            self._rows[key] = row
        return self._rows[key].model_copy(deep=True)

    def _run(self, job: EstimateJob, timeout: float) -> Outcome:
        """Run the job, and again as an eager step if need be. `timeout` is for both together."""
        if is_lora(job.variant["train"]):
            self._launcher.preload(["peft"])  # or each of a search's estimates would import it
        ends = time.monotonic() + timeout
        outcome = self._launcher.run(job, timeout)
        if not (reason := _reason_for_eager(outcome, job.variant)):
            return outcome
        if (left := ends - time.monotonic()) > 0:
            outcome = self._launcher.run(job.model_copy(update={"eager_because": reason}), left)
        if left <= 0 or outcome.status == "timeout":
            return Outcome(
                status="timeout",
                reason=f"its compiled and its eager step together took longer than --timeout {timeout:g}.",
                log=outcome.log,
            )
        return outcome


def _reason_for_eager(outcome: Outcome, variant: Variant) -> str | None:
    """Say why the row must be estimated again as an eager step. If the model is at fault, that fails too."""
    if outcome.status in ("error", "crashed") and variant["compile"] != "off" and not outcome.bad_input:
        return f"its compiled code fails on the simulated GPU ({outcome.reason})"
    return outcome.eager_because
