"""Expanding a request into its grid of rows."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from stepbench.axes import AXES, missing_library, row_id
from stepbench.axes.attention import allowed_kernels
from stepbench.axes.base import KeyedAxis
from stepbench.axes.kernels import uses_liger
from stepbench.axes.precision import FP8_CAPABILITY, is_fp8
from stepbench.base.errors import UsageError, unknown
from stepbench.results.row import Row, Variant
from stepbench.spec.job import Facts, Outcome
from stepbench.spec.model_spec import ModelSpec
from stepbench.spec.settings import flag
from stepbench.study.probe import ProbedModel
from stepbench.study.request import Request
from stepbench.study.subjects import subject_of

_CPU_SDPA = {"flash", "math"}  # the SDPA kernels that run on a CPU
_WHY_UNUSED = {
    "fullgraph": "nothing is compiled",
    "memory_budget": "only --compile fx meets a budget",
    "packing": "it needs --lengths",
}


@dataclass(frozen=True)
class Planned:
    """One row of the grid, before it runs."""

    id: str
    model: ModelSpec
    variant: Variant
    failure: Outcome | None = None  # set if it is known beforehand that the row cannot run

    def failed(self, outcome: Outcome) -> "Planned":
        """Return a copy that is marked as failed with `outcome`."""
        return dataclasses.replace(self, failure=outcome)

    def blank_row(self, source: Literal["measured", "estimated"] = "measured") -> Row:
        """Return a result row with no measurements, and with the failure if one is already known."""
        row = Row(id=self.id, model=self.model.name, variant=self.variant, source=source)
        if failure := self.failure:
            row.status, row.reason, row.log = failure.status, failure.reason, failure.log
        return row


def plan(request: Request, facts: Facts, models: Sequence[ProbedModel]) -> list[Planned]:
    """Return the request's rows in grid order.

    Rows that differ only in an axis that does not apply to them are merged into one.
    """
    _require_set_keys(request, models)
    rows = {}
    for model in models:
        spec = model.spec
        if spec.kind == "function" and "precision" not in request.axes and request.command.runs_model:
            spec = dataclasses.replace(spec, keeps_dtype=True)
        for variant, failure in _variants(request, model, facts):
            planned = Planned(row_id(spec.name, variant), spec, variant, failure)
            rows[planned.id] = planned
    return list(rows.values())


def _variants(request: Request, model: ProbedModel, facts: Facts) -> Iterator[tuple[Variant, Outcome | None]]:
    """Yield each resolved combination of axis values for a model, with its failure if it cannot run."""
    spec = model.spec
    if model.failure:  # the probe failed, so no axis can be resolved
        yield {**dict.fromkeys(AXES), "batch": spec.batch}, model.failure
        return
    yield from subject_of(spec).variants(spec, model.facts, request, facts)


def _require_set_keys(request: Request, models: Sequence[ProbedModel]) -> None:
    """Reject a --set key that none of the models has."""
    by_model = [model.facts[0].set_keys for model in models if model.facts]
    if None in by_model or not by_model:
        return
    known = {key: None for keys in by_model for key in keys or ()}
    for key in request.values("set")[0]:
        if key in known:
            continue
        if request.has_scripts:
            raise UsageError(
                f'--set: no script has {{{key}}} among its arguments, as in "train.py --{key} {{{key}}}".'
            )
        if key in AXES and AXES[key].separates:
            raise UsageError(f"--set: give {key} with {flag(key)}.")
        advice = "" if known else "The model has nothing to set."
        raise UsageError(f"--set: {unknown('key', key, known, advice)}")


def unused_axes(request: Request, rows: list[Planned]) -> list[str]:
    """Return a notice for each flag that has no effect on any row.

    If such a flag lists several values, raise `UsageError`, because the rows would be identical.
    """
    rows = [row for row in rows if not row.failure]
    if not rows:
        return []
    notices = []
    for name, values in request.axes.items():
        neutral = (None, AXES[name].default)
        applied = {str(row.variant[name]) for row in rows if row.variant[name] not in neutral}
        if name == "optimizer_impl" and len(applied) == 1 and applied != set(values):
            applied.clear()  # --compile fx has replaced the requested implementation
        if applied or all(value in neutral for value in values):
            continue
        if AXES[name].separates:
            why = "the model takes no such input"
            if any(row.model.kind == "function" for row in rows):
                why = f"the function has no parameter named {name}"
        else:
            why = _WHY_UNUSED.get(name, "--phases omits the phase that it affects")
            if name == "optimizer_impl" and all(row.variant["compile"] == "fx" for row in rows):
                why = "--compile fx always uses the fused implementation"
        if len(values) > 1 and not isinstance(AXES[name], KeyedAxis):
            raise UsageError(f"{flag(name)} would give identical rows: {why}.")
        notices.append(f"{flag(name)} has no effect: {why}.")
    return notices


def mark_if_unsupported(planned: Planned, facts: Facts) -> Planned:
    """Return the row, marked as `unsupported` if it needs hardware or a library that this machine lacks.

    Only a dry run needs this. A real run finds out by trying.
    """
    variant = planned.variant
    if planned.failure or not (unmet := _unmet_requirement(variant, facts) or _library_to_install(variant)):
        return planned
    axis, what = unmet
    reason = f"{flag(axis)} {variant[axis]} needs {what}."
    return planned.failed(Outcome(status="unsupported", reason=reason))


def _library_to_install(variant: Variant) -> tuple[str, str] | None:
    """Return the axis whose library is missing, and how to get that."""
    if not (missing := missing_library(variant)):
        return None
    axis, package = missing
    return axis, f"{package}: pip install {package}"


def _unmet_requirement(variant: Variant, facts: Facts) -> tuple[str, str] | None:
    """Return the axis whose value this device cannot run, and the hardware that it needs."""
    precision, kernels = variant["precision"] or "", allowed_kernels(variant["attention"])
    if facts.gpu:
        if is_fp8(precision) and facts.gpu.capability < FP8_CAPABILITY:
            return "precision", "an Ada, Hopper or newer GPU"
        too_old = precision.startswith(("tf32", "bf16")) and not facts.bf16
        return ("precision", "an Ampere or newer GPU") if too_old else None
    needs_gpu = {
        "precision": precision == "tf32",
        "attention": variant["attention"] == "flash_attention_2" or (kernels and not _CPU_SDPA & {*kernels}),
        "compile": variant["compile"] == "cudagraph",
        "kernels": uses_liger(variant),
    }
    return next(((axis, "an NVIDIA GPU") for axis, needs in needs_gpu.items() if needs), None)
