"""Short names for rows, and compact formatting of numbers."""

import re
import shlex
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar

from stepbench.axes import AXES, group_key
from stepbench.axes.phases import OPTIMIZER_ALONE
from stepbench.base import script_command
from stepbench.base.numbers import format_number
from stepbench.base.redaction import masked, without_secrets
from stepbench.base.script_command import is_script
from stepbench.results.results import Results
from stepbench.results.row import Row, Speedup, Timing, Variant

K = TypeVar("K")
V = TypeVar("V")
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape control characters, so that a user's text cannot move the cursor or recolor the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def tell(text: str) -> None:
    """Print a line on stderr, with control characters escaped."""
    print(printable(text), file=sys.stderr)


def notify(text: str) -> None:
    """Print a message from stepbench on stderr, with any secrets hidden."""
    tell(f"stepbench: {without_secrets(text)}")


def grouped(pairs: Iterable[tuple[K, V]]) -> dict[K, list[V]]:
    """Collect the values of (key, value) pairs by key. Keys and values keep their order."""
    found: dict[K, list[V]] = {}
    for key, value in pairs:
        found.setdefault(key, []).append(value)
    return found


def groups(rows: Sequence[Row]) -> list[list[Row]]:
    """Split rows into the groups within which they are compared: the same model, shape and --phases."""
    return list(grouped((group_key(row.model, row.variant), row) for row in rows).values())


def same_training(rows: Sequence[Row]) -> list[list[Row]]:
    """Split rows into those whose whole runs can be compared. Their batches may differ too."""
    return list(grouped((group_key(row.model, row.variant | {"batch": None}), row) for row in rows).values())


def machine(results: Results) -> str:
    """Return the heading that names the device, the torch version and any measured copy bandwidth."""
    environment = results.environment
    if not (device := environment.get("device_name")):
        return ""
    rate = environment.get("copy_gb_per_s")
    bandwidth = f", memcpy at {format_number(rate)} GB/s" if rate else ""
    return f"{device}, torch {environment.get('torch')}{bandwidth}"


def baselines(rows: Sequence[Row]) -> set[str]:
    """The ids of the rows that others are compared with."""
    return {row.versus_baseline.baseline for row in rows if row.versus_baseline}


def verdict(row: Row, baselines: Collection[str]) -> str:
    """Return the row's verdict. A failed status or check takes precedence over its speed."""
    if row.status != "ok":
        return row.status
    if row.failed_check:
        return row.check.verdict
    if row.versus_baseline:
        return row.versus_baseline.verdict
    return "baseline" if row.id in baselines else ""


def _texts(variant: Variant) -> dict[tuple[str, str], str]:
    """Return the text of each axis value, by (axis, key). Values that do not apply are omitted."""
    return {
        (name, key): text
        for name, axis in AXES.items()
        for key, text in axis.columns(variant.get(name)).items()
        if text is not None and (name, text) != ("phases", OPTIMIZER_ALONE)
    }


def _texts_as_run(row: Row) -> dict[tuple[str, str], str]:
    """Like `_texts`, but add the real dtype if the step overrides an axis, as with its own autocast."""
    columns, seen = _texts(row.variant), row.observed
    for axis, kind in (("precision", seen.get("computes_in")), ("quantize", seen.get("own_quantization"))):
        if kind and (axis, axis) in columns:
            columns[axis, axis] += f" (runs in {kind})"
    return columns


def _term(axis: str, key: str, text: str) -> str:
    """Format one axis value for a label: `key=value`, or only the value if it explains itself."""
    return text if AXES[axis].self_explaining else f"{key.replace('_', '-') if key == axis else key}={text}"


def command_of(row: Row) -> str:
    """Return the shell command that runs a script's row for real."""
    path, words = script_command.split(row.model)
    values = masked(row.variant["set"])
    words = script_command.filled(words, values) if words else values.get("arguments", [])
    launcher = ["stepbench", "boost"] if row.variant["compile"] == "step" else ["python"]
    return shlex.join([*launcher, f"./{path}" if path.startswith("-") else path, *words])


def differences(variant: Variant, other: Variant) -> str:
    """Return a label with the values of `variant` that differ from `other`."""
    theirs = _texts(other)
    return " ".join(_term(*key, text) for key, text in _texts(variant).items() if theirs.get(key) != text)


