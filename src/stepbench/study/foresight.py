"""Before `run` starts: the rows that are sure not to fit its GPU, as far as a few seconds can tell."""

import time
from collections.abc import Iterator, Sequence

from stepbench.axes.precision import PRECISIONS
from stepbench.core.results import Row, Variant
from stepbench.study.estimator import Estimator
from stepbench.study.grid import Planned

BUDGET_S = 10.0
_ROOMY_SHARE = 0.5


def hopeless_rows(
    planned: Sequence[Planned], estimator: Estimator, capacity: int, budget_s: float = BUDGET_S
) -> Iterator[Row]:
    """Their estimates. Compiling may save memory, and a user's code is not run more often than they asked."""
    deadline, roomy = time.monotonic() + budget_s, set()
    eager = (
        entry
        for entry in planned
        if not entry.failure and entry.model.library and entry.variant["compile"] == "off"
    )
    for entry in sorted(eager, key=_heaviness, reverse=True):
        if (left := deadline - time.monotonic()) <= 0:
            return
        model = entry.model.name, str(entry.variant["set"]), _sharing(entry.variant)
        if model in roomy:
            continue
        row = estimator.row(entry.model, entry.variant, timeout=left)
        if row.fits == "no" and "estimated_as" not in row.observed:
            yield row
        elif row.status == "ok" and (row.memory.peak_bytes or 0) < _ROOMY_SHARE * capacity:
            roomy.add(model)


def _sharing(variant: Variant) -> tuple[object, ...]:
    """One row's room says nothing of a row whose ranks hold other parts of the model."""
    if variant["parallel"] != "fsdp":
        return (variant["parallel"],)
    return variant["world_size"], variant["accumulate"] > 1


def _heaviness(entry: Planned) -> tuple[float, ...]:
    variant = entry.variant
    return (
        variant["phases"] == "all",
        variant["train"] == "all",
        PRECISIONS[variant["precision"]].weights == "float32",
        (variant["batch"] or 1) * (variant["seq"] or 1) * (variant["image_size"] or 1) ** 2,
        variant["checkpointing"] == "off",
        variant["attention"] in ("eager", "sdpa:math"),
        variant["optimizer_impl"] == "foreach",
        -variant["world_size"] if variant["parallel"] == "fsdp" else variant["parallel"] == "ddp",
    )
