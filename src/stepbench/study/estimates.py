"""`estimate` over a grid."""

from stepbench.core.job import Facts
from stepbench.core.results import Row, Variant
from stepbench.study import max_batch, min_gpus
from stepbench.study.base import OneJobStudy
from stepbench.study.estimator import Estimate, Estimator
from stepbench.study.grid import Planned
from stepbench.study.launcher import Launcher
from stepbench.study.remedies import find_remedies


class EstimateStudy(OneJobStudy):
    _source = "estimated"
    _estimator: Estimator | None = None

    def _row(self, entry: Planned, launcher: Launcher, facts: Facts) -> Row:
        assert facts.gpu
        estimator = self._estimator = self._estimator or Estimator(launcher, self._settings, facts.gpu)
        variant, capacity = entry.variant, facts.gpu.memory_bytes

        def estimate(changes: Variant) -> Row:
            return estimator.row(entry.model, variant | changes)

        row = estimate({})
        self._bad_input |= estimator.bad_input
        if row.status != "ok" or capacity is None:
            return row
        if self._settings.min_gpus:
            return self._with_min_gpus(row, estimate, capacity)
        if self._settings.max_batch:
            row = self._with_max_batch(row, estimate, capacity)
            variant = variant | {"batch": row.variant["batch"]}
        if row.fits != "yes":
            row.remedies = find_remedies(row, estimate, facts, capacity)
        return row

    def _with_min_gpus(self, row: Row, estimate: Estimate, capacity: int) -> Row:
        """The row becomes that of the smallest world. Unasked, what fits one GPU is not sharded."""
        may_do_alone = "parallel" not in self._request.axes and min_gpus.state_bytes(row) < capacity
        if not (may_do_alone and (row := estimate({"parallel": "none"})).fits == "yes"):
            row = min_gpus.smallest_world(estimate, capacity)
        if row.status == "ok":
            row.min_gpus = row.variant["world_size"] if row.fits == "yes" else 0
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
