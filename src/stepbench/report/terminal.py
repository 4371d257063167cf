"""Tables for a terminal of 80 columns."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stepbench.core.results import Results, Row
from stepbench.report.conclusion import conclusion
from stepbench.report.labels import (
    Labels,
    count,
    figure,
    groups,
    printable,
    ratio,
    size,
    with_interval,
    with_margin,
)
from stepbench.report.notes import notes

_STYLES = {
    "faster": "green",
    "slower": "red",
    "unclear": "yellow",
    "mismatch": "bold red",
    "non-finite": "bold red",
}
_NARROWEST_LABEL = 14


class _Column(NamedTuple):
    header: str
    cell: Callable[[Row], str]
    justify: Literal["left", "right"] = "right"


def plain(text: str, style: str = "") -> Text:
    """Never read as markup."""
    return Text(printable(text), style=style)


def print_results(results: Results, console: Console) -> None:
    rows = results.rows
    labels = Labels(rows)
    number = _Column("#", lambda row: str(labels.number(row.id)))
    console.print(plain(_heading(results, labels)))
    console.print()
    main = [
        number,
        _Column("variant", labels.variant, "left"),
        _Column("step ms", lambda row: with_margin(row.step_ms) if row.step_ms else ""),
        _Column("peak", lambda row: size(row.memory.peak_bytes)),
        _Column(
            "speedup (95%)", lambda row: with_interval(row.versus_baseline) if row.versus_baseline else ""
        ),
        _Column("verdict", lambda row: _verdict(row, rows), "left"),
    ]
    _print_table(console, main, groups(rows), labels.group)
    if measured := [row for row in rows if row.status == "ok"]:
        console.print()
        details = _OPTIMIZER_DETAILS if results.command == "optim" else _details(measured)
        _print_table(console, [number, *details], [measured])
    _print_notes(rows, labels, console)
    if results.geometric_means:
        _print_means(results, labels, console)
    console.print()
    _print_trimmed(console, plain(conclusion(rows, results.geometric_means), "bold"))


def _print_means(results: Results, labels: Labels, console: Console) -> None:
    means = {mean.rows[0]: mean for mean in results.geometric_means}
    used, models = len(results.geometric_means[0].rows), len({row.model for row in results.rows})
    which = (
        f"{used} models" if used == models else f"the {used} of {models} models on which all of these passed"
    )
    columns = [
        _Column("variant", labels.variant, "left"),
        _Column("step ms", lambda row: figure(means[row.id].step_ms)),
        _Column("speedup (95%)", lambda row: with_interval(means[row.id])),
        _Column("verdict", lambda row: means[row.id].verdict if means[row.id].speedup else "", "left"),
    ]
    console.print()
    console.print(plain(f"Geometric mean over {which}", "bold"))
    _print_table(console, columns, [[row for row in results.rows if row.id in means]])


def print_plan(rows: Sequence[Row], console: Console) -> None:
    labels = Labels(rows)
    runs = sum(row.status == "ok" for row in rows)
    console.print(plain(f"{runs} row{'s' * (runs != 1)} would run: {labels.shared(rows)}".rstrip(": ")))
    columns = [
        _Column("#", lambda row: str(labels.number(row.id))),
        _Column("variant", labels.variant, "left"),
        _Column("id", lambda row: row.id, "left"),
    ]
    _print_table(console, columns, groups(rows), labels.group)
    _print_notes([row for row in rows if row.status != "ok"], labels, console)


def _print_notes(rows: Sequence[Row], labels: Labels, console: Console) -> None:
    if found := notes(rows, labels):
        console.print()
        grid = Table.grid(padding=(0, 2))
        grid.add_column(justify="right", max_width=16)
        grid.add_column(overflow="fold")
        for numbers, text in found:
            grid.add_row(numbers, plain(text))
        _print_trimmed(console, grid)


def _heading(results: Results, labels: Labels) -> str:
    environment = results.environment
    where = f"{environment.get('device_name')}, torch {environment.get('torch')}"
    if rate := environment.get("copy_gb_per_s"):
        where += f", copying at {figure(rate)} GB/s"
    return "\n".join(filter(None, [where, labels.shared(results.rows)]))


def _verdict(row: Row, rows: Sequence[Row]) -> str:
    if row.status != "ok":
        return row.status
    if row.failed_check:
        return row.check.verdict
    if row.versus_baseline:
        return row.versus_baseline.verdict
    compared = any(other.versus_baseline and other.versus_baseline.baseline == row.id for other in rows)
    return "baseline" if compared else ""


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


def _details(rows: Sequence[Row]) -> list[_Column]:
    unit = "tokens" if all(row.tokens_per_s for row in rows) else "samples"
    return [
        _Column("forward ms", _phase("forward"), "left"),
        _Column("backward ms", _phase("backward"), "left"),
        _Column("optim ms", _phase("optimizer"), "left"),
        _Column(f"{unit}/s", lambda row: count(rate) if (rate := getattr(row, f"{unit}_per_s")) else ""),
        _Column("MFU", lambda row: f"{row.mfu:.0%}" if row.mfu else ""),
        _Column("saved", _saved),
        _Column("kernel", lambda row: row.observed.get("attention_kernel") or "", "left"),
        _CHECK,
    ]


_CHECK = _Column("check", lambda row: "" if row.check.verdict == "skipped" else row.check.verdict, "left")
_OPTIMIZER_DETAILS = [
    _Column("tensors", lambda row: str(row.observed.get("tensors", ""))),
    _Column("state", lambda row: size(row.memory.by_kind.get("optimizer_state"))),
    _Column("temporary", lambda row: size(row.memory.by_kind.get("temporaries"))),
    _Column("kernels", lambda row: f"{row.kernel_launches:,}" if row.kernel_launches else ""),
    _Column("GB/s", lambda row: figure(row.gb_per_s) if row.gb_per_s else ""),
    _Column("of copy", lambda row: f"{row.share_of_copy_rate:.0%}" if row.share_of_copy_rate else ""),
    _CHECK,
]


def _print_table(
    console: Console,
    columns: Sequence[_Column],
    sections: Sequence[Sequence[Row]],
    title: Callable[[Row], str] | None = None,
) -> None:
    """Empty columns are left out. Figures are never cut: the widest left-aligned column wraps."""
    rows = [row for section in sections for row in section]
    cells = {column: {row.id: printable(column.cell(row)) for row in rows} for column in columns}
    widths = {
        column: max(map(cell_len, [column.header, *texts.values()]))
        for column, texts in cells.items()
        if any(texts.values())
    }
    wrapping = max(
        (column for column in widths if column.justify == "left"), key=widths.__getitem__, default=None
    )
    excess = sum(widths.values()) + 2 * (len(widths) - 1) - console.width
    gap = 2
    if excess > 0 and wrapping:
        gap, excess = 1, excess - (len(widths) - 1)
        widths[wrapping] = max(min(widths[wrapping], _NARROWEST_LABEL), widths[wrapping] - max(excess, 0))

    def lines(entries: Sequence[Sequence[Text]]) -> None:
        grid = Table.grid(padding=(0, gap))
        for column, width in widths.items():
            grid.add_column(justify=column.justify, width=width, overflow="fold")
        for entry in entries:
            grid.add_row(*entry)
        _print_trimmed(console, grid)

    lines([[Text(column.header, style="dim") for column in widths]])
    for section in sections:
        if title:
            console.print(plain(title(section[0]), "bold"))
        texts = [[cells[column][row.id] for column in widths] for row in section]
        lines([[Text(text, style=_STYLES.get(text, "")) for text in line] for line in texts])


def _print_trimmed(console: Console, content: Table | Text) -> None:
    """Without the spaces that pad each line, which get in the way when output is pasted."""
    for segments in console.render_lines(content, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)
