"""The report of `estimate`."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from stepbench.base.numbers import size
from stepbench.base.script_command import is_script
from stepbench.commands.estimate.conclusion import conclusion
from stepbench.commands.estimate.remedies import CHANGES_THE_NUMERICS
from stepbench.commands.estimate.script_notes import script_notes
from stepbench.commands.estimate.time_tables import breakdown_blocks, time_blocks, time_notes
from stepbench.report.columns import PEAK, number_column
from stepbench.report.document import Block, Column, Document, Notes, Paragraph, Table
from stepbench.report.figures.bar_figures import peak_figure, phase_figure, sections_of
from stepbench.report.figures.charts import Figure
from stepbench.report.figures.cost import cost_figure
from stepbench.report.figures.curves import curve_figures
from stepbench.report.labels import Labels, groups
from stepbench.report.notes import config_notes, notes
from stepbench.results.results import Results
from stepbench.results.row import KINDS, RANK_KINDS, Remedy, Row
from stepbench.spec.settings import flag

_MODULES_SHOWN = 3
_HEADERS = {"optimizer_state": "optimizer"}
_NARROW_HEADERS = {"parameters": "params", "gradients": "grads", "temporaries": "temps"}
_VERDICTS = {"yes": "fits", "no": "does not fit", "marginal": "may fit"}
_PER_RANK = (
    "With --parallel the estimates are per rank, and the total allows {} for NCCL. No GPU has checked them."
)
_TOTAL = "total is what must fit: the memory that the allocator reserves, plus the CUDA context."


def estimate_document(results: Results) -> Document:
    """Build the report: each row's memory and verdict, its time and cost, their parts, and its remedies."""
    rows = results.rows
    if all(row.variant["batch"] == (row.max_batch or 1) for row in rows if row.max_batch is not None):
        # The batch is then an answer, with a column of its own.
        rows = [_without(row, "batch") if row.max_batch is not None else row for row in rows]
    rows = [_without(row, "world_size") if row.min_gpus else row for row in rows]
    labels = Labels(rows)
    number = number_column(labels)
    gpus = list(dict.fromkeys(row.gpu for row in rows))
    has_capacity = bool(results.environment["device_bytes"] or any(row.gpu_bytes for row in rows))
    no_verdict = "unknown" if has_capacity else ""
    main: list[Column[Row]] = [
        number,
        Column("variant", labels.variant, "left"),
        Column("max batch", lambda row: "" if row.max_batch is None else f"{row.max_batch:,}"),
        Column("GPUs", lambda row: {None: "", 0: "none"}.get(row.min_gpus, f"{row.min_gpus or 0:,}")),
        PEAK,
        Column("peak in", lambda row: row.memory.peak_phase or "", "left"),
        Column("total", lambda row: size(row.memory.process_bytes)),
        Column("capacity", lambda row: size(row.gpu_bytes) if len(gpus) > 1 else ""),
        Column("fits", lambda row: (row.fits or no_verdict) if row.status == "ok" else row.status, "left"),
    ]
    blocks: list[Block] = [Table(main, groups(rows), labels.group, topic="Estimates", leading=True)]
    if estimated := [row for row in rows if row.status == "ok"]:
        blocks.append(Paragraph(_TOTAL, aside=True, gap=False))
    if allowance := max(row.observed.get("nccl_allowance_bytes", 0) for row in rows):
        blocks.append(Paragraph(_PER_RANK.format(size(allowance)), aside=True, gap=False))
    row_notes = functools.partial(_row_notes, settings=results.settings, has_many_gpus=len(gpus) > 1)
    blocks += [
        *time_blocks(estimated, labels, results.settings),
        *breakdown_blocks(estimated, labels),
        at_peak_table(number, estimated, lambda row: row.memory.at_peak),
        Notes(notes(estimated, labels, _modules), title="Top modules by memory at the peak"),
        Notes(notes(rows, labels, row_notes), topic="Notes", leading=True),
    ]
    heading = [_heading(results), labels.shared(rows)]
    draw = functools.partial(_figures, capacity=results.environment["device_bytes"])
    if not estimated:
        return Document(rows, labels, heading, blocks, summary="No row could be estimated.", draw=draw)
    hint = "Give --gpu or --gpu-memory to learn what fits. With --gpu, the time is predicted too."
    closing = conclusion(estimated, labels, results.settings) if has_capacity else hint
    return Document(rows, labels, heading, blocks, closing, draw=draw)


def _figures(rows: Sequence[Row], labels: Labels, capacity: int | None) -> Iterator[Figure]:
    """Yield the charts: cost against time, time by phase, the peak by kind, and curves over the shapes."""
    yield cost_figure(rows, labels)
    if timed := [row for row in rows if row.step_ms]:
        yield phase_figure(timed, sections_of(timed, labels), labels)
    if split := [row for row in rows if row.memory.at_peak]:
        yield peak_figure(split, labels, capacity)
    yield from curve_figures(rows, labels, capacity)


