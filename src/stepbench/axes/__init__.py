"""The axes of a grid. Flags, columns, row ids and what the check compares all derive from this list."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import re
from typing import TYPE_CHECKING, Any

from stepbench.axes import (
    accumulate,
    attention,
    checkpointing,
    clip,
    compile,
    kernels,
    lengths,
    loss,
    memory_budget,
    optimizer,
    overrides,
    parallel,
    phases,
    precision,
    quantize,
    shape,
    train,
)
from stepbench.axes.base import EVERYTHING, Axis
from stepbench.base.redaction import masked
from stepbench.base.script_command import is_script, without_arguments

if TYPE_CHECKING:
    from stepbench.results.row import Variant

# In grid order: the last varies fastest, and an axis may consult those before it.
AXES: dict[str, Axis] = {
    axis.name: axis
    for axis in (
        shape.BATCH,
        shape.SEQ,
        shape.IMAGE_SIZE,
        shape.AUDIO_SECONDS,
        shape.PADDING,
        lengths.AXIS,
        lengths.PACKING,
        phases.AXIS,
        quantize.AXIS,
        precision.AXIS,
        attention.AXIS,
        kernels.AXIS,
        compile.AXIS,
        compile.FULLGRAPH,
        parallel.AXIS,
        parallel.WORLD_SIZE,
        optimizer.AXIS,
        optimizer.ARG,
        optimizer.IMPL,
        train.AXIS,
        checkpointing.AXIS,
        memory_budget.AXIS,
        accumulate.AXIS,
        clip.AXIS,
        loss.AXIS,
        overrides.AXIS,
    )
}


def row_id(model: str, variant: Variant) -> str:
    """Return the id of a row, which is also safe as a file name.

    Axes at their default are omitted from the hash, so that adding an axis changes no id. Secrets are omitted
    too, because they may be renewed between two runs.
    """
    model = masked(model)
    digest = hashlib.sha256(json.dumps([model, masked(chosen(variant))], sort_keys=True).encode()).hexdigest()
    stem = id_stem(without_arguments(model)) or "model"
    return f"{stem}-{digest[:10]}"


def chosen(variant: Variant) -> Variant:
    """Return the values that apply and are not their axis's default."""
    defaults = {name: axis.default for name, axis in AXES.items()}
    return {name: value for name, value in variant.items() if value not in (None, defaults.get(name))}


def id_stem(model: str) -> str:
    """Return the end of a model's name or path, as a row's id spells it."""
    return re.sub(r"[^A-Za-z0-9]+", "-", model)[-40:].strip("-")


def uses_compiler(variant: Variant) -> bool:
    return compile.uses_dynamo(variant["compile"]) or variant["optimizer_impl"] == "compiled"


def missing_library(values: Variant) -> tuple[str, str] | None:
    """Return an axis whose value needs a library that is not installed, and that library's name on PyPI."""
    for axis, is_needed, package in (
        ("quantize", quantize.is_quantized(values), "bitsandbytes"),
        ("precision", precision.is_fp8(values.get("precision")), "torchao"),
        ("kernels", kernels.uses_liger(values), "liger-kernel"),
        ("optimizer", values.get("optimizer") == optimizer.ADAMW_8BIT, "bitsandbytes"),
    ):
        if is_needed and not importlib.util.find_spec(package.replace("-", "_")):
            return axis, package
    return None


def group_key(model: str, variant: Variant) -> tuple[object, ...]:
    """Return a key that is equal for rows which are compared with each other. All scripts are."""
    if is_script(model):
        return ("script",)
    return (model, *(variant.get(name) for name, axis in AXES.items() if axis.separates))


def preserved(variant: Variant, other: Variant) -> frozenset[str]:
    """Return which of loss, gradients and update must agree between two variants."""
    return EVERYTHING.intersection(*(axis.preserves(*pair) for axis, *pair in differing(variant, other)))


def approximated(variant: Variant, exact: Variant) -> frozenset[str]:
    """Return which of loss, gradients and update differ from `exact`'s only through fewer bits."""
    near = (axis.preserves(*pair) | axis.approximates(*pair) for axis, *pair in differing(variant, exact))
    return EVERYTHING.intersection(*near) - preserved(variant, exact)


def differing(variant: Variant, other: Variant) -> list[tuple[Axis, Any, Any]]:
    """Return each axis in which two variants differ, with both values. An older file lacks the newer axes."""
    pairs = (
        (axis, variant.get(name, axis.default), other.get(name, axis.default)) for name, axis in AXES.items()
    )
    return [(axis, own, theirs) for axis, own, theirs in pairs if own != theirs]
