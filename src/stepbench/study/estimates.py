"""`estimate` over a grid."""

from stepbench.core.errors import UsageError
from stepbench.core.job import Facts
from stepbench.core.results import Row, Variant
from stepbench.study import max_batch
from stepbench.study.base import GridStudy
from stepbench.study.estimator import Estimate, Estimator
from stepbench.study.grid import Planned
from stepbench.study.launcher import Launcher
from stepbench.study.remedies import find_remedies
from stepbench.study.survey import preload_for_rows


class EstimateStudy(GridStudy):
    def _carry_out(self, launcher: Launcher, facts: Facts, planned: list[Planned]) -> None:
        assert facts.gpu
        self.planned_rows = [entry.blank_row(source="estimated") for entry in planned]
        self._listener.planned(self.planned_rows)
        if self._settings.dry_run:
            return
        preload_for_rows(self._request, launcher, compiles=False)
        estimator = Estimator(launcher, self._settings, facts.gpu)
        for done, (entry, blank) in enumerate(zip(planned, self.planned_rows, strict=True)):
            self._listener.estimating(blank, done, len(planned))
            self.results.rows.append(blank if entry.failure else self._row(entry, estimator, facts))
            # The user's function can only be found wanting by calling it.
            useless = all(
                one.id in estimator.bad_input and not one.model.listed for one in planned[: done + 1]
            )
            if useless and done + 1 == len(planned):
                raise UsageError(self.results.rows[0].reason)
            if self._out and not useless:
                self._out.save(self.results)

    def _row(self, entry: Planned, estimator: Estimator, facts: Facts) -> Row:
        variant, capacity = entry.variant, facts.gpu.memory_bytes if facts.gpu else None

        def estimate(changes: Variant) -> Row:
            return estimator.row(entry.model, variant | changes)

        row = estimate({})
        if row.status != "ok" or capacity is None:
            return row
        if self._settings.max_batch:
            row = self._with_max_batch(row, estimate, capacity)
            variant = variant | {"batch": row.variant["batch"]}
        if row.fits != "yes":
            row.remedies = find_remedies(row, estimate, facts, capacity)
        return row

    def _with_max_batch(self, row: Row, estimate: Estimate, capacity: int) -> Row:
        """Where no batch was asked for, the row becomes that of the largest."""
        if row.variant["batch"] is None:
            row.warnings.append("--max-batch needs a function with a parameter named batch.")
            return row
        largest = max_batch.largest_batch(estimate, row.variant["batch"], capacity)
        if "batch" not in self._request.axes:
            row = estimate({"batch": largest or max_batch.smallest_batch(estimate)})
        if largest >= max_batch.LIMIT:
            row.warnings.append(f"a batch of {largest:,} fits, and no larger one was tried.")
        elif largest and (next_up := estimate({"batch": largest + 1})).status != "ok":
            row.warnings.append(
                f"a batch of {largest:,} fits, and the next has no estimate: {next_up.reason}"
            )
        else:
            row.max_batch = largest
        return row
