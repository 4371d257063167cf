"""The tables of an estimate's predicted times and costs, and the sentences that say what they rest on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from stepbench.base.numbers import format_number
from stepbench.report.columns import number_column
from stepbench.report.document import Block, Column, Paragraph, Table
from stepbench.report.labels import Labels, count, groups
from stepbench.results.row import PHASES, Row, Timing
from stepbench.results.run_cost import Bounded, cost_of, hours_of

_KERNEL_HEADERS = {"convolution": "conv"}
_BOUNDS = {"gpu": "GPU", "launches": "launches", "communication": "comm."}
_SUFFIXES = (("T", 10**12), ("B", 10**9), ("M", 10**6), ("k", 10**3), ("", 1))
_LEFT_OUT = "The data loader, evaluation, saving{} and start-up are not in the time."
_COMMUNICATION = "comm. is the part of the phases in which the GPU waits for collectives."
_ANY_HOST = "The host's speed is unknown, which widens the intervals: see --host-speed."


def time_blocks(rows: Sequence[Row], labels: Labels, settings: Mapping[str, Any]) -> Iterator[Block]:
    """Yield the main table and its legend, for the rows that have a prediction."""
    if not (rows := [row for row in rows if row.step_ms and row.prediction]):
        return
    by_token = not settings.get("samples") and all(row.tokens_per_s for row in rows)
    unit = "tokens" if by_token else "samples"

    def rate(row: Row) -> str:
        per_s = getattr(row, f"{unit}_per_s")
        return count(per_s) if per_s else ""

    def hours(row: Row) -> str:
        return "does not fit" if row.fits == "no" and run_size(settings) else _median(hours_of(row))

    columns: list[Column[Row]] = [
        number_column(labels),
        Column("variant", labels.variant, "left"),
        Column("step ms", lambda row: bounded(_ms(row.step_ms))),
        Column(f"{unit}/s", rate),
        Column("bound by", lambda row: _BOUNDS[row.prediction.bound_by] if row.prediction else "", "left"),
        Column("hours", hours),
        Column("cost", lambda row: _median(cost_of(row))),
    ]
    sections = groups(rows)
    title = f"Predicted time, for {run_size(settings)}" if any(map(hours, rows)) else "Predicted time"
    yield Table(columns, sections, labels.group if len(sections) > 1 else None, title=title, leading=True)
    yield Paragraph(" ".join(_legend(rows)), aside=True, gap=False)


def breakdown_blocks(rows: Sequence[Row], labels: Labels) -> Iterator[Block]:
    """Yield the table of each step's time by phase, and of its kernels' time by kind."""
    kernels = {row.id: row.prediction.kernel_ms for row in rows if row.prediction}
    kinds = dict.fromkeys(kind for by_kind in kernels.values() for kind in by_kind)

    def column(header: str, ms: Callable[[Row], float | None]) -> Column[Row]:
        return Column(header, lambda row: format_number(value) if (value := ms(row)) else "")

    def phase(header: str, name: str) -> Column[Row]:
        return column(header, lambda row: timing.median if (timing := getattr(row, f"{name}_ms")) else None)

    def kernel(kind: str) -> Column[Row]:
        return column(_KERNEL_HEADERS.get(kind, kind), lambda row: kernels[row.id].get(kind))

    by_time = sorted(kinds, key=lambda kind: -sum(by_kind.get(kind, 0) for by_kind in kernels.values()))
    columns = [
        number_column(labels),
        *(phase(name, name) for name in PHASES),
        phase("comm.", "communication"),
        *map(kernel, by_time),
    ]
    shown = [row for row in rows if row.id in kernels]
    yield Table(columns, [shown], title="Predicted ms by phase, and by kind of kernel")
    if any(row.communication_ms for row in shown):
        yield Paragraph(_COMMUNICATION, aside=True, gap=False)


def time_notes(row: Row, settings: Mapping[str, Any]) -> Iterator[str]:
    """Yield what was assumed for this row's time, and why it has no cost."""
    if not row.prediction:
        return
    if row.prediction.basis == "datasheet":
        yield "only this GPU's datasheet is known, and no measured kernels, so its interval is wider."
    if row.prediction.interconnect:
        advice = "" if settings.get("interconnect") else " --interconnect sets another."
        yield f"the time assumes {row.prediction.interconnect}.{advice}"
    if settings.get("price") and row.duration_s and not row.cost:
        yield f"--price has none for {row.gpu}, so it has no cost."


def run_size(settings: Mapping[str, Any]) -> str:
    """Return the run's size, such as "2B tokens", or "" if none was given."""
    for unit in ("tokens", "samples"):
        if amount := settings.get(unit):
            suffix, factor = next(pair for pair in _SUFFIXES if amount >= pair[1])
            return f"{amount / factor:g}{suffix} {unit}"
    return ""


def bounded(value: Bounded | None, unit: str = "") -> str:
    """Format a prediction with its interval, such as "8.35 hours (7.40–9.50)"."""
    if value is None:
        return ""
    text = f"{format_number(value.median)} {unit}".rstrip()
    return (
        f"{text} ({format_number(value.low)}–{format_number(value.high)})" if value.low < value.high else text
    )


def _median(value: Bounded | None) -> str:
    return format_number(value.median) if value else ""


def _ms(timing: Timing | None) -> Bounded | None:
    return Bounded.of(timing.median, timing.low, timing.high) if timing else None


def _legend(rows: Sequence[Row]) -> Iterator[str]:
    predictions = [row.prediction for row in rows if row.prediction]
    compiles = any(row.variant["compile"] != "off" for row in rows)
    yield f"These are predictions. {_LEFT_OUT.format(', compiling' if compiles else '')}"
    if any(row.duration_s for row in rows):
        yield f"Hours {'and cost ' if any(row.cost for row in rows) else ''}are as uncertain as the step."
    if any(row.cost and row.variant["world_size"] not in (None, 1) for row in rows):
        yield "The cost is for the GPUs of all ranks."
    if speed := predictions[0].host_speed:
        yield f"The times assume --host-speed {speed:g}."
    elif any(prediction.bound_by == "launches" for prediction in predictions):
        yield _ANY_HOST