def _without(row: Row, axis: str) -> Row:
    """The row without an axis whose value was searched for, and so has a column of its own."""
    return row.model_copy(update={"variant": row.variant | {axis: None}})


def _heading(results: Results) -> str:
    name, capacity = results.environment["device_name"], results.environment["device_bytes"]
    if results.settings["gpu"] and not name:
        cap = results.settings["gpu_memory"]
        capped = f", each with at most {size(cap)}" if cap else ""
        return f"Estimated for {results.settings['gpu'].replace(',', ', ')}{capped}"
    if results.settings["gpu"]:
        return f"Estimated for {name}, with {size(capacity)}"
    return f"Estimated for {size(capacity) or 'a GPU'}, with the kernels of an H100"


def at_peak_table(
    number: Column[Row], rows: Sequence[Row], split: Callable[[Row], dict[str, int] | None]
) -> Table:
    """Build the table of each row's peak by kind of tensor. `split` gives a row's bytes by kind."""
    of_ranks = [kind for kind in RANK_KINDS if any((split(row) or {}).get(kind) for row in rows)]
    headers = _HEADERS | (_NARROW_HEADERS if of_ranks else {})

    def column(kind: str) -> Column[Row]:
        return Column(headers.get(kind, kind), lambda row: size((split(row) or {}).get(kind) or None))

    return Table([number, *map(column, [*KINDS, *of_ranks])], [rows], title="At the peak")


def _modules(row: Row, labels: Labels) -> Iterator[str]:
    """Yield one note with the modules that hold the most memory at the peak."""
    largest = (row.memory.modules or [])[:_MODULES_SHOWN]
    yield "\n".join(f"{size(module.held_bytes):>8}  {module.name}" for module in largest)


def _row_notes(row: Row, labels: Labels, settings: Mapping[str, Any], has_many_gpus: bool) -> Iterator[str]:
    yield from script_notes(row)
    if "estimated_as" in row.observed:
        yield _substitute_note(row)
    elif reason := row.observed.get("untimed"):
        yield f"its time is not predicted, since {reason}."
    if row.max_batch == 0:
        yield "not even the smallest batch is sure to fit."
    if row.min_gpus == 0:
        yield _why_no_world_size_fits(row)
    if row.remedies:
        yield "it fits with " + ", or with ".join(map(_remedy, row.remedies)) + "."
    elif row.remedies is not None:
        yield (
            "none of the usual changes is sure to make it fit. "
            f"The parameters alone take {size(row.memory.by_kind['parameters'])}. "
            "--min-gpus finds how many GPUs it needs with fsdp."
        )
        if untried := row.observed.get("untried_remedies"):
            yield " ".join(map(str, untried))
    elif (
        has_many_gpus and row.fits in ("no", "marginal") and row.min_gpus is None and not is_script(row.model)
    ):
        yield "estimate it for that GPU alone to see what would make it fit."
    if row.variant["parallel"] == "fsdp" and row.variant["accumulate"] > 1 and row.fits not in ("yes", None):
        yield "while it accumulates, FSDP2 keeps unsharded gradients on every rank."
    yield from time_notes(row, settings)
    yield from config_notes(row)
    yield from (f"warning: {warning}" for warning in row.warnings)


def _substitute_note(row: Row) -> str:
    """Explain that the row was estimated as an eager step, and what follows for the real one."""
    stand_ins = row.observed["estimated_as"]
    flagged = {name: value for name, value in stand_ins.items() if row.variant.get(name) != value}
    how = f"as with {_flags(flagged)}" if flagged else "without the torch.compile in the step's own code"
    why = f", since {row.observed['untimed']}" if "untimed" in row.observed else ""
    text = f"this is the eager-mode estimate, {how}{why}."
    if verdict := _VERDICTS.get(row.observed.get("stand_in_fits", "")):
        text += f" That step {verdict}."
    if row.fits == "no" and "stand_in_fits" in row.observed:
        shared = size(row.memory.bytes_of("parameters", "optimizer_state"))
        return f"{text} Nor does this one: the parameters and the optimizer's state alone take {shared}."
    return f"{text} `stepbench run` measures the real step."


def _why_no_world_size_fits(row: Row) -> str:
    if row.variant["parallel"] != "fsdp":
        return "more GPUs do not help, since each holds the whole model. Try --parallel fsdp."
    return (
        "no number of GPUs is sure to fit. More ranks shrink only the shards, and each rank still has "
        f"{size(row.memory.by_kind['activations'])} of activations, a block's unsharded parameters and "
        "NCCL's buffers. Try a smaller --batch, which is per rank, or --checkpointing on."
    )


def _flags(values: dict[str, object]) -> str:
    return " ".join(f"{flag(name)} {value}" for name, value in values.items())


def _remedy(remedy: Remedy) -> str:
    verb = "may change" if CHANGES_THE_NUMERICS.isdisjoint(remedy.changes) else "changes"
    caveat = "" if remedy.same_mathematics else f", {verb} the numerics"
    return f"{_flags(remedy.changes)} (peak {size(remedy.peak_bytes)}{caveat})"
