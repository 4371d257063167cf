"""Estimates of variants for one GPU, each in a process of its own and made once."""

from collections.abc import Callable

from stepbench.axes import row_id
from stepbench.core.gpus import Target
from stepbench.core.job import EstimateJob
from stepbench.core.model_spec import ModelSpec
from stepbench.core.results import Row, Variant
from stepbench.core.settings import Settings
from stepbench.study.launcher import Launcher

Estimate = Callable[[Variant], Row]  # of one row with some values changed

_UNSEEN_READ = (
    " Code that reads a tensor's memory itself, such as an extension or torch.save, does that here. "
    "The log in --out names the line."
)


class Estimator:
    def __init__(self, launcher: Launcher, settings: Settings, target: Target) -> None:
        self._launcher, self._settings, self._target = launcher, settings, target
        self._rows: dict[str, Row] = {}
        self.bad_input: set[str] = set()  # ids

    def row(self, model: ModelSpec, variant: Variant, timeout: float | None = None) -> Row:
        key = row_id(model.name, variant)
        if key not in self._rows:
            job = EstimateJob(
                settings=self._settings, id=key, model=model, variant=variant, target=self._target
            )
            outcome = self._launcher.run(job, timeout or self._settings.timeout)
            if outcome.bad_input:
                self.bad_input.add(key)
            failed = Row(id=key, model=model.name, variant=variant, source="estimated", log=outcome.log)
            failed.status, failed.reason = outcome.status, outcome.reason
            if outcome.status == "oom":
                failed.status, failed.reason = "error", "this machine's RAM ran out while it was estimated."
            elif outcome.reason and "SIGSEGV" in outcome.reason:
                failed.reason = outcome.reason + _UNSEEN_READ
            self._rows[key] = outcome.row or failed
        return self._rows[key].model_copy(deep=True)
