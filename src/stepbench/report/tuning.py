"""The results of `tune`."""

from collections.abc import Callable, Iterator

from stepbench.axes import AXES, attention
from stepbench.core.numbers import figure, size
from stepbench.core.results import Results, Row, Variant
from stepbench.core.settings import flag
from stepbench.core.tuned import Contribution, Tuning, is_unchecked, needs_check
from stepbench.report.conclusion import memory_clause
from stepbench.report.document import Block, Code, Column, Document, Notes, Paragraph, Table, number_column
from stepbench.report.labels import (
    Labels,
    count,
    differences,
    machine,
    ratio,
    verdict,
    with_interval,
    with_margin,
)
from stepbench.report.notes import left_out, numbered


def space_document(tuning: Tuning) -> Document:
    heading = f"The search would be among {tuning.set_ups:,} set-ups. Each first value is the baseline's."
    lines = [
        (flag(name), ", ".join(_text(name, value) for value in values))
        for name, values in tuning.space.items()
    ]
    return Document([], Labels([]), [heading], [Notes(lines, gap=False)])


def _text(name: str, value: object) -> str:
    parts = [
        text if key == name else f"{key}={text}" for key, text in AXES[name].columns(value).items() if text
    ]
    return " ".join(parts) or "(the default)"


def tuning_document(results: Results) -> Document:
    rows, tuning = results.rows, results.tuning
    assert tuning
    labels, by_id = Labels(rows), {row.id: row for row in rows}
    first = by_id.get(tuning.defaults, rows[0])
    defaults = f"Defaults: {Labels([first]).group(first)}, {Labels([first]).shared([first])}"
    columns: list[Column[Row]] = [
        number_column(labels),
        Column("set-up", set_up_names(results), "left"),
        Column("step ms", lambda row: figure(row.step_ms.median) if row.step_ms else ""),
        Column("samples/s", lambda row: count(row.samples_per_s) if row.samples_per_s else ""),
        Column("peak", lambda row: size(row.memory.peak_bytes)),
    ]
    marks = Column[Row]("", lambda row: mark(row, results), "left")
    blocks: list[Block] = [
        Table([*columns, marks], [rows], title=f"Trials: {len(rows)} of {tuning.set_ups:,} set-ups"),
        Notes(numbered(tuning.lost.items(), labels), title="Why the rest lost"),
        Notes(
            [("", f"{what}: {why}.") for what, why in tuning.skipped.items()],
            title="Not tried with the leader",
        ),
    ]
    if len(tuning.frontier) > 1:
        frontier = [by_id[key] for key in tuning.frontier]
        blocks.append(Table([*columns, marks], [frontier], title="Frontier of time against memory"))
    if tuning.contributions:
        blocks.append(_contributions(tuning, by_id[tuning.baseline or ""]))
    proven = [row for row in tuning.final if row.step_ms]
    blocks.append(
        Table(
            [*columns[:2], *_proof_columns(tuning)], [proven], title="Proof, in fresh processes", leading=True
        )
    )
    if results.best:
        blocks += [Notes([("", text) for text in _remarks(results.best)]), *_code(results.best, tuning)]
    return Document(rows, labels, [machine(results), defaults], blocks, _conclusion(results, labels))


def set_up_names(results: Results) -> Callable[[Row], str]:
    """Names a trial by how it differs from the defaults."""
    tuning = results.tuning
    assert tuning
    first = next((row for row in results.rows if row.id == tuning.defaults), results.rows[0])
    return lambda row: _changes(row.variant, first, tuning) or "the defaults"


def _changes(variant: Variant, other: Row, tuning: Tuning) -> str:
    """In what was searched. The rest may differ only in whether a process has filled it in."""
    chosen = {name: variant[name] for name in (*tuning.space, "accumulate", "memory_budget")}
    return differences(other.variant | chosen, other.variant)


def mark(row: Row, results: Results) -> str:
    if row.status != "ok":
        return "too large" if row.source == "estimated" else row.status
    if row.failed_check:
        return row.check.verdict
    if results.tuning and row.id in results.tuning.over_cap:
        return "over the cap"
    if results.best and row.id == results.best.id:
        return "best"
    return "baseline" if results.tuning and row.id == results.tuning.baseline else ""


