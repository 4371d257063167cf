"""The document that compares rows with their baselines, as `run` and `optim` show them."""

from collections.abc import Callable, Sequence

from stepbench.base.numbers import format_number
from stepbench.report.columns import CHECK, PEAK, SCRIPT_RAM, SPEEDUP, STEP_MS, number_column, saved_cell
from stepbench.report.conclusion import conclusion
from stepbench.report.document import Block, Column, Document, Notes, Table
from stepbench.report.labels import Labels, baselines, count, groups, machine, ratio, verdict, with_interval
from stepbench.report.notes import general_caveats, notes
from stepbench.report.ranks import rank_table
from stepbench.results.results import Results
from stepbench.results.row import Row


def comparison_document(results: Results, details: Sequence[Column[Row]] = ()) -> Document:
    """Tabulate the rows' times and speedups. `details` replaces the columns of the second table."""
    rows, labels = results.rows, Labels(results.rows)
    number, compared_with = number_column(labels), baselines(rows)
    main: list[Column[Row]] = [
        number,
        Column("variant", labels.variant, "left"),
        STEP_MS,
        PEAK,
        SCRIPT_RAM,
        SPEEDUP,
        Column("verdict", lambda row: verdict(row, compared_with), "left"),
    ]
    measured = [row for row in rows if row.status == "ok"]
    blocks: list[Block] = [
        Table(main, groups(rows), labels.group, topic="Results", leading=True),
        Table([number, *(details or _details(measured))], [measured], topic="Details"),
        rank_table(measured, number),
        Notes(notes(rows, labels), topic="Notes", leading=True),
    ]
    if results.geometric_means:
        blocks.append(_means(results, labels))
    heading = [machine(results), labels.shared(rows)]
    verdicts, footnote = conclusion(rows, results.geometric_means), " ".join(general_caveats(results))
    return Document(rows, labels, heading, blocks, verdicts, footnote=footnote)


def _means(results: Results, labels: Labels) -> Table:
    """Return the table of geometric means over the models."""
    means = {mean.rows[0]: mean for mean in results.geometric_means}
    used, models = len(results.geometric_means[0].rows), len({row.model for row in results.rows})
    which = f"{used} models" if used == models else f"the {used} of {models} models where all variants passed"
    columns: list[Column[Row]] = [
        Column("variant", labels.variant, "left"),
        Column("step ms", lambda row: format_number(means[row.id].step_ms)),
        Column("speedup (95%)", lambda row: with_interval(means[row.id])),
        Column("verdict", lambda row: means[row.id].verdict if means[row.id].speedup else "", "left"),
    ]
    rows = [row for row in results.rows if row.id in means]
    return Table(columns, [rows], title=f"Geometric mean over {which}", leading=True)


def _phase(phase: str) -> Callable[[Row], str]:
    """Return a cell function for one phase: its time, and its speedup if that is significant."""

    def cell(row: Row) -> str:
        timing = getattr(row, f"{phase}_ms")
        if timing is None:
            return ""
        speedup = row.versus_baseline.phases.get(phase) if row.versus_baseline else None
        # A ratio is shown only where its interval supports it.
        if speedup and speedup.speedup and speedup.verdict in ("faster", "slower"):
            return f"{format_number(timing.median)} {ratio(speedup.speedup)}×"
        return format_number(timing.median)

    return cell


def _details(rows: Sequence[Row]) -> list[Column[Row]]:
    """Return the default columns of the second table."""
    unit = "tokens" if all(row.tokens_per_s for row in rows) else "samples"
    return [
        Column("data ms", _phase("data"), "left", numeric=True),
        Column("forward ms", _phase("forward"), "left", numeric=True),
        Column("backward ms", _phase("backward"), "left", numeric=True),
        Column("optim ms", _phase("optimizer"), "left", numeric=True),
        Column("other ms", _phase("other"), "left", numeric=True),
        Column(f"{unit}/s", lambda row: count(rate) if (rate := getattr(row, f"{unit}_per_s")) else ""),
        Column("padding", lambda row: f"{row.observed['padding']:.0%}" if "padding" in row.observed else ""),
        Column("MFU", lambda row: f"{row.mfu:.0%}" if row.mfu else ""),
        Column("saved", lambda row: saved_cell(row.versus_baseline)),
        Column("kernel", lambda row: row.observed.get("attention_kernel") or "", "left"),
        CHECK,
    ]
