"""The tables of `graph`."""

import re
from collections.abc import Iterator, Sequence

from rich.console import Console

from stepbench.core.graphed import Graph, GraphTensor
from stepbench.core.numbers import figure, size
from stepbench.core.results import PHASES, Row
from stepbench.report.estimates import print_at_peak
from stepbench.report.labels import Labels, groups, with_margin
from stepbench.report.notes import left_out, notes
from stepbench.report.tables import Column, plain, print_notes, print_table, print_trimmed

_ACTIVATIONS_SHOWN = 8
_BARS = "▁▂▃▄▅▆▇█"
_PLAIN_BARS = "_.:-=+*#"
_TIMELINE_WIDTH = 60


def print_graphs(rows: Sequence[Row], labels: Labels, number: Column[Row], console: Console) -> None:
    main: list[Column[Row]] = [
        number,
        Column("variant", labels.variant, "left"),
        Column("nodes", lambda row: f"{len(row.graph.nodes):,}" if row.graph else ""),
        Column("predicted", lambda row: size(row.graph.peak_bytes) if row.graph else ""),
        Column("measured", lambda row: size(row.memory.peak_bytes)),
        Column("nodes' ms", lambda row: figure(row.graph.time_ms) if row.graph else ""),
        Column("step ms", lambda row: with_margin(row.step_ms) if row.step_ms else ""),
        Column("status", lambda row: "" if row.status == "ok" else row.status, "left"),
    ]
    print_table(console, main, groups(rows), labels.group)
    traced = [(row, row.graph) for row in rows if row.graph]
    if traced:
        print_at_peak(
            console, number, [row for row, _ in traced], lambda row: row.graph.at_peak if row.graph else None
        )
    for row, graph in traced:
        console.print()
        console.print(plain(f"{labels.number(row.id)}  {labels.whole(row)}", "bold"))
        bars = _BARS if console.encoding.startswith("utf") else _PLAIN_BARS
        print_trimmed(console, plain("\n".join(_summary(graph, bars))))
        _print_activations(graph, console)
    print_notes(console, notes(rows, labels, _row_notes))
    if traced and not traced[0][1].code_file:
        console.print()
        console.print(
            plain("--out FILE.json saves every node, tensor and the timeline, and the graph as code.")
        )


def _summary(graph: Graph, bars: str) -> Iterator[str]:
    times = {phase: sum(node.time_ms or 0 for node in graph.nodes if node.phase == phase) for phase in PHASES}
    yield "time    " + ", ".join(f"{phase} {figure(ms)} ms" for phase, ms in times.items() if ms)
    count, width = len(graph.timeline), min(_TIMELINE_WIDTH, len(graph.timeline))
    highs = (max(graph.timeline[count * at // width : count * (at + 1) // width]) for at in range(width))
    yield "memory  " + "".join(bars[(len(bars) * high - 1) // graph.peak_bytes] for high in highs)
    peak = graph.nodes[graph.peak_at]
    yield f"peak    {peak.phase}, {peak.name}" + (f" in {peak.module}" if peak.module else "")


def _print_activations(graph: Graph, console: Console) -> None:
    """By bytes times idle time. The same tensor of every layer makes one line."""
    alike: dict[tuple[str, str, str], list[GraphTensor]] = {}
    for one in graph.tensors:
        if one.idle_ms is not None:
            module = re.sub(r"(?<![^.])\d+(?![^.])", "*", one.module or "")
            operator = re.sub(r"(_\d+)+$", "", one.name)
            alike.setdefault((module, operator, f"{one.dtype}{one.shape}"), []).append(one)
    ranked = sorted(alike, key=lambda key: -sum(one.size_bytes * (one.idle_ms or 0) for one in alike[key]))
    columns: list[Column[tuple[str, str, str]]] = [
        Column("costliest activations", lambda key: f"{key[0]} {key[1]}", "left"),
        Column("count", lambda key: str(len(alike[key]))),
        Column("in all", lambda key: size(sum(one.size_bytes for one in alike[key]))),
        Column("idle ms", lambda key: figure(sum(one.idle_ms or 0 for one in alike[key]) / len(alike[key]))),
    ]
    if ranked:
        console.print()
        print_table(console, columns, [ranked[:_ACTIVATIONS_SHOWN]])


def _row_notes(row: Row, labels: Labels) -> Iterator[str]:
    graph = row.graph
    assert graph
    if graph.budget_bytes is not None:
        count = sum(node.role == "recompute" and node.made_bytes > 0 for node in graph.nodes)
        means = [
            any(node.operator.endswith("backward_data.out") for node in graph.nodes)
            and "the loss's gradient is written in place",
            count and f"{count:,} operators run again, which adds {figure(graph.recomputed_ms)} ms",
            graph.early_update and "weights are updated during the backward pass",
            graph.offloaded_bytes and f"{size(graph.offloaded_bytes)} wait in host memory",
        ]
        done = "; ".join(text for text in means if isinstance(text, str))
        yield (
            f"down from {size(graph.plain_peak_bytes)}: {done}."
            if done
            else "it is within the budget as it is."
        )
    if graph.code_file:
        yield f"the code is in {graph.code_file}."
    yield from left_out(row)
    yield from (f"warning: {warning}" for warning in row.warnings)
