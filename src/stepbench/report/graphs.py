"""The tables of `graph`."""

import re
from collections.abc import Iterator, Sequence

from stepbench.core.graphed import Graph, GraphTensor
from stepbench.core.module_names import fold_layers
from stepbench.core.numbers import figure, size
from stepbench.core.results import PHASES, Results, Row
from stepbench.report.document import (
    Block,
    Column,
    Document,
    Notes,
    Paragraph,
    Sparkline,
    Table,
    number_column,
)
from stepbench.report.estimates import at_peak_table
from stepbench.report.labels import Labels, groups, machine, with_margin
from stepbench.report.notes import left_out, notes

_ACTIVATIONS_SHOWN = 8
_TIMELINE_WIDTH = 60
_IN_PLACE = ("softmax_backward_data.out", "loss_backward.grad_input")


def graph_document(results: Results) -> Document:
    rows, labels = results.rows, Labels(results.rows)
    number = number_column(labels)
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
    traced = [(row, row.graph) for row in rows if row.graph]
    blocks: list[Block] = [
        Table(main, groups(rows), labels.group, topic="Results", leading=True),
        at_peak_table(
            number, [row for row, _ in traced], lambda row: row.graph.at_peak if row.graph else None
        ),
    ]
    for row, graph in traced:
        title = f"{labels.number(row.id)}  {labels.whole(row)}"
        blocks += [Notes(list(_overview(graph)), "left", title=title), _activations(graph)]
    blocks.append(Notes(notes(rows, labels, _row_notes), topic="Notes", leading=True))
    if traced and not traced[0][1].code_file:
        blocks.append(
            Paragraph("--out FILE.json saves every node, tensor and the timeline, and the graph as code.")
        )
    heading = [machine(results), labels.shared(rows)]
    return Document(rows, labels, heading, blocks, summary=_summary(traced, labels))


def _summary(traced: Sequence[tuple[Row, Graph]], labels: Labels) -> str:
    failed = " of those that passed the check" * any(row.failed_check for row, _ in traced)
    if not (traced := [pair for pair in traced if not pair[0].failed_check]):
        return "No row was traced and passed the check." if failed else "No row could be traced."
    if len(groups([row for row, _ in traced])) > 1:
        least, most = (size(end(graph.peak_bytes for _, graph in traced)) for end in (min, max))
        return f"Over {len(traced):,} traced steps{failed}, the predicted peak runs from {least} to {most}."
    row, graph = min(traced, key=lambda pair: pair[1].peak_bytes)
    who = "The step peaks at"
    if len(labels) > 1:
        who = f"Row {labels.number(row.id)} ({labels.variant(row)}) has the lowest predicted peak{failed}:"
    peak = f"{size(graph.peak_bytes)}{' by prediction' * (len(labels) == 1)}"
    measured = f" ({size(row.memory.peak_bytes)} measured)" if row.memory.peak_bytes else ""
    budget = f" Without its budget it would be {size(graph.plain_peak_bytes)}."
    phase = graph.nodes[graph.peak_at].phase
    return f"{who} {peak}{measured}, in the {phase} phase." + budget * (
        graph.plain_peak_bytes > graph.peak_bytes
    )


def highs(timeline: Sequence[int], most: int) -> list[int]:
    """The timeline in fewer points, with no peak lost."""
    count, width = len(timeline), min(most, len(timeline))
    return [max(timeline[count * at // width : count * (at + 1) // width]) for at in range(width)]


def _overview(graph: Graph) -> Iterator[tuple[str, str]]:
    times = {phase: sum(node.time_ms or 0 for node in graph.nodes if node.phase == phase) for phase in PHASES}
    yield "time", ", ".join(f"{phase} {figure(ms)} ms" for phase, ms in times.items() if ms)
    bars = Sparkline.BARS
    levels = ((len(bars) * high - 1) // graph.peak_bytes for high in highs(graph.timeline, _TIMELINE_WIDTH))
    yield "memory", Sparkline("".join(bars[level] for level in levels))
    peak = graph.nodes[graph.peak_at]
    yield "peak", f"{peak.phase}, {peak.name}" + (f" in {peak.module}" if peak.module else "")


def _activations(graph: Graph) -> Table:
    """By bytes times idle time. The same tensor of every layer makes one line."""
    alike: dict[tuple[str, str, str], list[GraphTensor]] = {}
    for one in graph.tensors:
        if one.idle_ms is not None:
            module = fold_layers(one.module or "")
            operator = re.sub(r"(_\d+)+$", "", one.name)
            alike.setdefault((module, operator, f"{one.dtype}{one.shape}"), []).append(one)
    ranked = sorted(alike, key=lambda key: -sum(one.size_bytes * (one.idle_ms or 0) for one in alike[key]))
    columns: list[Column[tuple[str, str, str]]] = [
        Column("costliest activations", lambda key: f"{key[0]} {key[1]}", "left"),
        Column("count", lambda key: str(len(alike[key]))),
        Column("in all", lambda key: size(sum(one.size_bytes for one in alike[key]))),
        Column("idle ms", lambda key: figure(sum(one.idle_ms or 0 for one in alike[key]) / len(alike[key]))),
    ]
    return Table(columns, [ranked[:_ACTIVATIONS_SHOWN]])


def _row_notes(row: Row, labels: Labels) -> Iterator[str]:
    graph = row.graph
    assert graph
    if graph.budget_bytes is not None:
        count = sum(node.role == "recompute" and node.made_bytes > 0 for node in graph.nodes)
        means = [
            any(node.operator.endswith(_IN_PLACE) for node in graph.nodes)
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
