"""What differs between two runs apart from their figures, and whether they shared a host."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from stepbench.core.results import Results, Row

_OF_THE_HOST = ("host", "cpu", "cpu_cores", "device_name")
_ALWAYS_DIFFERENT = ("started", "copy_gb_per_s")
_OF_A_ROW = (
    *("parameters", "trainable_parameters", "samples_per_step", "tokens_per_step", "flops_per_step"),
    *("fits", "max_batch"),
)
_OBSERVED = ("attention_kernel", "cuda_graphs", "model_class")


class Altered(NamedTuple):
    name: str
    old: Any
    new: Any


def host_differences(old: Results, new: Results) -> list[str]:
    return [name for name in _OF_THE_HOST if old.environment.get(name) != new.environment.get(name)]


def of_runs(old: Results, new: Results) -> list[Altered]:
    found = _between(old.environment, new.environment)
    settings = _between(old.settings, new.settings, "settings.")
    return [*(one for one in found if one.name not in _ALWAYS_DIFFERENT), *settings]


def of_rows(old: Row, new: Row) -> list[Altered]:
    """The likely causes of a change."""
    return list(_between(_traits(old), _traits(new)))


def _traits(row: Row) -> dict[str, Any]:
    work = {name: getattr(row, name) for name in _OF_A_ROW}
    breaks = row.compilation.graph_breaks if row.compilation else None
    return (
        row.variant | work | {name: row.observed.get(name) for name in _OBSERVED} | {"graph_breaks": breaks}
    )


def _between(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[Altered]:
    for key in {**old, **new}:
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _between(before, after, f"{prefix}{key}.")
        elif before != after:
            yield Altered(f"{prefix}{key}", before, after)
