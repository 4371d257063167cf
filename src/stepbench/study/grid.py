"""From a request to the rows that it stands for."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from stepbench.axes import AXES, row_id
from stepbench.axes.base import KeyedAxis
from stepbench.core.errors import NotForThisModel, UnsupportedError, UsageError, unknown
from stepbench.core.job import Context, Facts, Outcome
from stepbench.core.model_spec import ModelSpec
from stepbench.core.results import Row, Variant
from stepbench.core.settings import flag
from stepbench.study.request import Request
from stepbench.study.survey import Surveyed

_NO_TAKERS = {"fullgraph": "nothing is compiled", "memory_budget": "only --compile fx meets a budget"}


@dataclass(frozen=True)
class Planned:
    id: str
    model: ModelSpec
    variant: Variant
    failure: Outcome | None = None  # known before it runs

    def failed(self, outcome: Outcome) -> "Planned":
        return dataclasses.replace(self, failure=outcome)

    def blank_row(self, source: Literal["measured", "estimated"] = "measured") -> Row:
        row = Row(id=self.id, model=self.model.name, variant=self.variant, source=source)
        if failure := self.failure:
            row.status, row.reason, row.log = failure.status, failure.reason, failure.log
        return row


def plan(request: Request, facts: Facts, models: Sequence[Surveyed]) -> list[Planned]:
    """In grid order. Rows that differ only in an axis that does not apply to them become one."""
    _require_set_keys(request, models)
    rows = {}
    for model in models:
        found = (
            [(_nothing_applied(model.spec), model.failure)]
            if model.failure
            else _variants(request, model, facts)
        )
        for variant, failure in found:
            planned = Planned(row_id(model.spec.name, variant), model.spec, variant, failure)
            rows[planned.id] = planned
    return list(rows.values())


def _nothing_applied(spec: ModelSpec) -> Variant:
    return {**dict.fromkeys(AXES), "batch": spec.batch}


def _variants(request: Request, model: Surveyed, facts: Facts) -> Iterator[tuple[Variant, Outcome | None]]:
    spec = model.spec
    contexts = [Context(spec.name, one, facts, frozenset(request.axes)) for one in model.facts]
    for values in itertools.product(*(request.values(name) for name in AXES)):
        asked = dict(zip(AXES, values, strict=True))
        asked["batch"] = asked["batch"] or spec.batch
        context = next(
            c for c, one in zip(contexts, request.values("set"), strict=True) if one == asked["set"]
        )
        variant: Variant = {}
        failure = None
        for name, axis in AXES.items():
            try:
                variant[name] = axis.resolve(asked[name], variant, context)
            except (UsageError, UnsupportedError) as error:
                if isinstance(error, UsageError) and not (spec.listed and isinstance(error, NotForThisModel)):
                    raise UsageError(f"{flag(name)}: {error}") from None
                variant[name] = asked[name]
                failure = failure or Outcome(status="unsupported", reason=f"{flag(name)}: {error}")
        if not _left_out(request, variant, facts):
            yield variant, failure


def _left_out(request: Request, variant: Variant, facts: Facts) -> bool:
    """Unasked, `optim` tries the implementations that exist here."""
    if request.command != "optim" or "optimizer_impl" in request.axes:
        return False
    return variant["optimizer_impl"] not in facts.optimizers[variant["optimizer"]].implementations


def _require_set_keys(request: Request, models: Sequence[Surveyed]) -> None:
    by_model = [model.facts[0].set_keys for model in models if model.facts]
    if None in by_model or not by_model:
        return
    known = {key: None for keys in by_model for key in keys or ()}
    for key in request.values("set")[0]:
        if key in known:
            continue
        if key in AXES and AXES[key].separates:
            raise UsageError(f"--set: give {key} with {flag(key)}.")
        advice = "" if known else "The model has nothing to set."
        raise UsageError(f"--set: {unknown('key', key, known, advice)}")


def idle_axes(request: Request, rows: list[Planned]) -> list[str]:
    """A notice for each flag that no row applies. A list of such values is an error: it compares nothing."""
    rows = [row for row in rows if not row.failure]
    if not rows:
        return []
    notices = []
    for name, values in request.axes.items():
        neutral = (None, AXES[name].default)
        applied = {str(row.variant[name]) for row in rows if row.variant[name] not in neutral}
        if name == "optimizer_impl" and len(applied) == 1 and applied != set(values):
            applied.clear()  # fx rows have put their own in its place
        if applied or all(value in neutral for value in values):
            continue
        if AXES[name].separates:
            takers = "the model takes no such input"
            if any(row.model.kind == "function" for row in rows):
                takers = f"the function has no parameter named {name}"
        else:
            takers = _NO_TAKERS.get(name, "--phases leaves out what it acts on")
            if name == "optimizer_impl" and all(row.variant["compile"] == "fx" for row in rows):
                takers = "--compile fx always has the fused one"
        if len(values) > 1 and not isinstance(AXES[name], KeyedAxis):
            raise UsageError(f"{flag(name)} would give identical rows: {takers}.")
        notices.append(f"{flag(name)} has no effect: {takers}.")
    return notices
