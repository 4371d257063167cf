"""The report of `watch`."""

import dataclasses
from collections.abc import Iterator

from stepbench.base.numbers import format_number, size
from stepbench.commands.watch import sentences as words
from stepbench.commands.watch.boost_advice import boost_advice
from stepbench.commands.watch.figures import watch_figures
from stepbench.commands.watch.ranks_view import ranks_document
from stepbench.commands.watch.remedies import remedies
from stepbench.report.document import Column, Document, Notes, Table
from stepbench.report.labels import Labels, machine, timing_interval
from stepbench.results.results import Results
from stepbench.results.row import Row, Timing
from stepbench.results.watch import Watch
from stepbench.spec.watch_protocol import STEP_PHASES


def watch_document(results: Results) -> Document:
    """The document for one process, or for the ranks of a distributed script."""
    has_ranks = any("rank" in row.observed for row in results.rows)
    document = ranks_document(results) if has_ranks else _process_document(results)
    blocks = [*document.blocks, *boost_advice(results)]
    # The conclusion and the notes already tell of failures, rank by rank.
    return dataclasses.replace(document, blocks=blocks, draw=watch_figures, may_fail=[])


def _process_document(results: Results) -> Document:
    """Build the report for a single process: its time by phase, its memory, and advice."""
    (row,), heading = results.rows, [machine(results)]
    warnings = [("warning", text) for text in row.warnings]
    if row.status == "ok" and (watch := row.watch):
        phases = STEP_PHASES if watch.has_phases() else ()
        blocks = [
            Table(_columns(row, watch), [[*phases, "step"]], topic="Phases", leading=True),
            Notes([*_notes(row, watch), *warnings]),
        ]
        conclusion = " ".join(_conclusion(row, watch))
    else:
        times = ", ".join(map(format_number, (row.warmup_ms or [])[:10]))
        blocks = [Notes([("warm-up", f"{times} ms"), *warnings] if times else warnings, topic="Notes")]
        conclusion = f"Nothing was measured: {row.reason}"
    return Document([row], Labels([row]), heading, blocks, conclusion, title=words.title(row))


def _columns(row: Row, watch: Watch) -> list[Column[str]]:
    means = {**watch.mean_ms, "step": watch.mean_step_ms}

    timings: dict[str, Timing | None] = {phase: getattr(row, f"{phase}_ms") for phase in means}
    return [
        Column("phase", str, "left"),
        Column("median ms", lambda phase: format_number(ms.median) if (ms := timings[phase]) else "not seen"),
        Column("95% interval", lambda phase: timing_interval(timings[phase])),
        Column("mean ms", lambda phase: "" if (mean := means[phase]) is None else format_number(mean)),
        Column(
            "share", lambda phase: "" if (share := watch.shares.get(phase)) is None else words.percent(share)
        ),
    ]


def _notes(row: Row, watch: Watch) -> Iterator[tuple[str, str]]:
    yield "steps", words.steps(row, watch)
    yield from words.work_notes(row, watch)
    yield from words.phase_notes(watch)
    yield from words.overhead_notes(watch)
    if watch.evaluation_ms:
        yield "evaluation", f"{words.duration_text(watch.evaluation_ms)} in total, not counted in any step."
    yield "memory", _peak(row, watch)
    for name, growth in (("GPU memory", watch.gpu_growth), ("host memory", watch.host_growth)):
        if growth:
            yield name, words.growth_text(growth)


def _peak(row: Row, watch: Watch) -> str:
    memory = row.memory
    if memory.peak_bytes is None:
        return f"peak {size(memory.process_bytes)} resident, for the whole process."
    higher = watch.peak_with_evaluation_bytes
    with_evaluation = f" ({size(higher)} with evaluation)" if higher else ""
    reserved = size(memory.reserved_bytes)
    return f"peak {size(memory.peak_bytes)} of tensors{with_evaluation}, {reserved} reserved."


def _conclusion(row: Row, watch: Watch) -> Iterator[str]:
    step = f"A step takes {format_number(watch.mean_step_ms or 0)} ms on average"
    yield f"{step}: {words.largest_shares(watch)}." if watch.has_phases() else f"{step}."
    yield from words.remarks(row, watch)
    yield from remedies(row, watch)
