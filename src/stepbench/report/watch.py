"""The steps of a watched script."""

from collections.abc import Iterator

from stepbench.core.numbers import figure, size
from stepbench.core.results import Results, Row, Timing
from stepbench.core.watch_protocol import STEP_PHASES
from stepbench.core.watched import Watch
from stepbench.report import watch_words as words
from stepbench.report.document import Column, Document, Notes, Table
from stepbench.report.labels import Labels, machine
from stepbench.report.watch_ranks import ranks_document


def watch_document(results: Results) -> Document:
    if any("rank" in row.observed for row in results.rows):
        return ranks_document(results)
    (row,), heading = results.rows, [machine(results)]
    warnings = [("warning", text) for text in row.warnings]
    if row.status == "ok" and (watch := row.watch):
        blocks = [
            Table(_columns(row, watch), [[*STEP_PHASES, "step"]], topic="Phases", leading=True),
            Notes([*_notes(row, watch), *warnings]),
        ]
        conclusion = " ".join(_conclusion(row, watch))
    else:
        times = ", ".join(map(figure, (row.warmup_ms or [])[:10]))
        blocks = [Notes([("warm-up", f"{times} ms")] * bool(times) + warnings, topic="Notes")]
        conclusion = f"Nothing was measured: {row.reason}"
    return Document([row], Labels([row]), heading, blocks, conclusion, title=words.title(row))


def _columns(row: Row, watch: Watch) -> list[Column[str]]:
    means = {**watch.mean_ms, "step": watch.mean_step_ms}

    def timing(phase: str) -> Timing | None:
        found: Timing | None = getattr(row, f"{phase}_ms")
        return found

    def interval(phase: str) -> str:
        found = timing(phase)
        if not found or found.low is None or found.high is None:
            return ""
        return f"{figure(found.low)}–{figure(found.high)}"

    return [
        Column("phase", str, "left"),
        Column("median ms", lambda phase: figure(found.median) if (found := timing(phase)) else "not seen"),
        Column("95% interval", interval),
        Column("mean ms", lambda phase: "" if (mean := means[phase]) is None else figure(mean)),
        Column(
            "share", lambda phase: "" if (share := watch.shares.get(phase)) is None else words.percent(share)
        ),
    ]


def _notes(row: Row, watch: Watch) -> Iterator[tuple[str, str]]:
    yield "steps", words.steps(row, watch)
    yield from words.phase_notes(watch)
    if watch.evaluation_ms:
        yield "evaluation", f"{words.span(watch.evaluation_ms)} in all, which is part of no step."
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
    return (
        f"peak {size(memory.peak_bytes)} of tensors{with_evaluation}, {size(memory.reserved_bytes)} reserved."
    )


def _conclusion(row: Row, watch: Watch) -> Iterator[str]:
    yield f"A step takes {figure(watch.mean_step_ms or 0)} ms on average: {words.largest_shares(watch)}."
    yield from words.advice(row, watch)
