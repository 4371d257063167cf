"""From a request to the rows that it stands for."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from stepbench.axes import AXES, optimizer, row_id
from stepbench.axes.base import KeyedAxis
from stepbench.core.errors import UsageError, unknown
from stepbench.core.job import Context, DescribeJob, Facts
from stepbench.core.model_spec import ModelSpec
from stepbench.core.results import Variant
from stepbench.core.settings import flag
from stepbench.study.request import Request


@dataclass(frozen=True)
class Planned:
    id: str
    model: ModelSpec
    variant: Variant


def describe_job(request: Request) -> DescribeJob:
    return DescribeJob(
        settings=request.settings,
        models=request.models,
        sets=request.values("set"),
        optimizers=[name or optimizer.DEFAULT for name in request.values("optimizer")],
        optimizer_args=request.values("optimizer_arg"),
    )


def plan(request: Request, facts: Facts) -> list[Planned]:
    """In grid order. Rows that differ only in an axis that does not apply to them become one."""
    _require_set_keys(request, facts)
    rows = {}
    for spec in request.models:
        for variant in _variants(request, spec, facts):
            planned = Planned(row_id(spec.name, variant), spec, variant)
            rows[planned.id] = planned
    return list(rows.values())


def _variants(request: Request, spec: ModelSpec, facts: Facts) -> Iterator[Variant]:
    contexts = [
        Context(spec.name, model, facts, frozenset(request.axes)) for model in facts.models[spec.name]
    ]
    for values in itertools.product(*(request.values(name) for name in AXES)):
        asked = dict(zip(AXES, values, strict=True))
        context = next(
            c for c, one in zip(contexts, request.values("set"), strict=True) if one == asked["set"]
        )
        variant: Variant = {}
        for name, axis in AXES.items():
            try:
                variant[name] = axis.resolve(asked[name], variant, context)
            except UsageError as error:
                raise UsageError(f"{flag(name)}: {error}") from None
        yield variant


def _require_set_keys(request: Request, facts: Facts) -> None:
    by_model = [described[0].set_keys for described in facts.models.values()]
    if None in by_model:
        return
    known = {key: None for keys in by_model for key in keys or ()}
    for key in request.values("set")[0]:
        if key in known:
            continue
        if key in AXES and AXES[key].separates:
            raise UsageError(f"--set: give {key} with {flag(key)}.")
        advice = "" if known else "The function takes no such argument."
        raise UsageError(f"--set: {unknown('key', key, known, advice)}")


def idle_axes(request: Request, rows: list[Planned]) -> list[str]:
    """A notice for each flag that no row applies. A list of such values is an error: it compares nothing."""
    notices = []
    for name, values in request.axes.items():
        neutral = (None, AXES[name].default)
        if all(value in neutral for value in values) or any(row.variant[name] not in neutral for row in rows):
            continue
        if AXES[name].separates:
            takers = "the model takes no such input"
            if any(row.model.kind == "function" for row in rows):
                takers = f"the function has no parameter named {name}"
        else:
            takers = "nothing is compiled" if name == "fullgraph" else "--phases leaves out what it acts on"
        if len(values) > 1 and not isinstance(AXES[name], KeyedAxis):
            raise UsageError(f"{flag(name)} would give identical rows: {takers}.")
        notices.append(f"{flag(name)} has no effect: {takers}.")
    return notices
