"""What differs between two runs besides their metrics: the host, environment, settings and row properties."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from stepbench.axes import chosen
from stepbench.results.results import Results
from stepbench.results.row import Row

_HOST_FIELDS = ("host", "cpu", "cpu_cores", "device_name")
_ALWAYS_DIFFERENT = ("started", "copy_gb_per_s")
_LIBRARIES = ("bitsandbytes", "torchao", "liger_kernel", "diffusers")
_ROW_FIELDS = (
    *("parameters", "trainable_parameters", "samples_per_step", "tokens_per_step", "flops_per_step"),
    *("fits", "max_batch"),
)
_OBSERVED = (
    "attention_kernel",
    "cuda_graphs",
    "model_class",
    "computes_in",
    "backend_flags",
    "own_quantization",
    "nf4_linears",
    "fp8_linears",
    "liger_kernels",
)


class ChangedField(NamedTuple):
    """A field with different values in the two runs."""

    name: str
    old: Any
    new: Any


def host_differences(old: Results, new: Results) -> list[str]:
    """Return the names of the host's fields that differ. An empty list means the same host."""
    return [name for name in _HOST_FIELDS if old.environment.get(name) != new.environment.get(name)]


def run_changes(old: Results, new: Results) -> list[ChangedField]:
    """Return what changed in the environment and the settings."""
    # An older file has no entry for a library that its release did not use.
    found = _changes(
        old.environment,
        {
            key: value
            for key, value in new.environment.items()
            if key in old.environment or key not in _LIBRARIES
        },
    )
    settings = _changes(old.settings, new.settings, "settings.")
    return [*(change for change in found if change.name not in _ALWAYS_DIFFERENT), *settings]


def row_changes(old: Row, new: Row) -> list[ChangedField]:
    """Return what changed in a row's variant, work or kernels, which may explain a change in its metrics."""
    before, after = _properties(old), _properties(new)
    # A file from before an axis lacks it, which is no change if the other row has its default.
    unset = (old.variant.keys() ^ new.variant.keys()) - {*chosen(old.variant), *chosen(new.variant)}
    return [change for change in _changes(before, after) if change.name not in unset]


def _properties(row: Row) -> dict[str, Any]:
    work = {name: getattr(row, name) for name in _ROW_FIELDS}
    breaks = row.compilation.graph_breaks if row.compilation else None
    observed = {name: row.observed.get(name) for name in _OBSERVED}
    return row.variant | work | observed | {"graph_breaks": breaks}


def _changes(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[ChangedField]:
    """Yield the keys whose values differ. Nested keys are joined with dots."""
    for key in {**old, **new}:
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _changes(before, after, f"{prefix}{key}.")
        elif before != after:
            yield ChangedField(f"{prefix}{key}", before, after)
