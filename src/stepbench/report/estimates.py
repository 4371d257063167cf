"""The tables of `estimate`."""

from collections.abc import Callable, Iterator, Sequence

from stepbench.axes.parallel import has_ranks
from stepbench.core.numbers import figure, size
from stepbench.core.results import KINDS, RANK_KINDS, Remedy, Results, Row
from stepbench.core.settings import flag
from stepbench.report.document import Block, Column, Document, Notes, Paragraph, Table, number_column
from stepbench.report.labels import Labels, groups
from stepbench.report.notes import notes

_MODULES_SHOWN = 3
_HEADERS = {"optimizer_state": "optimizer"}
_NARROW_HEADERS = {"parameters": "weights", "gradients": "grads", "temporaries": "temps"}
_PER_RANK = (
    "With --parallel the figures are per rank, and the process has an allowance of {} for NCCL. "
    "No GPU has checked them."
)


def estimate_document(results: Results) -> Document:
    rows = results.rows
    if all(row.variant["batch"] == (row.max_batch or 1) for row in rows if row.max_batch is not None):
        # The batch is then an answer, with a column of its own.
        rows = [_without_batch(row) if row.max_batch is not None else row for row in rows]
    rows = [_without_world_size(row) if row.min_gpus else row for row in rows]
    labels = Labels(rows)
    number = number_column(labels)
    main: list[Column[Row]] = [
        number,
        Column("variant", labels.variant, "left"),
        Column("max batch", lambda row: "" if row.max_batch is None else f"{row.max_batch:,}"),
        Column("GPUs", lambda row: {None: "", 0: "none"}.get(row.min_gpus, f"{row.min_gpus or 0:,}")),
        Column("peak", lambda row: size(row.memory.peak_bytes)),
        Column("in", lambda row: row.memory.peak_phase or "", "left"),
        Column("process", lambda row: size(row.memory.process_bytes)),
        Column("floor ms", lambda row: figure(row.floor_ms) if row.floor_ms else ""),
        Column("fits", lambda row: (row.fits or "") if row.status == "ok" else row.status, "left"),
    ]
    blocks: list[Block] = [Table(main, groups(rows), labels.group, topic="Estimates", leading=True)]
    if allowance := max(row.observed.get("nccl_allowance_bytes", 0) for row in rows):
        blocks.append(Paragraph(_PER_RANK.format(size(allowance)), aside=True, gap=False))
    estimated = [row for row in rows if row.status == "ok"]
    blocks += [
        at_peak_table(number, estimated, lambda row: row.memory.at_peak),
        Notes(notes(estimated, labels, _modules), title="Modules that hold the most"),
        Notes(notes(rows, labels, _row_notes), topic="Notes", leading=True),
    ]
    heading = [_heading(results), labels.shared(rows)]
    if not estimated:
        return Document(rows, labels, heading, blocks, summary="No row could be estimated.")
    return Document(rows, labels, heading, blocks, _conclusion(estimated, labels))


def _without_batch(row: Row) -> Row:
    return row.model_copy(update={"variant": row.variant | {"batch": None}})


def _without_world_size(row: Row) -> Row:
    """It is an answer, with a column of its own."""
    return row.model_copy(update={"variant": row.variant | {"world_size": None}})


def _heading(results: Results) -> str:
    name, capacity = results.environment["device_name"], results.environment["device_bytes"]
    if results.settings["gpu"]:
        return f"Estimated for {name}, with {size(capacity)}"
    return f"Estimated for {size(capacity) or 'a GPU'}, with the kernels of an H100"


def at_peak_table(
    number: Column[Row], rows: Sequence[Row], split: Callable[[Row], dict[str, int] | None]
) -> Table:
    of_ranks = [kind for kind in RANK_KINDS if any((split(row) or {}).get(kind) for row in rows)]
    headers = _HEADERS | (_NARROW_HEADERS if of_ranks else {})

    def column(kind: str) -> Column[Row]:
        return Column(headers.get(kind, kind), lambda row: size((split(row) or {}).get(kind) or None))

    return Table([number, *map(column, [*KINDS, *of_ranks])], [rows], title="At the peak")


def _modules(row: Row, labels: Labels) -> Iterator[str]:
    largest = (row.memory.modules or [])[:_MODULES_SHOWN]
    yield "\n".join(f"{size(module.held_bytes):>8}  {module.name}" for module in largest)


def _row_notes(row: Row, labels: Labels) -> Iterator[str]:
    if stand_ins := row.observed.get("estimated_as"):
        yield f"this is the eager-mode figure, as with {_flags(stand_ins)}. `stepbench run` gives its own."
    if row.max_batch == 0:
        yield "not even the smallest batch is sure to fit."
    if row.min_gpus == 0:
        yield _why_no_world(row)
    if row.remedies:
        yield "it fits with " + ", or with ".join(map(_remedy, row.remedies)) + "."
    elif row.remedies is not None:
        yield (
            "none of the usual changes is sure to make it fit. "
            f"The weights alone take {size(row.memory.by_kind['parameters'])}. "
            "--min-gpus finds how many GPUs it needs with fsdp."
        )
    if row.variant["parallel"] == "fsdp" and row.variant["accumulate"] > 1 and row.fits not in ("yes", None):
        yield "while it accumulates, FSDP2 keeps the whole gradients on every rank."
    yield from (f"warning: {warning}" for warning in row.warnings)


def _why_no_world(row: Row) -> str:
    if row.variant["parallel"] != "fsdp":
        return "more GPUs do not help, since each holds the whole model. Try --parallel fsdp."
    return (
        "no number of GPUs is sure to fit. More ranks shrink only the shards, and each rank still has "
        f"{size(row.memory.by_kind['activations'])} of activations, a block's whole weights and NCCL's "
        "buffers. Try a smaller --batch, which is each rank's, or --checkpointing on."
    )


def _flags(values: dict[str, object]) -> str:
    return " ".join(f"{flag(name)} {value}" for name, value in values.items())


def _remedy(remedy: Remedy) -> str:
    caveat = "" if remedy.same_mathematics else ", other mathematics"
    return f"{_flags(remedy.changes)} (peak {size(remedy.peak_bytes)}{caveat})"


def _conclusion(rows: Sequence[Row], labels: Labels) -> str:
    verdicts = [row.fits for row in rows]
    if verdicts[0] is None:
        return "Give --gpu or --gpu-memory to learn what fits."
    if len(labels) == 1:
        answers = {"yes": "It fits.", "no": "It does not fit.", "marginal": "It is too close to call."}
        text = answers[verdicts[0]]
        if rows[0].max_batch:
            text = f"The largest batch that is sure to fit is {rows[0].max_batch:,}."
        if gpus := rows[0].min_gpus:
            how = f" with --parallel {rows[0].variant['parallel']}" * has_ranks(rows[0].variant)
            text = f"The fewest GPUs on which it is sure to fit{how}: {gpus:,}."
        elif gpus == 0:
            text = "No number of GPUs is sure to fit."
    else:
        close = f", and {verdicts.count('marginal')} may" if "marginal" in verdicts else ""
        text = f"{verdicts.count('yes')} of {len(labels)} rows will fit{close}."
    floors = any(row.floor_ms for row in rows)
    return text + " A floor is the time at datasheet rates: real steps take longer." * floors
