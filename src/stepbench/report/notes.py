"""What a table cannot hold: failures, warnings, advice and the cost of compiling."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence

from stepbench.core.numbers import figure, ranges
from stepbench.core.results import SINGLE_PROCESS, Results, Row
from stepbench.core.stats import SAME_WITHIN, log_time
from stepbench.report.labels import Labels
from stepbench.report.ranks import rank_notes


def notes(
    rows: Sequence[Row], labels: Labels, of_good_row: Callable[[Row, Labels], Iterator[str]] | None = None
) -> list[tuple[str, str]]:
    """Pairs of row numbers and text. Rows with the same note share one."""
    by_id = {row.id: row for row in rows}

    def texts(row: Row) -> Iterator[str]:
        if row.status != "ok":
            yield failure(row, labels)
            return
        if row.versus_baseline and (baseline := by_id.get(row.versus_baseline.baseline)):
            yield from _other_rounds(row, baseline)
        yield from (of_good_row or _measured)(row, labels)

    return numbered(((row.id, text) for row in rows for text in texts(row)), labels)


def numbered(texts: Iterable[tuple[str, str]], labels: Labels) -> list[tuple[str, str]]:
    """From pairs of a row's id and a text."""
    numbers: dict[str, list[int]] = {}
    for row_id, text in texts:
        numbers.setdefault(text, []).append(labels.number(row_id))
    return [
        ("all" if len(found) == len(labels) > 2 else ranges(found), text) for text, found in numbers.items()
    ]


def failure(row: Row, labels: Labels) -> str:
    """Why the row has no figures or failed the check, if so."""
    check = row.check
    if row.status != "ok":
        return f"{row.status}: {row.reason}"
    if check.verdict == "mismatch":
        for entry in (check.loss, check.gradients, check.update):
            if entry and (entry.error is None or entry.error > entry.tolerance):
                other = "a single process" if entry.reference == SINGLE_PROCESS else "the plain loop"
                other = f"row {labels.number(entry.reference)}" if entry.reference in labels else other
                return f"mismatch with {other}: {check.reason}"
    return f"{check.verdict}: {check.reason}" if row.failed_check else ""


def shortfalls(results: Results) -> Iterator[str]:
    """What makes all the figures less certain than they look."""
    if count := len(results.unfinished):
        yield f"The command stopped early, with {count:,} row{'s' * (count != 1)} unfinished."
    if any(row.interval == "within-process" for row in results.rows):
        which = "Intervals" if len({row.interval for row in results.rows} - {None}) == 1 else "Some intervals"
        yield f"{which} come from one process, so they leave out how much another run would differ."


def _other_rounds(row: Row, baseline: Row) -> Iterator[str]:
    """Where the two times in the table contradict the speedup, since the baseline ran on for other rows."""
    speedup, own = row.versus_baseline, {process.round for process in row.processes}
    shared = [log_time(process.step_ms) for process in baseline.processes if process.round in own]
    if not (speedup and speedup.speedup and baseline.step_ms and 0 < len(shared) < len(baseline.processes)):
        return
    then_ms = math.exp(statistics.fmean(shared))
    drift = baseline.step_ms.median / then_ms
    supported = (speedup.low or math.inf) <= speedup.speedup * drift <= (speedup.high or 0)
    if abs(drift - 1) > SAME_WITHIN and not supported:
        yield (
            f"go by the speedup, not the two times: the baseline took {figure(then_ms)} ms in the "
            f"{len(shared)} of its {len(baseline.processes)} rounds that this row shared."
        )


def _measured(row: Row, labels: Labels) -> Iterator[str]:
    check = row.check
    if row.failed_check:
        yield failure(row, labels)
    elif (
        check.reason
        and (row.versus_baseline or (row.ranks and not row.profile))
        and check.verdict == "skipped"
    ):
        yield f"not checked: {check.reason}"
    elif check.reason and check.loss:
        yield f"check: {check.reason}"
    if row.versus_baseline and row.versus_baseline.advice and not row.failed_check:
        yield f"unclear: {row.versus_baseline.advice}"
    if row.compilation and row.compilation.cold_s is not None:
        breaks, steps = row.compilation.graph_breaks, row.compilation.break_even_steps
        compiled = row.compilation.graphs > 0
        verb = "traced" if row.variant["compile"] == "fx" else "captured"
        parts = [
            f"{'compiled' if compiled else verb} in {figure(row.compilation.cold_s)} s",
            f"{breaks or 'no'} graph break{'s' * (breaks != 1)}" if compiled else "",
            "CUDA graphs" if row.observed.get("cuda_graphs") else "",
            f"pays off after {steps:,} steps" if steps else "",
        ]
        yield ", ".join(filter(None, parts)) + "."
    yield from rank_notes(row)
    if row.trace:
        yield f"the trace is in {row.trace}, for ui.perfetto.dev."
    yield from left_out(row)
    for warning in row.warnings:
        # Another round may have had it on all ranks.
        if not any(warning.endswith(f", {other}") for other in row.warnings):
            yield f"warning: {warning}"


def left_out(row: Row) -> Iterator[str]:
    reasons: dict[str, str] = row.observed.get("left_out") or {}
    for reason in dict.fromkeys(reasons.values()):
        names = [name for name, own in reasons.items() if own == reason]
        yield f"without {', '.join(names)}: {reason}."
