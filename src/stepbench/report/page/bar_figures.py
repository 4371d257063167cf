"""Bars: a step's time by phase, and its peak by kind of tensor."""

from collections.abc import Callable, Iterable, Sequence

from stepbench.core.numbers import figure, size
from stepbench.core.results import KINDS, RANK_KINDS, Row, Timing
from stepbench.core.watch_protocol import STEP_PHASES
from stepbench.report.labels import Labels, baselines, groups, verdict, with_margin
from stepbench.report.page import scales
from stepbench.report.page.charts import Bar, Bars, Figure, Key, Rule, Span, left_out, stacked

MOST_BARS = 96
_WHOLE = Key("not timed by phase", "other")
_BEYOND_TENSORS = Key("allocator, context and the rest of the process", "other")
_KINDS = {kind: Key(kind.replace("_", " "), f"c{place}") for place, kind in enumerate((*KINDS, *RANK_KINDS))}

Section = tuple[str, Sequence[Row], Callable[[Row], str]]  # its title, its rows, and their names


def sections_of(rows: Sequence[Row], labels: Labels) -> list[Section]:
    """One for each group, or if no two rows are compared, one for all."""
    found = groups(rows[:MOST_BARS])
    if all(len(group) == 1 for group in found):
        return [("", rows[:MOST_BARS], labels.whole)] if rows else []
    return [(labels.group(group[0]), group, labels.variant) for group in found]


def interval_of(timing: Timing | None, name: str = "step", start: float = 0) -> Span | None:
    if not timing or timing.low is None or timing.high is None:
        return None
    return Span(start + timing.low, start + timing.high, described(name, timing))


def described(name: str, timing: Timing) -> str:
    bounded = timing.low is not None and timing.high is not None
    interval = f" (95%: {figure(timing.low or 0)}–{figure(timing.high or 0)})" * bounded
    return f"{name} {figure(timing.median)} ms{interval}"


def phase_figure(rows: Sequence[Row], sections: Sequence[Section], labels: Labels) -> Figure:
    """`rows` are those with a step time."""
    compared_with = baselines(rows)
    charts = [
        time_bars(title, [_phase_bar(row, name(row), labels, verdict(row, compared_with)) for row in own])
        for title, own, name in sections
    ]
    caption = "The line under a bar is the whole step's time and 95% interval."
    if any(len(bar.parts) > 1 for chart in charts for bar in chart.bars):
        caption += " The lines within are the phases' intervals. Their times need not add up to the step's."
    if len(charts) > 1:
        caption += " Each group has its own scale."
    if any(len({row.samples_per_step for row in group}) > 1 for group in groups(rows)):
        caption += " Steps differ in their number of samples, so go by the speedup, which is of throughput."
    legend = _used([*(Key(phase, phase) for phase in STEP_PHASES if phase != "other"), _WHOLE], charts)
    return Figure("Time by phase", caption + left_out(MOST_BARS, len(rows), "rows"), legend, charts)


def time_bars(title: str, bars: Sequence[Bar]) -> Bars:
    lengths = [max(bar.total or 0, bar.parts[-1].high) for bar in bars]
    ends = [bar.interval.high for bar in bars if bar.interval]
    return Bars(title, bars, scales.from_zero(lengths, scales.milliseconds, ends))


def _phase_bar(row: Row, name: str, labels: Labels, word: str) -> Bar:
    step = row.step_ms
    assert step
    phases = {phase: timing for phase in STEP_PHASES if (timing := getattr(row, f"{phase}_ms"))}
    parts = stacked([(timing.median, described(phase, timing), phase) for phase, timing in phases.items()])
    intervals = (interval_of(phases[part.paint], part.paint, part.low) for part in parts)
    return Bar(
        name,
        with_margin(step, "ms"),
        parts or [Span(0, step.median, described("step", step), _WHOLE.paint)],
        labels.number(row.id),
        word,
        row.failed_check,
        step.median,
        interval_of(step),
        [interval for interval in intervals if interval and len(parts) > 1],
    )


def peak_figure(rows: Sequence[Row], labels: Labels, capacity: int | None) -> Figure:
    """`rows` are estimates, or have a graph. A model's rows share a scale, so that shapes can be compared."""
    by_model: dict[str, list[Row]] = {}
    for row in rows[:MOST_BARS]:
        by_model.setdefault(row.model, []).append(row)
    charts = []
    for model, own in by_model.items():
        bars = [_peak_bar(row, labels) for row in own]
        lengths = [bar.parts[-1].high for bar in bars]
        # A limit far beyond the bars would leave nothing of them to see.
        limit = (
            Rule(capacity, f"the GPU's {size(capacity)}")
            if capacity and capacity < 3 * max(lengths)
            else None
        )
        scale = scales.from_zero([*lengths, limit.value if limit else 0], scales.memory)
        charts.append(Bars(model, bars, scale, limit))
    caption = "What is live at the moment of the peak."
    if rows[0].graph:
        title = "Predicted peak, by kind of tensor"
    else:
        title, caption = (
            "Estimated memory",
            f"{caption} The figure is the whole process, which is what must fit.",
        )
    caption += " Each model has its own scale." * (len(charts) > 1) + left_out(MOST_BARS, len(rows), "rows")
    return Figure(title, caption, _used([*_KINDS.values(), _BEYOND_TENSORS], charts), charts, estimated=True)


def _peak_bar(row: Row, labels: Labels) -> Bar:
    split = (row.graph.at_peak if row.graph else row.memory.at_peak) or {}
    peak = row.graph.peak_bytes if row.graph else row.memory.peak_bytes or 0
    total = peak if row.graph else row.memory.process_bytes or peak
    sizes = {key: split.get(kind, 0) for kind, key in _KINDS.items()} | {_BEYOND_TENSORS: total - peak}
    parts = stacked([(own, f"{key.name}: {size(own)}", key.paint) for key, own in sizes.items() if own > 0])
    name = labels.whole(row).removeprefix(f"{row.model}, ").removeprefix(f"{row.model}: ")
    return Bar(name, size(total), parts, labels.number(row.id), row.fits or "")


def _used(keys: Iterable[Key], charts: Sequence[Bars]) -> list[Key]:
    paints = {part.paint for chart in charts for bar in chart.bars for part in bar.parts}
    return [key for key in keys if key.paint in paints]
