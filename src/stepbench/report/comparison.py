"""The tables of `run` and `optim`."""

from collections.abc import Callable, Sequence

from stepbench.core.numbers import figure, size
from stepbench.core.results import Results, Row
from stepbench.report.conclusion import conclusion
from stepbench.report.document import Block, Column, Document, Notes, Table, number_column
from stepbench.report.labels import (
    Labels,
    baselines,
    count,
    groups,
    machine,
    ratio,
    verdict,
    with_interval,
    with_margin,
)
from stepbench.report.notes import notes
from stepbench.report.ranks import rank_table


def comparison_document(results: Results) -> Document:
    rows, labels = results.rows, Labels(results.rows)
    number, compared_with = number_column(labels), baselines(rows)
    main: list[Column[Row]] = [
        number,
        Column("variant", labels.variant, "left"),
        Column("step ms", lambda row: with_margin(row.step_ms) if row.step_ms else ""),
        Column("peak", lambda row: size(row.memory.peak_bytes)),
        Column(
            "speedup (95%)", lambda row: with_interval(row.versus_baseline) if row.versus_baseline else ""
        ),
        Column("verdict", lambda row: verdict(row, compared_with), "left"),
    ]
    measured = [row for row in rows if row.status == "ok"]
    details = _OPTIMIZER_DETAILS if results.command == "optim" else _details(measured)
    blocks: list[Block] = [
        Table(main, groups(rows), labels.group, topic="Results", leading=True),
        Table([number, *details], [measured], topic="Details"),
        rank_table(measured, number),
        Notes(notes(rows, labels), topic="Notes", leading=True),
    ]
    if results.geometric_means:
        blocks.append(_means(results, labels))
    heading = [machine(results), labels.shared(rows)]
    return Document(rows, labels, heading, blocks, conclusion(rows, results.geometric_means))


def _means(results: Results, labels: Labels) -> Table:
    means = {mean.rows[0]: mean for mean in results.geometric_means}
    used, models = len(results.geometric_means[0].rows), len({row.model for row in results.rows})
    which = (
        f"{used} models" if used == models else f"the {used} of {models} models on which all of these passed"
    )
    columns: list[Column[Row]] = [
        Column("variant", labels.variant, "left"),
        Column("step ms", lambda row: figure(means[row.id].step_ms)),
        Column("speedup (95%)", lambda row: with_interval(means[row.id])),
        Column("verdict", lambda row: means[row.id].verdict if means[row.id].speedup else "", "left"),
    ]
    rows = [row for row in results.rows if row.id in means]
    return Table(columns, [rows], title=f"Geometric mean over {which}", leading=True)


def _phase(phase: str) -> Callable[[Row], str]:
    def cell(row: Row) -> str:
        timing = getattr(row, f"{phase}_ms")
        if timing is None:
            return ""
        speedup = row.versus_baseline.phases.get(phase) if row.versus_baseline else None
        # A ratio is shown only where its interval supports it.
        real = speedup and speedup.speedup and speedup.verdict in ("faster", "slower")
        return figure(timing.median) + (
            f" {ratio(speedup.speedup)}×" if speedup and speedup.speedup and real else ""
        )

    return cell


def _saved(row: Row) -> str:
    saved = row.versus_baseline.memory_saved if row.versus_baseline else None
    return "" if saved is None else f"{round(saved * 100)}%"


def _details(rows: Sequence[Row]) -> list[Column[Row]]:
    unit = "tokens" if all(row.tokens_per_s for row in rows) else "samples"
    return [
        Column("forward ms", _phase("forward"), "left", numeric=True),
        Column("backward ms", _phase("backward"), "left", numeric=True),
        Column("optim ms", _phase("optimizer"), "left", numeric=True),
        Column(f"{unit}/s", lambda row: count(rate) if (rate := getattr(row, f"{unit}_per_s")) else ""),
        Column("MFU", lambda row: f"{row.mfu:.0%}" if row.mfu else ""),
        Column("saved", _saved),
        Column("kernel", lambda row: row.observed.get("attention_kernel") or "", "left"),
        _CHECK,
    ]


_CHECK = Column[Row]("check", lambda row: "" if row.check.verdict == "skipped" else row.check.verdict, "left")
_OPTIMIZER_DETAILS: list[Column[Row]] = [
    Column("tensors", lambda row: str(row.observed.get("tensors", ""))),
    Column("state", lambda row: size(row.memory.by_kind.get("optimizer_state"))),
    Column("temporary", lambda row: size(row.memory.by_kind.get("temporaries"))),
    Column("kernels", lambda row: f"{row.kernel_launches:,}" if row.kernel_launches else ""),
    Column("GB/s", lambda row: figure(row.gb_per_s) if row.gb_per_s else ""),
    Column("of copy", lambda row: f"{row.share_of_copy_rate:.0%}" if row.share_of_copy_rate else ""),
    _CHECK,
]