def _contributions(tuning: Tuning, baseline: Row) -> Table:
    columns: list[Column[Contribution]] = [
        Column("change", lambda one: _changes(baseline.variant | one.changes, baseline, tuning), "left"),
        Column("speedup", lambda one: f"{ratio(one.speedup)}×"),
        Column("saved", lambda one: "" if one.memory_saved is None else f"{round(one.memory_saved * 100)}%"),
    ]
    return Table(
        columns,
        [tuning.contributions],
        title="What each change gave in the trials, in this order",
        sortable=False,
    )


def _proof_columns(tuning: Tuning) -> list[Column[Row]]:
    return [
        Column("step ms", lambda row: with_margin(row.step_ms) if row.step_ms else ""),
        Column("job s", lambda row: figure(tuning.job_s[row.id]) if row.id in tuning.job_s else ""),
        Column(
            "speedup (95%)", lambda row: with_interval(row.versus_baseline) if row.versus_baseline else ""
        ),
        Column("verdict", lambda row: verdict(row, [row.id]), "left"),
        Column("check", lambda row: row.check.verdict if needs_check(row) else "", "left"),
    ]


def _remarks(best: Row) -> Iterator[str]:
    if best.check.reason and is_unchecked(best):
        yield f"not checked: {best.check.reason}"
    elif best.check.reason and best.check.loss:
        yield f"check: {best.check.reason}"
    yield from left_out(best)
    yield from (f"warning: {warning}" for warning in best.warnings)


def _code(best: Row, tuning: Tuning) -> Iterator[Block]:
    if tuning.training_arguments:
        lines = [f"    {key}={value!r}," for key, value in tuning.training_arguments.items()]
        name = attention.implementation(best.variant["attention"])
        loading = [f"# from_pretrained(..., attn_implementation={name!r})"] * bool(name)
        code = "\n".join([*loading, "TrainingArguments(", *lines, ")"])
        yield Code(code, "python", title="For transformers' Trainer", leading=True)
        if tuning.not_in_trainer:
            lacking = f"It has no argument for {', '.join(tuning.not_in_trainer)}"
            yield Paragraph(f"{lacking}. Without that, this time and memory do not hold.", gap=False)
    if tuning.script:
        yield Paragraph(f"The training loop is in {tuning.script}.", unbroken=True)


def _conclusion(results: Results, labels: Labels) -> str:
    best, tuning = results.best, results.tuning
    assert tuning
    rest = f" It stopped with {len(results.unfinished)} more worth trying." * bool(results.unfinished)
    rest += " A proof needs --rounds 2 or more." * (results.settings.get("rounds") == 1)
    if best is None:
        too_large = tuning.over_cap or any(row.status == "oom" for row in results.rows)
        rest += " --batch auto tries smaller batches too." * bool(too_large and "batch" not in tuning.space)
        return f"No set-up that was tried runs, fits and passes the check.{rest}"
    whose = "Its" if best.versus_baseline else "The baseline's"
    rest = f" {whose} mathematics is not checked." * is_unchecked(best) + rest
    baseline = next(row for row in results.rows if row.id == tuning.baseline)
    stand_in = ""
    if baseline.id != tuning.defaults:
        peak = f", with a peak of {size(baseline.memory.peak_bytes)}" * bool(baseline.memory.peak_bytes)
        stand_in = (
            f"The defaults failed or do not fit, so the baseline is row {labels.number(baseline.id)}: "
            f"{set_up_names(results)(baseline)}{peak}."
        )
    if not (gain := best.versus_baseline):  # then that is the answer
        if not tuning.proven or results.unfinished:
            return f"{stand_in} So far nothing beats the baseline.{rest}".lstrip()
        rival = tuning.final[-1].versus_baseline
        near = f": row {labels.number(tuning.final[-1].id)} came to {with_interval(rival)}" if rival else ""
        advice = f" That is unclear, and {rival.advice}" if rival and rival.advice else ""
        return f"{stand_in} Nothing is shown to beat the baseline{near}.{advice}{rest}".lstrip()
    who = f"{_changes(best.variant, baseline, tuning)} (row {labels.number(best.id)})"
    opening = "The winner is" if tuning.proven else "The best so far, not yet proven, is"
    text = f"{opening} {who}: {with_interval(gain)} as fast as the baseline{memory_clause(best)}."
    if len(jobs := tuning.job_s) == 2:
        text += (
            f" With its start, the job takes {figure(jobs[best.id])} s against {figure(jobs[baseline.id])} s."
        )
    return f"{text}{rest} {stand_in}".rstrip()
