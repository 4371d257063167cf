"""The two kinds of chart, in the values that they show. templates/charts.html draws them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stepbench.report.page.scales import Scale

_MOST_LABELLED = 40
# Around a point, in percent of a small plot: the offset of a label's centre, and the side that it is on.
_PLACES = ((5, 0, "right"), (-5, 0, "left"), (0, 7, "above"), (0, -7, "below"))


class Key(NamedTuple):
    """An entry of the legend. `paint` is a class of page.css."""

    name: str
    paint: str


class Span(NamedTuple):
    """A stretch of an axis: a bar's part, an interval, or a band behind a plot."""

    low: float
    high: float
    text: str = ""
    paint: str = ""


class Rule(NamedTuple):
    value: float
    text: str


@dataclass(frozen=True)
class Bar:
    label: str
    text: str
    parts: Sequence[Span]
    number: int | None = None
    verdict: str = ""
    failed: bool = False
    total: float | None = None  # the median that `interval` belongs to
    interval: Span | None = None
    part_intervals: Sequence[Span] = ()


@dataclass(frozen=True)
class Bars:
    title: str
    bars: Sequence[Bar]
    scale: Scale
    limit: Rule | None = None


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    text: str
    paint: str
    label: str = ""
    interval: Span | None = None  # along y
    failed: bool = False
    side: str = ""  # of its label, where that is fixed


@dataclass(frozen=True)
class Line:
    corners: Sequence[tuple[float, float]]
    paint: str
    filled: bool = False


@dataclass(frozen=True)
class Plot:
    title: str
    x_title: str
    y_title: str
    x: Scale
    y: Scale
    points: Sequence[Point] = ()
    lines: Sequence[Line] = ()
    rules: Sequence[Rule] = ()
    bands: Sequence[Span] = ()
    key: Sequence[tuple[str, str]] = ()  # what the points' labels stand for

    def path(self, line: Line) -> str:
        return " ".join(f"{self.x.at(x)},{100 - self.y.at(y):.2f}" for x, y in line.corners)

    def sides(self) -> list[str]:
        """For each point, where its label covers nothing else. Empty if there is no such place."""
        if len(self.points) > _MOST_LABELLED:
            return [""] * len(self.points)
        centres = [(self.x.at(point.x), self.y.at(point.y)) for point in self.points]
        taken, sides = list(centres), []
        for point, (x, y) in zip(self.points, centres, strict=True):
            free = (
                (x + right, y + up, side)
                for right, up, side in _PLACES
                if point.label and all(abs(x + right - a) > 4 or abs(y + up - b) > 5.5 for a, b in taken)
            )
            at_x, at_y, side = next(free, (x, y, ""))
            taken.append((at_x, at_y))
            sides.append(point.side or side)
        return sides


@dataclass(frozen=True)
class Figure:
    title: str
    caption: str
    legend: Sequence[Key] = ()
    bars: Sequence[Bars] = ()
    plots: Sequence[Plot] = ()
    across: int = 2  # plots side by side
    titles_span: bool = False  # plots with the same title share it
    estimated: bool = False


def stacked(parts: Sequence[tuple[float, str, str]]) -> list[Span]:
    """From each part's size, text and paint."""
    spans: list[Span] = []
    for length, text, paint in parts:
        start = spans[-1].high if spans else 0.0
        spans.append(Span(start, start + length, text, paint))
    return spans


def left_out(shown: int, count: int, what: str) -> str:
    """The end of a caption."""
    return f" Only the first {shown} of {count:,} {what} are drawn." * (count > shown)
