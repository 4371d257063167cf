"""Holding a trial to the plain step. None is trusted for having come first, and no compiled one at all."""

from collections.abc import Mapping

from stepbench.core.results import Check, Row
from stepbench.study.check import check_group
from stepbench.study.tuning.bench import Bench
from stepbench.study.tuning.space import Choice, Space
from stepbench.study.tuning.trial import Trial

_SAME_MATHEMATICS = ("attention", "optimizer_impl", "checkpointing")


class References:
    def __init__(self, space: Space, bench: Bench, trials: Mapping[str, Trial]) -> None:
        self._space, self._bench, self._trials = space, bench, trials
        self._rows: dict[str, Row] = {}

    def check(self, trial: Trial, seconds: float) -> None:
        """Against the defaults at its batch, and against its own precision and model, which is finer."""
        row, defaults = trial.row, self._space.defaults
        row.check = Check(verdict="skipped", reason="the search was stopped before its check.")
        row.fingerprint = row.fingerprint or self._bench.fingerprint(trial.planned, seconds)
        if row.fingerprint is None:
            row.check.reason = "the check's own process failed."
            return
        same_batch = defaults | {name: value for name, value in trial.choice.items() if name == "batch"}
        same_model = trial.choice | {name: defaults[name] for name in _SAME_MATHEMATICS if name in defaults}
        found = [self._plain(choice, seconds) for choice in (same_batch, same_model)]
        others = {one.id: one.model_copy() for one in found if one and one.id != row.id}
        check_group([*others.values(), row])
        if not others and not row.failed_check:
            row.check.reason = (
                "it is itself the plain step for its batch."
                if any(found)
                else "no plain step of its batch fits."
            )

    def _plain(self, choice: Choice, seconds: float) -> Row | None:
        """Uncompiled, with no cap, and with checkpointing if it does not run without."""
        for more in ({}, {"checkpointing": "on"}):
            planned = self._space.planned(choice | {"compile": "off"} | more)
            if planned.id not in self._rows:
                tried = self._trials.get(planned.id)
                row = (
                    tried.row.model_copy(deep=True) if tried and tried.row.processes else planned.blank_row()
                )
                row.fingerprint = row.fingerprint or self._bench.fingerprint(planned, seconds)
                self._rows[planned.id] = row
            if self._rows[planned.id].fingerprint:
                return self._rows[planned.id]
        return None
