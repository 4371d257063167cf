"""Time against memory."""

from collections.abc import Callable, Sequence

from stepbench.core.numbers import figure, size
from stepbench.core.results import Row
from stepbench.core.tuned import Tuning
from stepbench.report.labels import Labels, baselines, groups, verdict
from stepbench.report.page import scales
from stepbench.report.page.bar_figures import interval_of
from stepbench.report.page.charts import Figure, Key, Line, Plot, Point, Span, left_out

_MOST_PLOTS, _MOST_KEYED = 12, 12
_TITLE = "Time against memory"
_HOW_TO_READ = (
    "Lower and further left is better. Points carry their row's number, and axes need not start at 0."
)
_OF_VERDICT = [
    Key("baseline", "ink"),
    Key("faster", "good"),
    Key("same", "other"),
    Key("unclear", "doubtful"),
    Key("slower", "bad"),
]
FAILED = Key("failed the check", "cross")


def tradeoff_figure(rows: Sequence[Row], labels: Labels) -> Figure:
    compared_with, paints = baselines(rows), dict(_OF_VERDICT)
    compared = [group for group in groups(_placed(rows)) if len(group) > 1]
    plots = [
        _plot(
            labels.group(group[0]),
            group,
            labels,
            labels.variant,
            lambda row: paints.get(verdict(row, compared_with), "c0"),
        )
        for group in compared[:_MOST_PLOTS]
    ]
    caption = f"{_HOW_TO_READ} Lines are 95% intervals, cut at the frame."
    caption += left_out(_MOST_PLOTS, len(compared), "groups")
    return Figure(_TITLE, caption, _used(_OF_VERDICT, plots), plots=plots)


def trials_figure(
    rows: Sequence[Row], labels: Labels, tuning: Tuning, best: Row | None, name: Callable[[Row], str]
) -> Figure:
    leader = Key("best" if tuning.proven else "best so far", "good" if tuning.proven else "doubtful")
    paints = {tuning.baseline: "ink"} | ({best.id: leader.paint} if best and best.versus_baseline else {})
    trials = _placed(rows)
    plots = []
    if len(trials) > 1:
        plots = [_plot("", trials, labels, name, lambda row: paints.get(row.id, "other"), tuning.frontier)]
    caption = f"{_HOW_TO_READ} Trials are short: only the proof has a verdict."
    caption += " The line is the frontier." * (len(tuning.frontier) > 1)
    legend = _used([_OF_VERDICT[0], leader, Key("other trials", "other")], plots)
    return Figure(_TITLE, caption, legend, plots=plots, across=1)


def _placed(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.status == "ok" and row.step_ms and row.memory.peak_bytes]


def _plot(
    title: str,
    rows: Sequence[Row],
    labels: Labels,
    name: Callable[[Row], str],
    paint: Callable[[Row], str],
    frontier: Sequence[str] | None = None,
) -> Plot:
    """Trials, which come with a frontier, get no intervals."""
    # With more samples, a longer step can be the faster one.
    counts = {row.samples_per_step for row in rows}
    by_sample = len(counts) > 1 and all(counts)
    unit = "ms a sample" if by_sample else "ms a step"
    points = {}
    for row in rows:
        assert row.step_ms and row.memory.peak_bytes
        samples = (row.samples_per_step or 1) if by_sample else 1
        ms, number = row.step_ms.median / samples, labels.number(row.id)
        interval = interval_of(row.step_ms) if frontier is None else None
        points[row.id] = Point(
            row.memory.peak_bytes,
            ms,
            f"{number} {name(row)}: {figure(ms)} {unit}, {size(row.memory.peak_bytes)}",
            paint(row),
            str(number),
            interval and Span(interval.low / samples, interval.high / samples),
            row.failed_check,
        )
    placed = list(points.values())
    ends = [end for point in placed if point.interval for end in (point.interval.low, point.interval.high)]
    x = scales.around([point.x for point in placed], scales.memory)
    y = scales.around([point.y for point in placed], scales.number, ends)
    corners = [(points[key].x, points[key].y) for key in frontier or () if key in points]
    lines = [Line(corners, "other")] * (len(corners) > 1)
    key = [(points[row.id].label, name(row)) for row in rows if len(rows) <= _MOST_KEYED]
    return Plot(title, "peak memory", unit, x, y, placed, lines, key=key)


def _used(keys: Sequence[Key], plots: Sequence[Plot]) -> list[Key]:
    paints = {FAILED.paint if point.failed else point.paint for plot in plots for point in plot.points}
    return [key for key in (*keys, FAILED) if key.paint in paints]
