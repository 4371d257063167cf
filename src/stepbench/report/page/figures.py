"""Which figures each command's results get."""

from collections.abc import Iterator

from stepbench.core.results import Results
from stepbench.report.document import Document
from stepbench.report.page.bar_figures import peak_figure, phase_figure, sections_of
from stepbench.report.page.charts import Figure
from stepbench.report.page.curves import curve_figures
from stepbench.report.page.timelines import memory_timelines, watch_figures
from stepbench.report.page.tradeoff import tradeoff_figure, trials_figure
from stepbench.report.tuning import set_up_names


def figures_of(results: Results, document: Document) -> list[Figure]:
    return [one for one in _figures(results, document) if one.bars or one.plots] if document.rows else []


def _figures(results: Results, document: Document) -> Iterator[Figure]:
    labels, rows = document.labels, [row for row in document.rows if row.status == "ok"]
    if tuning := results.tuning:
        name = set_up_names(results)
        if proven := [row for row in tuning.final if row.step_ms]:
            yield phase_figure(proven, [("In the proof", proven, name)], labels)
        yield trials_figure(rows, labels, tuning, results.best, name)
    elif results.command == "watch":
        yield from watch_figures(rows)
    elif results.command == "estimate":
        capacity = results.environment.get("device_bytes")
        if split := [row for row in rows if row.memory.at_peak]:
            yield peak_figure(split, labels, capacity)
        yield from curve_figures(rows, labels, capacity)
    else:
        if traced := [row for row in rows if row.graph]:
            yield memory_timelines(traced, labels)
            yield peak_figure(traced, labels, None)
        timed = [row for row in rows if row.step_ms]
        if not traced:
            yield phase_figure(timed, sections_of(timed, labels), labels)
        yield tradeoff_figure(timed, labels)
        yield from curve_figures(timed, labels, None)
