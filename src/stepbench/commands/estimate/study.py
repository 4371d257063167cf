"""The parent process of `estimate`."""

from stepbench.base.errors import UsageError
from stepbench.commands.estimate import max_batch, min_gpus
from stepbench.commands.estimate.estimator import Estimate, Estimator
from stepbench.commands.estimate.remedies import find_remedies
from stepbench.commands.estimate.script import estimate_script
from stepbench.results.row import Row, Variant
from stepbench.spec.job import Facts
from stepbench.spec.settings import Settings, flag
from stepbench.study.base import OneJobStudy
from stepbench.study.grid import Planned
from stepbench.study.launcher import Launcher
from stepbench.study.request import Request


class EstimateStudy(OneJobStudy):
    """Estimates each row of a grid, and adds its largest batch, its fewest GPUs or its remedies."""

    _source = "estimated"
    _estimator: Estimator | None = None

    def _row(self, entry: Planned, launcher: Launcher, facts: Facts) -> Row:
        assert facts.gpu
        if entry.model.kind == "script":
            return estimate_script(entry, launcher, self._settings, facts.gpu)
        if self._estimator is None:
            launcher.preload(["transformers.modeling_utils"])  # each estimate replaces its attention kernels
            self._estimator = Estimator(launcher, self._settings, facts.gpu)
        estimator = self._estimator
        variant, capacity = entry.variant, facts.gpu.memory_bytes

        def estimate(changes: Variant) -> Row:
            return estimator.row(entry.model, variant | changes)

        row = estimate({})
        self._bad_input |= estimator.bad_input
        if row.status != "ok" or capacity is None:
            return row
        if row.fits is None or "estimated_as" in row.observed:
            if self._settings.min_gpus or self._settings.max_batch:
                row.warnings.append("nothing was searched for, since an estimate cannot be sure it fits.")
            return row
        if self._settings.min_gpus:
            return self._with_min_gpus(row, estimate, capacity)
        if self._settings.max_batch:
            row = self._with_max_batch(row, estimate, capacity)
            variant = variant | {"batch": row.variant["batch"]}
        if row.fits in ("no", "marginal"):
            row.remedies = find_remedies(row, estimate, facts, capacity)
        return row

    def _with_min_gpus(self, row: Row, estimate: Estimate, capacity: int) -> Row:
        """Return the row of the smallest world size. Without --parallel, one unsharded GPU is tried first."""
        try_unsharded = "parallel" not in self._request.axes and min_gpus.state_bytes(row) < capacity
        if not (try_unsharded and (row := estimate({"parallel": "none"})).fits == "yes"):
            row = min_gpus.smallest_world(estimate, capacity)
        if row.fits:
            row.min_gpus = row.variant["world_size"] if row.fits == "yes" else 0
        return row

    def _with_max_batch(self, row: Row, estimate: Estimate, capacity: int) -> Row:
        """Return the row with `max_batch` set. Without --batch, it is the row of that largest batch."""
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
        elif largest and next_up.fits is None:
            row.warnings.append(f"a batch of {largest:,} fits, and the next has no verdict.")
        else:
            row.max_batch = largest
        return row


def require_one_search(request: Request) -> None:
    """Raise UsageError if --max-batch or --min-gpus lacks a GPU to fit, or a flag does not apply."""
    settings = request.settings
    searches = [flag(name) for name in ("max_batch", "min_gpus") if getattr(settings, name)]
    if request.has_scripts and settings.max_batch:
        example = '"train.py --batch {b}" --set b=8,16,32'
        raise UsageError(
            f"--max-batch cannot change a script's batch. Pass it its own flag, as in {example}."
        )
    if request.has_scripts and settings.min_gpus:
        raise UsageError(
            "--min-gpus is not for a script, which is estimated on one GPU. Name its model, or pass the "
            'script its own flag, as in "train.py --batch {b}" --set b=4,8.'
        )
    if not request.has_scripts and settings.scan_time != Settings.scan_time:
        raise UsageError("--scan-time is for a training script, whose data loaders are scanned.")
    if searches and not (settings.gpu or settings.gpu_memory):
        raise UsageError(f"{searches[0]} needs --gpu or --gpu-memory.")
    if len(searches) > 1:
        raise UsageError("give --min-gpus first, and then --max-batch with the --world-size that it finds.")
    if settings.min_gpus and "world_size" in request.axes:
        raise UsageError("--min-gpus finds the world size, so leave out --world-size.")
