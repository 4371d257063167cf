"""The report of `watch` under torchrun."""

import re
import signal
from collections.abc import Iterable, Iterator, Sequence

from stepbench.base.numbers import format_number, named_ranks, size
from stepbench.commands.watch import sentences as words
from stepbench.commands.watch.remedies import remedies
from stepbench.commands.watch.stragglers import MIN_STEPS, comparable
from stepbench.report.document import Block, Column, Document, Notes, Table
from stepbench.report.labels import Labels, grouped, machine
from stepbench.results.results import Results
from stepbench.results.row import Row
from stepbench.results.watch import Growth, Watch
from stepbench.spec.watch_protocol import STEP_PHASES

_MAX_LINES = 16
_VERDICTS_BY_SEVERITY = ("steady", "slight", "unclear", "growing")
_LOST_PEER = re.compile(r"gloo|NCCL|Dist\w*Error")  # what a collective raises when another rank has died


def ranks_document(results: Results) -> Document:
    """Build the report: each rank's mean time by phase, with any stragglers and failures."""
    rows = results.rows
    measured = [row for row in rows if row.status == "ok"]
    world_size = rows[0].variant["world_size"]
    parallel = next((f" with {way.upper()}" for row in rows if (way := row.variant.get("parallel"))), "")
    count = f"{world_size} rank{'s' if world_size > 1 else ''}{parallel}"
    if len(rows) < world_size:
        count = f"rank {_rank(rows[0])} of {count}"
    heading = [", ".join(filter(None, [count, machine(results)]))]

    def document(blocks: Sequence[Block], sentences: Iterable[str]) -> Document:
        conclusion = " ".join([*_failures(rows), *sentences])
        return Document(rows, Labels(rows), heading, blocks, conclusion, title=words.title(rows[0]))

    if not measured:
        return document([Notes(list(_warnings(rows)), topic="Notes")], ["Nothing was measured."])
    slowest = max(measured, key=lambda row: _watch(row).mean_step_ms or 0)
    stragglers = sorted(measured, key=_late_ms, reverse=True)[: sum(_late_ms(row) > 0 for row in measured)]
    shown = _shown(measured, [slowest, max(measured, key=_peak), *stragglers])
    focus = stragglers[0] if stragglers else slowest
    blocks = [
        Table(_columns(measured), [shown], topic="Ranks", leading=True),
        Notes([*_notes(measured, shown, focus), *_warnings(rows)]),
    ]
    return document(blocks, _conclusion(measured, slowest, stragglers))


def _rank(row: Row) -> int:
    return int(row.observed["rank"])


def _watch(row: Row) -> Watch:
    assert row.watch
    return row.watch


def _late_ms(row: Row) -> float:
    """Return how long the others wait for this rank in each step, or 0 if it is not a straggler."""
    return straggler.late_ms if (straggler := _watch(row).straggler) else 0.0


def _peak(row: Row) -> int:
    return row.memory.peak_bytes or row.memory.process_bytes or 0


def _shown(rows: Sequence[Row], notable: Sequence[Row]) -> list[Row]:
    """Choose the rows for the table, in order of rank. If not all fit, the `notable` ones have priority."""
    by_rank = {_rank(row): row for row in (*notable, *rows)}
    return sorted(list(by_rank.values())[:_MAX_LINES], key=_rank)


def _columns(rows: Sequence[Row]) -> list[Column[Row]]:
    several_hosts = len({row.observed.get("host") for row in rows}) > 1

    def mean(phase: str) -> Column[Row]:
        return Column(
            phase, lambda row: "" if (ms := _watch(row).mean_ms[phase]) is None else format_number(ms)
        )

    return [
        Column("rank", lambda row: str(_rank(row))),
        Column("host", lambda row: row.observed["host"].partition(".")[0] if several_hosts else "", "left"),
        Column("step ms", lambda row: format_number(_watch(row).mean_step_ms or 0)),
        *map(mean, STEP_PHASES),
        Column("peak", lambda row: size(_peak(row))),
    ]


