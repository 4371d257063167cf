"""Bar charts of a step's time by phase, and of its peak memory by kind of tensor."""

from collections.abc import Callable, Iterable, Sequence

from stepbench.base.numbers import format_number, size
from stepbench.report.figures import scales
from stepbench.report.figures.charts import Bar, Bars, Figure, Key, Rule, Span, stacked, truncation_note
from stepbench.report.labels import Labels, baselines, grouped, groups, timing_interval, verdict, with_margin
from stepbench.results.row import KINDS, RANK_KINDS, Row, Timing
from stepbench.spec.watch_protocol import STEP_PHASES

MAX_BARS = 96
_WHOLE_STEP = Key("not timed by phase", "other")
_NON_TENSOR_MEMORY = Key("allocator, context and the rest of the process", "other")
_KINDS = {kind: Key(kind.replace("_", " "), f"c{place}") for place, kind in enumerate((*KINDS, *RANK_KINDS))}

Section = tuple[str, Sequence[Row], Callable[[Row], str]]  # its title, its rows, and their names


def sections_of(rows: Sequence[Row], labels: Labels) -> list[Section]:
    """Split the rows into a section for each group, or into one section if no two rows are compared."""
    found = groups(rows[:MAX_BARS])
    if all(len(group) == 1 for group in found):
        return [("", rows[:MAX_BARS], labels.whole)] if rows else []
    return [(labels.group(group[0]), group, labels.variant) for group in found]


def interval_of(
    timing: Timing | None, name: str = "step", start: float = 0, is_predicted: bool = False
) -> Span | None:
    """Return a timing's confidence interval as a span, offset by `start`. None if it has no interval."""
    if not timing or timing.low is None or timing.high is None:
        return None
    return Span(start + timing.low, start + timing.high, described(name, timing, is_predicted))


def described(name: str, timing: Timing, is_predicted: bool = False) -> str:
    """Return a tooltip's text for a timing, with its interval if it has one."""
    name, level = (f"predicted {name}", "") if is_predicted else (name, "95%: ")
    interval = f" ({level}{bounds})" if (bounds := timing_interval(timing)) else ""
    return f"{name} {format_number(timing.median)} ms{interval}"


def phase_figure(rows: Sequence[Row], sections: Sequence[Section], labels: Labels) -> Figure:
    """Return the "Time by phase" figure. Every row must have a step time."""
    compared_with = baselines(rows)
    charts = [
        time_bars(title, [_phase_bar(row, name(row), labels, verdict(row, compared_with)) for row in own])
        for title, own, name in sections
    ]
    is_predicted = any(row.source == "estimated" for row in rows)
    caption = "The line under a bar is the whole step's time and 95% interval."
    if is_predicted:
        caption = "The line under a bar is the whole step's predicted time and its interval."
    elif any(len(bar.parts) > 1 for chart in charts for bar in chart.bars):
        caption += " The lines within are the phases' intervals. Their times need not add up to the step's."
    if len(charts) > 1:
        caption += " Each group has its own scale."
    if any(len({row.samples_per_step for row in group}) > 1 for group in groups(rows)):
        advice = "compare their throughput" if is_predicted else "use the speedup, which compares throughput"
        caption += f" Steps differ in their number of samples, so {advice}."
    legend = _legend([*(Key(phase, phase) for phase in STEP_PHASES if phase != "other"), _WHOLE_STEP], charts)
    title = "Predicted time by phase" if is_predicted else "Time by phase"
    caption += truncation_note(MAX_BARS, len(rows), "rows")
    return Figure(title, caption, legend, charts, estimated=is_predicted)


def time_bars(title: str, bars: Sequence[Bar]) -> Bars:
    """Return a chart of these bars on a shared time axis that starts at zero."""
    lengths = [max(bar.total or 0, bar.parts[-1].high) for bar in bars]
    ends = [bar.interval.high for bar in bars if bar.interval]
    return Bars(title, bars, scales.from_zero(lengths, scales.milliseconds, ends))


def _phase_bar(row: Row, name: str, labels: Labels, word: str) -> Bar:
    step = row.step_ms
    assert step
    phases = {phase: timing for phase in STEP_PHASES if (timing := getattr(row, f"{phase}_ms"))}
    is_predicted = row.source == "estimated"
    parts = stacked([(ms.median, described(phase, ms, is_predicted), phase) for phase, ms in phases.items()])
    intervals = (interval_of(phases[part.paint], part.paint, part.low) for part in parts)
    return Bar(
        name,
        f"about {format_number(step.median)} ms" if is_predicted else with_margin(step, "ms"),
        parts or [Span(0, step.median, described("step", step, is_predicted), _WHOLE_STEP.paint)],
        labels.number(row.id),
        "does not fit" if row.fits == "no" else word,
        row.failed_check,
        step.median,
        interval_of(step, is_predicted=is_predicted),
        [interval for interval in intervals if interval and len(parts) > 1 and not is_predicted],
    )


def peak_figure(rows: Sequence[Row], labels: Labels, capacity: int | None) -> Figure:
    """Return the figure of peak memory by kind of tensor, for rows that are estimates or have a graph.

    A model's rows share a scale, so that input shapes can be compared.
    """
    charts = []
    for model, own in grouped((row.model, row) for row in rows[:MAX_BARS]).items():
        bars = [_peak_bar(row, labels) for row in own]
        lengths = [bar.parts[-1].high for bar in bars]
        # Omit a capacity far beyond the bars, which would make them too small to read.
        limit = None
        if capacity and capacity < 3 * max(lengths):
            limit = Rule(capacity, f"the GPU's {size(capacity)}")
        scale = scales.from_zero([*lengths, limit.value if limit else 0], scales.memory)
        charts.append(Bars(model, bars, scale, limit))
    caption = "What is live at the moment of the peak."
    title = "Predicted peak, by kind of tensor" if rows[0].graph else "Estimated memory"
    if not rows[0].graph:
        caption += " The total is for the whole process, which is what must fit."
    if len(charts) > 1:
        caption += " Each model has its own scale."
    caption += truncation_note(MAX_BARS, len(rows), "rows")
    legend = _legend([*_KINDS.values(), _NON_TENSOR_MEMORY], charts)
    return Figure(title, caption, legend, charts, estimated=True)


def _peak_bar(row: Row, labels: Labels) -> Bar:
    split = (row.graph.at_peak if row.graph else row.memory.at_peak) or {}
    peak = row.graph.peak_bytes if row.graph else row.memory.peak_bytes or 0
    total = peak if row.graph else row.memory.process_bytes or peak
    sizes = {key: split.get(kind, 0) for kind, key in _KINDS.items()} | {_NON_TENSOR_MEMORY: total - peak}
    parts = stacked([(own, f"{key.name}: {size(own)}", key.paint) for key, own in sizes.items() if own > 0])
    name = labels.whole(row).removeprefix(f"{row.model}, ").removeprefix(f"{row.model}: ")
    text = f"{size(total)} of {size(row.gpu_bytes)}" if row.gpu_bytes else size(total)
    return Bar(name, text, parts, labels.number(row.id), row.fits or "")


def _legend(keys: Iterable[Key], charts: Sequence[Bars]) -> list[Key]:
    """Return the legend's entries whose colors appear in the charts."""
    paints = {part.paint for chart in charts for bar in chart.bars for part in bar.parts}
    return [key for key in keys if key.paint in paints]
