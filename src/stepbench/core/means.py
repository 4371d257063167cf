"""Each variant's geometric mean over several models."""

import json
import math
import statistics
from collections.abc import Sequence

from stepbench.core.results import Comparison, GeometricMean, Row
from stepbench.core.stats import verdict


def geometric_means(rows: Sequence[Row]) -> list[GeometricMean]:
    """Over the models on which every variant was measured and passed, so that all means are of the same."""
    good = [row for row in rows if row.status == "ok" and not row.failed_check]
    varying = _varying_set_keys(good)
    by_model: dict[str, dict[str, Row]] = {}
    for row in good:
        chosen = {key: value for key, value in row.variant["set"].items() if key in varying}
        by_model.setdefault(row.model, {})[json.dumps({**row.variant, "set": chosen})] = row
    variants = list(dict.fromkeys(key for found in by_model.values() for key in found))
    complete = [found for found in by_model.values() if len(found) == len(variants)]
    if len(complete) < 2:
        return []
    return [
        _mean([found[key] for found in complete], [found[variants[0]] for found in complete])
        for key in variants
    ]


def _varying_set_keys(rows: Sequence[Row]) -> set[str]:
    """A key goes only to the models that have it, so one with a single value does not tell variants apart."""
    pairs = {(key, json.dumps(value)) for row in rows for key, value in row.variant["set"].items()}
    keys = [key for key, _ in pairs]
    return {key for key in keys if keys.count(key) > 1}


def _mean(rows: Sequence[Row], firsts: Sequence[Row]) -> GeometricMean:
    mean = GeometricMean(
        rows=[row.id for row in rows],
        variant=rows[0].variant,
        step_ms=statistics.geometric_mean(row.step_ms.median for row in rows if row.step_ms),
    )
    # A baseline that failed the check is in no mean, so nothing may be stated against it.
    against: list[Comparison] = [
        row.versus_baseline
        for row, first in zip(rows, firsts, strict=True)
        if row.versus_baseline and row.versus_baseline.baseline == first.id
    ]
    speedups = [one.speedup for one in against if one.speedup]
    if len(speedups) < len(rows):
        return mean
    mean.speedup = statistics.geometric_mean(speedups)
    reaches = [math.log(one.high / one.speedup) for one in against if one.high and one.speedup]
    if len(reaches) == len(rows):  # the models' errors are independent, so they add in squares
        factor = math.exp(math.hypot(*reaches) / len(rows))
        mean.low, mean.high = mean.speedup / factor, mean.speedup * factor
        mean.verdict = verdict(mean.low, mean.high)
    return mean
