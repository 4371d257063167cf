"""The estimates for one GPU: each row, with its largest batch, its fewest GPUs or its remedies."""

from stepbench.commands.estimate import max_batch, min_gpus
from stepbench.commands.estimate.estimator import Estimate, Estimator
from stepbench.commands.estimate.remedies import find_remedies
from stepbench.commands.estimate.script import estimate_script
from stepbench.results.row import Row, Variant
from stepbench.spec.job import Facts
from stepbench.study.grid import Planned
from stepbench.study.launcher import Launcher
from stepbench.study.probe import ProbedModel
from stepbench.study.request import Request


class GpuRows:
    """Estimates rows for a request with at most one GPU. Each GPU has its own, and none shares a row."""

    def __init__(self, request: Request, facts: Facts, models: list[ProbedModel], launcher: Launcher) -> None:
        assert facts.gpu
        self._models = models
        self._request, self._settings, self._facts = request, request.settings, facts
        self._launcher, self._target = launcher, facts.gpu
        self._estimator = Estimator(launcher, request.settings, facts.gpu)
        self._for_remedies = Estimator(launcher, request.settings, facts.gpu, only_memory=True)
        self._eager_scripts: dict[str, Row] = {}

    def row(self, entry: Planned) -> Row:
        """Return the entry's row, or that at which its search for a batch or a world size ends."""
        if entry.failure:
            return entry.blank_row("estimated")
        if entry.model.kind == "script":
            return estimate_script(entry, self._launcher, self._settings, self._target, self._eager_scripts)
        estimate, capacity = _estimates(self._estimator, entry, {}), self._target.memory_bytes
        row = estimate({})
        if row.status != "ok" or capacity is None:
            return row
        if not _can_search(row):
            if self._settings.min_gpus or self._settings.max_batch:
                row.warnings.append("nothing was searched for, since an estimate cannot be sure it fits.")
            return row
        if self._settings.min_gpus:
            return self._with_min_gpus(row, estimate, capacity)
        return self._with_max_batch(row, estimate, capacity) if self._settings.max_batch else row

    def add_remedies(self, entry: Planned, row: Row) -> None:
        """Search for changes that make the entry's row fit, if it needs any."""
        is_ours_to_change = entry.model.kind != "script" and not self._settings.min_gpus
        if row.fits in ("no", "marginal") and is_ours_to_change and _can_search(row):
            assert self._target.memory_bytes
            found = {"batch": row.variant["batch"]} if self._settings.max_batch else {}
            estimate = _estimates(self._for_remedies, entry, found)
            row.remedies = find_remedies(row, estimate, self._facts, self._target.memory_bytes)
            if "precision" not in self._request.axes and self._is_saved_in_16_bits(entry):
                # With LoRA, its default is that dtype. The remedy must name the precision that was estimated.
                for remedy in row.remedies:
                    if "train" in remedy.changes:
                        remedy.changes.setdefault("precision", row.variant["precision"])

    def _is_saved_in_16_bits(self, entry: Planned) -> bool:
        own = (facts for model in self._models if model.spec == entry.model for facts in model.facts)
        return any(facts.saved_dtype in ("bfloat16", "float16") for facts in own)

    def is_bad_input(self, entry: Planned) -> bool:
        """Whether the entry's row failed because of the user's input."""
        return entry.id in self._estimator.bad_input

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


def _estimates(estimator: Estimator, entry: Planned, found: Variant) -> Estimate:
    return lambda changes: estimator.row(entry.model, entry.variant | found | changes)


def _can_search(row: Row) -> bool:
    """Whether the verdicts of the row's neighbors can be relied on."""
    return row.fits is not None and "estimated_as" not in row.observed
