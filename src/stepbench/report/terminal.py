"""Results in a terminal."""

from collections.abc import Callable, Sequence

from rich.console import Console

from stepbench.core.numbers import figure, size
from stepbench.core.results import Results, Row
from stepbench.core.tuned import Tuning
from stepbench.report.conclusion import conclusion
from stepbench.report.estimates import print_estimates
from stepbench.report.graphs import print_graphs
from stepbench.report.labels import Labels, count, groups, ratio, with_interval, with_margin
from stepbench.report.notes import notes
from stepbench.report.profiles import print_profile
from stepbench.report.ranks import print_ranks
from stepbench.report.tables import Column, plain, print_notes, print_table, print_trimmed
from stepbench.report.tuning import print_space, print_tuning
from stepbench.report.watch import print_watch


def print_results(results: Results, console: Console) -> None:
    if results.command == "estimate":
        print_estimates(results, console)
        return
    if results.command == "watch":
        print_watch(results, console)
        return
    if results.tuning:
        print_tuning(results, console)
        return
    rows = results.rows
    labels = Labels(rows)
    number = Column[Row]("#", lambda row: str(labels.number(row.id)))
    console.print(plain(_heading(results, labels)))
    console.print()
    if results.command == "graph":
        print_graphs(rows, labels, number, console)
        return
    if results.command == "profile":
        print_profile(rows[0], labels, console)
        return
    main: list[Column[Row]] = [
        number,
        Column("variant", labels.variant, "left"),
        Column("step ms", lambda row: with_margin(row.step_ms) if row.step_ms else ""),
        Column("peak", lambda row: size(row.memory.peak_bytes)),
        Column(
            "speedup (95%)", lambda row: with_interval(row.versus_baseline) if row.versus_baseline else ""
        ),
        Column("verdict", lambda row: _verdict(row, rows), "left"),
    ]
    print_table(console, main, groups(rows), labels.group)
    if measured := [row for row in rows if row.status == "ok"]:
        console.print()
        details = _OPTIMIZER_DETAILS if results.command == "optim" else _details(measured)
        print_table(console, [number, *details], [measured])
        print_ranks(measured, number, console)
    print_notes(console, notes(rows, labels))
    if results.geometric_means:
        _print_means(results, labels, console)
    console.print()
    print_trimmed(console, plain(conclusion(rows, results.geometric_means), "bold"))


def _print_means(results: Results, labels: Labels, console: Console) -> None:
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
    console.print()
    console.print(plain(f"Geometric mean over {which}", "bold"))
    print_table(console, columns, [[row for row in results.rows if row.id in means]])


def print_plan(rows: Sequence[Row], console: Console, tuning: Tuning | None = None) -> None:
    if tuning:
        print_space(tuning, console)
        return
    labels = Labels(rows)
    runs = sum(row.status == "ok" for row in rows)
    console.print(plain(f"{runs} row{'s' * (runs != 1)} would run: {labels.shared(rows)}".rstrip(": ")))
    columns: list[Column[Row]] = [
        Column("#", lambda row: str(labels.number(row.id))),
        Column("variant", labels.variant, "left"),
        Column("id", lambda row: row.id, "left"),
    ]
    print_table(console, columns, groups(rows), labels.group)
    print_notes(console, notes([row for row in rows if row.status != "ok"], labels))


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


def _details(rows: Sequence[Row]) -> list[Column[Row]]:
    unit = "tokens" if all(row.tokens_per_s for row in rows) else "samples"
    return [
        Column("forward ms", _phase("forward"), "left"),
        Column("backward ms", _phase("backward"), "left"),
        Column("optim ms", _phase("optimizer"), "left"),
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