def _notes(rows: Sequence[Row], shown: Sequence[Row], focus: Row) -> Iterator[tuple[str, str]]:
    memory = "of tensors" if focus.memory.peak_bytes else "resident memory"
    legend = f"mean times, including waits for other ranks, and the peak {memory}."
    if len(shown) < len(rows):
        legend += f" It shows {len(shown)} of {len(rows):,} ranks; --out saves all."
    yield "table", legend
    for text in _grouped((row, words.steps(row, _watch(row))) for row in rows):
        yield "steps", text
    own = _watch(focus)
    for name, text in (*words.work_notes(focus, own), *words.phase_notes(own), *words.overhead_notes(own)):
        yield name, f"{_ranks([focus])}: {text}"
    if evaluating := [row for row in rows if _watch(row).evaluation_ms]:
        longest = words.duration_text(max(_watch(row).evaluation_ms or 0 for row in evaluating))
        waits = " The other ranks' steps include any wait for it." if len(evaluating) < len(rows) else ""
        yield "evaluation", f"{_ranks(evaluating)}: up to {longest}, not counted in any step.{waits}"
    yield from _growth("GPU memory", [(row, gpu) for row in rows if (gpu := _watch(row).gpu_growth)])
    yield from _growth("host memory", [(row, host) for row in rows if (host := _watch(row).host_growth)])


def _growth(name: str, growths: Sequence[tuple[Row, Growth]]) -> Iterator[tuple[str, str]]:
    """Yield a note on the rank whose memory grows the most."""
    if growths:
        row, worst = max(
            growths,
            key=lambda pair: (_VERDICTS_BY_SEVERITY.index(pair[1].verdict), pair[1].bytes_per_step or 0),
        )
        others = [other for other, own in growths if own.verdict == "growing" and other is not row]
        also = f" It also grows on {_ranks(others)}." if others else ""
        if worst.verdict == "steady":
            yield name, f"no growth seen on {_ranks([row for row, _ in growths])}."
        else:
            where = f"{_ranks([row])}: " if worst.bytes_per_step is not None else ""
            yield name, f"{where}{words.growth_text(worst)}{also}"


def _warnings(rows: Sequence[Row]) -> Iterator[tuple[str, str]]:
    messages = [(row, text) for row in rows for text in (*row.warnings, row.reason) if text]
    return (("warning", text) for text in _grouped(messages, always_name=True))


def _grouped(messages: Iterable[tuple[Row, str]], always_name: bool = False) -> list[str]:
    """Merge equal messages, and prefix each with its ranks unless all messages are the same."""
    rows = grouped((text, row) for row, text in messages)
    return [f"{_ranks(own)}: {text}" if always_name or len(rows) > 1 else text for text, own in rows.items()]


def _ranks(rows: Sequence[Row]) -> str:
    return named_ranks(list(map(_rank, rows)))


def _failures(rows: Sequence[Row]) -> Iterator[str]:
    """Yield sentences that name the ranks that failed first, and those that sent nothing.

    One rank's failure brings the others down, by torchrun's signal or in their next collective. Those
    secondary failures are not named, unless there is no other cause.
    """
    signalled = (128 + signal.SIGTERM, 128 + signal.SIGINT)
    failed = [
        row
        for row in rows
        if row.watch and row.watch.ending in ("failed", "killed") and row.watch.exit_status not in signalled
    ]
    missing = [row for row in rows if not row.watch]
    causes = [row for row in failed if not _LOST_PEER.search(_watch(row).exception or "")]
    if named := causes or ([] if missing else failed):
        yield f"The script failed on {_ranks(named)}."
    if missing:
        yield f"No measurements came from {_ranks(missing)}."


def _conclusion(rows: Sequence[Row], slowest: Row, stragglers: Sequence[Row]) -> Iterator[str]:
    step = f"{format_number(_watch(slowest).mean_step_ms or 0)} ms on average"
    yield f"A step takes {step} on {'the slowest rank' if len(rows) > 1 else _ranks(rows)}."
    focus = stragglers[0] if stragglers else slowest
    if not _watch(focus).has_phases():
        return
    if straggler := _watch(focus).straggler:
        yield (
            f"Rank {_rank(focus)} is a straggler: it holds the others up by "
            f"{format_number(straggler.late_ms)} ms a "
            f"step, mostly through {words.ACTIVITY[straggler.phase]}."
        )
        if others := stragglers[1:]:
            yield f"They also wait for {_ranks(others)}."
    elif len(comparable(rows)) > 1:
        yield "The measurements show no straggler."
    elif len(rows) > 1:
        yield f"It takes {MIN_STEPS} measured steps to detect a straggler."
    yield f"On rank {_rank(focus)}, {words.largest_shares(_watch(focus))}."
    yield from words.remarks(focus, _watch(focus))
    yield from remedies(focus, _watch(focus))
