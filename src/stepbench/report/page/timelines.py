"""Figures along a step or a run: the memory of `graph`, and the steps of `watch`."""

import itertools
from collections.abc import Iterator, Sequence

from stepbench.core.graphed import Graph
from stepbench.core.numbers import figure, size
from stepbench.core.results import Row
from stepbench.core.watch_protocol import STEP_PHASES
from stepbench.report.graphs import highs
from stepbench.report.labels import Labels
from stepbench.report.page import scales
from stepbench.report.page.bar_figures import MOST_BARS, described, interval_of, time_bars
from stepbench.report.page.charts import Bar, Figure, Key, Line, Plot, Point, Rule, Span, left_out, stacked

_MOST_TIMELINES, _MOST_RANKS, _MOST_CORNERS = 12, 10, 600


def memory_timelines(rows: Sequence[Row], labels: Labels) -> Figure:
    traced = [(row, row.graph) for row in rows if row.graph]
    tops: dict[str, int] = {}
    for row, graph in traced:
        tops[labels.group(row)] = max(tops.get(labels.group(row), 0), graph.peak_bytes)
    plots = [
        _timeline(f"{labels.number(row.id)}  {labels.whole(row)}", graph, tops[labels.group(row)])
        for row, graph in traced[:_MOST_TIMELINES]
    ]
    caption = "Live tensor memory while each node runs. The axis counts nodes, and is not time."
    caption += left_out(_MOST_TIMELINES, len(traced), "rows")
    phases = dict.fromkeys(band.paint for plot in plots for band in plot.bands)
    legend = [Key(phase, f"{phase} faint") for phase in phases]
    return Figure("Predicted memory through the step", caption, legend, plots=plots, across=1, estimated=True)


def _timeline(title: str, graph: Graph, top: int) -> Plot:
    count, levels = len(graph.timeline), highs(graph.timeline, _MOST_CORNERS)
    corners = [
        (count * (place + end) / len(levels), level) for place, level in enumerate(levels) for end in (0, 1)
    ]
    runs = itertools.groupby(node.phase for node in graph.nodes)
    bands = stacked([(len(list(nodes)), phase, phase) for phase, nodes in runs])
    node = graph.nodes[graph.peak_at]
    where = ", ".join(filter(None, [node.name, node.module]))
    peak = Point(
        graph.peak_at + 0.5, graph.peak_bytes, where, "ink", f"peak {size(graph.peak_bytes)}", side="above"
    )
    budget = graph.budget_bytes
    rules = [Rule(budget, f"budget {size(budget)}")] if budget and budget <= top else []
    y = scales.from_zero([1.1 * top], scales.memory)
    line = Line([(0, 0), *corners, (count, 0)], "ink", filled=True)
    return Plot(title, "node", "predicted memory", scales.exactly(count), y, [peak], [line], rules, bands)


def watch_figures(rows: Sequence[Row]) -> Iterator[Figure]:
    rows = [row for row in rows if row.status == "ok" and row.watch]
    if rows:
        yield _phases_of_one(rows[0]) if len(rows) == 1 else _phases_of_ranks(rows)
        yield _steps(rows)


def _phases_of_one(row: Row) -> Figure:
    bars = [
        Bar(
            phase,
            f"{figure(timing.median)} ms",
            [Span(0, timing.median, described(phase, timing), "ink faint" if phase == "step" else phase)],
            total=timing.median,
            interval=interval_of(timing, phase),
        )
        for phase in (*STEP_PHASES, "step")
        if (timing := getattr(row, f"{phase}_ms"))
    ]
    return Figure("Time by phase", "Medians, with their 95% intervals.", bars=[time_bars("", bars)])


def _phases_of_ranks(rows: Sequence[Row]) -> Figure:
    bars = []
    for row in rows[:MOST_BARS]:
        assert row.watch
        means = {phase: ms for phase in STEP_PHASES if (ms := row.watch.mean_ms.get(phase)) is not None}
        parts = stacked([(ms, f"{phase} {figure(ms)} ms", phase) for phase, ms in means.items()])
        text, mark = f"{figure(row.watch.mean_step_ms or 0)} ms", "straggler" * bool(row.watch.straggler)
        bars.append(Bar(_rank(row), text, parts, verdict=mark))
    caption = "Mean times, with the waits for other ranks." + left_out(MOST_BARS, len(rows), "ranks")
    return Figure(
        "Time by phase", caption, [Key(phase, phase) for phase in STEP_PHASES], [time_bars("", bars)]
    )


def _steps(rows: Sequence[Row]) -> Figure:
    shown = [row for row in rows[:_MOST_RANKS] if row.processes and len(row.processes[0].step_ms) > 1]
    if not shown:
        return Figure("", "")
    lines = [
        Line(list(enumerate(row.processes[0].step_ms, 1)), f"c{place}") for place, row in enumerate(shown)
    ]
    sampled = any(row.watch and row.watch.steps > len(row.processes[0].step_ms) for row in shown)
    x = scales.exactly(max(len(line.corners) for line in lines))
    y = scales.from_zero([ms for line in lines for _, ms in line.corners], scales.number)
    plot = Plot("", "sampled step" if sampled else "measured step", "ms a step", x, y, lines=lines)
    caption = f"{'A uniform sample of the' if sampled else 'All'} measured steps, in order."
    legend = [Key(_rank(row), line.paint) for row, line in zip(shown, lines, strict=True) if len(rows) > 1]
    caption += left_out(_MOST_RANKS, len(rows), "ranks")
    return Figure("Step by step", caption, legend, plots=[plot], across=1)


def _rank(row: Row) -> str:
    return f"rank {row.observed.get('rank')}"