class Labels:
    """Names each row by what sets it apart from the rows that it is compared with."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._numbers = {row.id: number for number, row in enumerate(rows, 1)}
        self._texts = {row.id: _texts_as_run(row) for row in rows}
        self._varying = {column for group in groups(rows) for column in self._differing(group)}
        # If every compiled row has --fullgraph, it only mirrors --compile, so the labels omit it.
        compiled = (row for row in rows if row.variant.get("compile") not in ("off", None))
        if all(row.variant.get("fullgraph") for row in compiled):
            self._varying.discard(("fullgraph", "fullgraph"))
        self._between_groups = self._differing(rows) - self._varying
        self._scripts = list(dict.fromkeys(row.model for row in rows if is_script(row.model)))
        self._many_gpus = len({row.gpu for row in rows} - {None}) > 1
        self._many_models = len({row.model for row in rows}) > 1 and not self._scripts

    def _differing(self, rows: Sequence[Row]) -> set[tuple[str, str]]:
        """Return the (axis, key) pairs that have more than one value among the rows."""
        values = grouped(entry for row in rows for entry in self._texts[row.id].items())
        return {column for column, texts in values.items() if len(set(texts)) > 1}

    def __len__(self) -> int:
        return len(self._numbers)

    def __contains__(self, row_id: str) -> bool:
        return row_id in self._numbers

    def number(self, row_id: str) -> int:
        """Return the row's number in the tables, counting from 1."""
        return self._numbers[row_id]

    def variant(self, row: Row) -> str:
        """Name the row by the values that vary within groups, and by its GPU if there are several."""
        terms = [
            _term(*column, text) for column, text in self._texts[row.id].items() if column in self._varying
        ]
        if self._many_gpus and row.gpu:
            terms.insert(0, row.gpu)
        return " ".join([row.model, *terms] if len(self._scripts) > 1 else terms)

    def group(self, row: Row, without: str = "") -> str:
        """Name the row's group by its model and full shape, optionally without one axis."""
        shape = [
            f"{axis.replace('_', ' ')} {text}"
            for (axis, _), text in self._texts[row.id].items()
            if AXES[axis].separates
            and axis != without
            and (text != AXES[axis].default or (axis, axis) in self._between_groups)
        ]
        model = f"{len(self._scripts)} scripts" if len(self._scripts) > 1 else row.model
        return ", ".join([model, *shape, *self._terms(row, self._between_groups.__contains__)])

    def short_group(self, row: Row) -> str:
        """Name the row's group by only what differs from the other groups."""
        shape = [
            f"{axis.replace('_', ' ')} {text}"
            for (axis, key), text in self._texts[row.id].items()
            if AXES[axis].separates and (axis, key) in self._between_groups
        ]
        return ", ".join([row.model, *shape] if self._many_models else shape)

    def whole(self, row: Row) -> str:
        """Name the row among all rows: its short group name, then its variant."""
        return ": ".join(filter(None, [self.short_group(row), self.variant(row)])) or row.model

    def shared(self, rows: Sequence[Row]) -> str:
        """List the non-default values that all rows have in common."""
        differing = self._varying | self._between_groups
        return ", ".join(
            {term: None for row in rows for term in self._terms(row, lambda c: c not in differing)}
        )

    def _terms(self, row: Row, wanted: Callable[[tuple[str, str]], bool]) -> list[str]:
        """Format the non-default values that `wanted` selects, except shapes and optimizer arguments."""
        return [
            _term(axis, key, text)
            for (axis, key), text in self._texts[row.id].items()
            if wanted((axis, key))
            and not AXES[axis].separates
            and axis != "optimizer_arg"
            and row.variant[axis] != AXES[axis].default
        ]


def count(value: float) -> str:
    """Format a count compactly, such as "12.3k"."""
    for suffix, size in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= size * 0.9995:
            return format_number(value / size) + suffix
    return format_number(value)


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def with_margin(timing: Timing, unit: str = "") -> str:
    """Format a time with its interval as a percentage, such as "12.3 ±2%"."""
    value = f"{format_number(timing.median)} {unit}".rstrip()
    if timing.low is None or timing.high is None or not timing.median:
        return value
    margin = max(timing.high - timing.median, timing.median - timing.low) / timing.median
    text = "±>99%" if margin > 0.99 else f"±{margin:.0%}" if margin >= 0.0095 else f"±{margin:.1%}"
    return f"{value} {text}"


def timing_interval(timing: Timing | None) -> str:
    """Format a time's interval, such as "12.1–12.5", or return "" if it has none."""
    if not timing or timing.low is None or timing.high is None:
        return ""
    return f"{format_number(timing.low)}–{format_number(timing.high)}"


def ratio(value: float) -> str:
    """Format a speedup, without the "×"."""
    return f"{value:.2f}" if value < 9.995 else format_number(value) if value < 1000 else ">999"


def with_interval(speedup: Speedup | None) -> str:
    """Format a speedup with its interval, such as "1.25× (1.20–1.30)", or return "" if there is none."""
    if speedup is None or speedup.speedup is None:
        return ""
    if speedup.low is None or speedup.high is None:
        return f"{ratio(speedup.speedup)}×"
    return f"{ratio(speedup.speedup)}× ({ratio(speedup.low)}–{ratio(speedup.high)})"
