"""Short names for rows, and numbers in few characters."""

import re
import sys
from collections.abc import Callable, Collection, Sequence

from stepbench.axes import AXES, group_key
from stepbench.axes.phases import OPTIMIZER_ALONE
from stepbench.core.numbers import figure
from stepbench.core.results import Results, Row, Speedup, Timing, Variant

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """A user's text cannot move the cursor or recolour the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def tell(text: str) -> None:
    print(printable(text), file=sys.stderr)


def groups(rows: Sequence[Row]) -> list[list[Row]]:
    found: dict[tuple[object, ...], list[Row]] = {}
    for row in rows:
        found.setdefault(group_key(row.model, row.variant), []).append(row)
    return list(found.values())


def machine(results: Results) -> str:
    environment = results.environment
    if not (device := environment.get("device_name")):
        return ""
    rate = environment.get("copy_gb_per_s")
    return f"{device}, torch {environment.get('torch')}" + (
        f", copying at {figure(rate)} GB/s" if rate else ""
    )


def baselines(rows: Sequence[Row]) -> set[str]:
    """The ids of the rows that others are compared with."""
    return {row.versus_baseline.baseline for row in rows if row.versus_baseline}


def verdict(row: Row, baselines: Collection[str]) -> str:
    """A row that failed the check is never called faster."""
    if row.status != "ok":
        return row.status
    if row.failed_check:
        return row.check.verdict
    if row.versus_baseline:
        return row.versus_baseline.verdict
    return "baseline" if row.id in baselines else ""


def _columns(variant: Variant) -> dict[tuple[str, str], str]:
    """By axis and key. A value that does not apply to the row is left out."""
    return {
        (name, key): text
        for name, axis in AXES.items()
        for key, text in axis.columns(variant.get(name)).items()
        if text is not None and (name, text) != ("phases", OPTIMIZER_ALONE)
    }


def _term(axis: str, key: str, text: str) -> str:
    return text if AXES[axis].self_explaining else f"{key.replace('_', '-') if key == axis else key}={text}"


def differences(variant: Variant, other: Variant) -> str:
    """What sets the first apart."""
    theirs = _columns(other)
    return " ".join(_term(*key, text) for key, text in _columns(variant).items() if theirs.get(key) != text)


class Labels:
    """Names each row by what sets it apart from the rows that it is compared with."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._numbers = {row.id: number for number, row in enumerate(rows, 1)}
        self._columns = {row.id: _columns(row.variant) for row in rows}
        self._varying = {column for group in groups(rows) for column in self._differing(group)}
        # It follows --compile, unless it is an axis of its own.
        if not any(
            row.variant.get("compile") not in ("off", None) and not row.variant.get("fullgraph")
            for row in rows
        ):
            self._varying.discard(("fullgraph", "fullgraph"))
        self._between_groups = self._differing(rows) - self._varying
        self._many_models = len({row.model for row in rows}) > 1

    def _differing(self, rows: Sequence[Row]) -> set[tuple[str, str]]:
        values: dict[tuple[str, str], set[str]] = {}
        for row in rows:
            for column, text in self._columns[row.id].items():
                values.setdefault(column, set()).add(text)
        return {column for column, texts in values.items() if len(texts) > 1}

    def __len__(self) -> int:
        return len(self._numbers)

    def __contains__(self, row_id: str) -> bool:
        return row_id in self._numbers

    def number(self, row_id: str) -> int:
        return self._numbers[row_id]

    def variant(self, row: Row) -> str:
        return " ".join(
            _term(*column, text) for column, text in self._columns[row.id].items() if column in self._varying
        )

    def group(self, row: Row, without: str = "") -> str:
        """The row's model and shape in full, or without one axis."""
        shape = [
            f"{axis.replace('_', ' ')} {text}"
            for (axis, _), text in self._columns[row.id].items()
            if AXES[axis].separates
            and axis != without
            and (text != AXES[axis].default or (axis, axis) in self._between_groups)
        ]
        return ", ".join([row.model, *shape, *self._terms(row, self._between_groups.__contains__)])

    def short_group(self, row: Row) -> str:
        """Only what sets the row's group apart from the others."""
        shape = [
            f"{axis.replace('_', ' ')} {text}"
            for (axis, key), text in self._columns[row.id].items()
            if AXES[axis].separates and (axis, key) in self._between_groups
        ]
        return ", ".join([row.model] * self._many_models + shape)

    def whole(self, row: Row) -> str:
        return ": ".join(filter(None, [self.short_group(row), self.variant(row)])) or row.model

    def shared(self, rows: Sequence[Row]) -> str:
        """What all rows have in common, where it is not the default."""
        differing = self._varying | self._between_groups
        return ", ".join(
            {term: None for row in rows for term in self._terms(row, lambda c: c not in differing)}
        )

    def _terms(self, row: Row, wanted: Callable[[tuple[str, str]], bool]) -> list[str]:
        return [
            _term(axis, key, text)
            for (axis, key), text in self._columns[row.id].items()
            if wanted((axis, key))
            and not AXES[axis].separates
            and axis != "optimizer_arg"
            and row.variant[axis] != AXES[axis].default
        ]


def count(value: float) -> str:
    for suffix, size in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= size * 0.9995:
            return figure(value / size) + suffix
    return figure(value)


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def with_margin(timing: Timing, unit: str = "") -> str:
    value = f"{figure(timing.median)} {unit}".rstrip()
    if timing.low is None or timing.high is None or not timing.median:
        return value
    margin = max(timing.high - timing.median, timing.median - timing.low) / timing.median
    text = "±>99%" if margin > 0.99 else f"±{margin:.0%}" if margin >= 0.0095 else f"±{margin:.1%}"
    return f"{value} {text}"


def ratio(value: float) -> str:
    return f"{value:.2f}" if value < 9.995 else figure(value) if value < 1000 else ">999"


def with_interval(speedup: Speedup) -> str:
    if speedup.speedup is None:
        return ""
    if speedup.low is None or speedup.high is None:
        return f"{ratio(speedup.speedup)}×"
    return f"{ratio(speedup.speedup)}× ({ratio(speedup.low)}–{ratio(speedup.high)})"
