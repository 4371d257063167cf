"""Scatter plots of a run's predicted cost against its predicted time."""

from collections.abc import Sequence

from stepbench.base.numbers import format_number
from stepbench.report.figures import scales
from stepbench.report.figures.charts import Figure, Key, Line, Plot, Point, truncation_note
from stepbench.report.figures.tradeoff import HOW_TO_READ, used_keys
from stepbench.report.labels import Labels, same_training
from stepbench.results.row import Row
from stepbench.results.run_cost import cost_of, hours_of

_MAX_PLOTS, _MAX_KEYED, _COLORS = 12, 12, 10
_UNSURE = Key("not sure to fit", "other")
_CAPTION = f"{HOW_TO_READ} A line is a prediction's interval. It is diagonal, since a longer run costs more."


def cost_figure(rows: Sequence[Row], labels: Labels) -> Figure:
    """Return a plot for each training, of its rows that have a cost, colored by GPU."""
    priced = [row for row in rows if row.cost and row.duration_s]
    names = dict.fromkeys(str(row.gpu) for row in priced)
    keys = {name: Key(name, f"c{place % _COLORS}") for place, name in enumerate(names)}
    trainings = same_training(priced)
    plots = [_plot(own, labels, keys) for own in trainings[:_MAX_PLOTS]]
    caption = _CAPTION + truncation_note(_MAX_PLOTS, len(trainings), "groups")
    legend = used_keys([*keys.values(), _UNSURE], plots)
    return Figure("Predicted cost against time", caption, legend, plots=plots, estimated=True)


def _plot(rows: Sequence[Row], labels: Labels, keys: dict[str, Key]) -> Plot:
    points, lines = [], []
    for row in rows:
        hours, cost, number = hours_of(row), cost_of(row), labels.number(row.id)
        assert hours and cost
        paint = keys[str(row.gpu)].paint if row.fits == "yes" else _UNSURE.paint
        values = f"{format_number(hours.median)} hours, cost {format_number(cost.median)}"
        text = f"{number} {labels.whole(row)}: predicted {values}"
        points.append(Point(hours.median, cost.median, text, paint, str(number)))
        # With one logarithmic axis, a straight line between the ends would miss the point.
        corners = [(hours.low, cost.low), (hours.median, cost.median), (hours.high, cost.high)]
        lines.append(Line(corners, paint))
    x, y = (_scale([corner[axis] for line in lines for corner in line.corners]) for axis in (0, 1))
    key = [(str(labels.number(row.id)), labels.whole(row)) for row in rows if len(rows) <= _MAX_KEYED]
    title = labels.group(rows[0], without="batch")
    return Plot(title, "predicted hours", "predicted cost", x, y, points, lines, key=key)


def _scale(ends: Sequence[float]) -> scales.Scale:
    is_wide = max(ends) > scales.WIDE_RANGE * min(ends)
    return (scales.logarithmic if is_wide else scales.around)(ends, scales.number)
