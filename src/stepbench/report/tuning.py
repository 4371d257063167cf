"""The results of `tune`."""

from collections.abc import Iterator

from rich.console import Console

from stepbench.axes import AXES
from stepbench.core.numbers import figure, size
from stepbench.core.results import Results, Row, Variant
from stepbench.core.settings import flag
from stepbench.core.tuned import Contribution, Tuning
from stepbench.report.conclusion import memory_clause
from stepbench.report.labels import Labels, count, differences, ratio, with_interval, with_margin
from stepbench.report.notes import left_out, numbered
from stepbench.report.tables import Column, plain, print_notes, print_table, print_trimmed


def print_space(tuning: Tuning, console: Console) -> None:
    console.print(
        plain(f"The search would be among {tuning.set_ups:,} set-ups. Each first value is the baseline's.")
    )
    lines = [
        (flag(name), ", ".join(_text(name, value) for value in values))
        for name, values in tuning.space.items()
    ]
    print_notes(console, lines, gap=False)


def _text(name: str, value: object) -> str:
    parts = [
        text if key == name else f"{key}={text}" for key, text in AXES[name].columns(value).items() if text
    ]
    return " ".join(parts) or "(the default)"


def print_tuning(results: Results, console: Console) -> None:
    rows, tuning, environment = results.rows, results.tuning, results.environment
    assert tuning
    labels, by_id = Labels(rows), {row.id: row for row in rows}
    first = by_id.get(tuning.defaults, rows[0])
    console.print(plain(f"{environment.get('device_name')}, torch {environment.get('torch')}"))
    print_trimmed(
        console, plain(f"Defaults: {Labels([first]).group(first)}, {Labels([first]).shared([first])}")
    )

    def name(row: Row) -> str:
        return _changes(row.variant, first, tuning) or "the defaults"

    number = Column[Row]("#", lambda row: str(labels.number(row.id)))
    columns: list[Column[Row]] = [
        number,
        Column("set-up", name, "left"),
        Column("step ms", lambda row: figure(row.step_ms.median) if row.step_ms else ""),
        Column("samples/s", lambda row: count(row.samples_per_s) if row.samples_per_s else ""),
        Column("peak", lambda row: size(row.memory.peak_bytes)),
    ]
    _title(console, f"Trials: {len(rows)} of {tuning.set_ups:,} set-ups")
    print_table(console, [*columns, Column("", lambda row: _mark(row, results), "left")], [rows])
    print_notes(console, numbered(tuning.lost.items(), labels), "Why the rest lost")
    print_notes(
        console,
        [("", f"{what}: {why}.") for what, why in tuning.skipped.items()],
        "Not tried with the leader",
    )
    if len(tuning.frontier) > 1:
        _title(console, "Frontier of time against memory")
        print_table(console, columns, [[by_id[key] for key in tuning.frontier]])
    if tuning.contributions:
        _title(console, "What each change gave in the trials, in this order")
        _print_contributions(tuning, by_id[tuning.baseline or ""], console)
    if proven := [row for row in tuning.final if row.step_ms]:
        _title(console, "Proof, in fresh processes")
        print_table(console, [*columns[:2], *_proof_columns(tuning)], [proven])
    if results.best:
        print_notes(console, [("", text) for text in _remarks(results.best)])
        _print_code(tuning, console)
    console.print()
    print_trimmed(console, plain(_conclusion(results, labels), "bold"))


def _changes(variant: Variant, other: Row, tuning: Tuning) -> str:
    """In what was searched. The rest may differ only in whether a process has filled it in."""
    chosen = {name: variant[name] for name in (*tuning.space, "accumulate", "memory_budget")}
    return differences(other.variant | chosen, other.variant)


def _title(console: Console, text: str) -> None:
    console.print()
    console.print(plain(text, "bold"))


def _mark(row: Row, results: Results) -> str:
    if row.status != "ok":
        return "too large" if row.source == "estimated" else row.status
    if row.failed_check:
        return row.check.verdict
    if results.best and row.id == results.best.id:
        return "best"
    return "baseline" if results.tuning and row.id == results.tuning.baseline else ""


def _print_contributions(tuning: Tuning, baseline: Row, console: Console) -> None:
    columns: list[Column[Contribution]] = [
        Column("change", lambda one: _changes(baseline.variant | one.changes, baseline, tuning), "left"),
        Column("speedup", lambda one: f"{ratio(one.speedup)}×"),
        Column("saved", lambda one: "" if one.memory_saved is None else f"{round(one.memory_saved * 100)}%"),
    ]
    print_table(console, columns, [tuning.contributions])


def _proof_columns(tuning: Tuning) -> list[Column[Row]]:
    return [
        Column("step ms", lambda row: with_margin(row.step_ms) if row.step_ms else ""),
        Column("job s", lambda row: figure(tuning.job_s[row.id]) if row.id in tuning.job_s else ""),
        Column(
            "speedup (95%)", lambda row: with_interval(row.versus_baseline) if row.versus_baseline else ""
        ),
        Column(
            "verdict", lambda row: row.versus_baseline.verdict if row.versus_baseline else "baseline", "left"
        ),
        Column("check", lambda row: row.check.verdict if row.versus_baseline else "", "left"),
    ]


def _remarks(best: Row) -> Iterator[str]:
    if best.versus_baseline and best.check.reason:
        if best.check.verdict == "skipped":
            yield f"not checked: {best.check.reason}"
        elif best.check.loss:
            yield f"check: {best.check.reason}"
    yield from left_out(best)
    yield from (f"warning: {warning}" for warning in best.warnings)


def _print_code(tuning: Tuning, console: Console) -> None:
    if tuning.training_arguments:
        _title(console, "For transformers' Trainer")
        lines = [f"    {key}={value!r}," for key, value in tuning.training_arguments.items()]
        console.print(plain("\n".join(["TrainingArguments(", *lines, ")"])))
        if tuning.not_in_trainer:
            print_trimmed(console, plain(f"It has no argument for {', '.join(tuning.not_in_trainer)}."))
    if tuning.script:
        console.print()
        console.print(plain(f"The training loop is in {tuning.script}."), soft_wrap=True)


def _conclusion(results: Results, labels: Labels) -> str:
    best, tuning = results.best, results.tuning
    assert tuning
    rest = f" It stopped with {len(results.unfinished)} more worth trying." * bool(results.unfinished)
    rest += " A proof needs --rounds 2 or more." * (results.settings.get("rounds") == 1)
    if best is None:
        return f"No set-up that was tried both runs and fits.{rest}"
    baseline = next(row for row in results.rows if row.id == tuning.baseline)
    if baseline.id != tuning.defaults:
        rest += f" The defaults failed or do not fit, so the baseline is row {labels.number(baseline.id)}."
    if not (gain := best.versus_baseline):
        if not tuning.proven or results.unfinished:
            return f"So far nothing beats the baseline.{rest}"
        rival = tuning.final[-1].versus_baseline
        near = f": row {labels.number(tuning.final[-1].id)} came to {with_interval(rival)}" if rival else ""
        advice = f" That is unclear, and {rival.advice}" if rival and rival.advice else ""
        return f"Nothing is shown to beat the baseline{near}.{advice}{rest}"
    who = f"{_changes(best.variant, baseline, tuning)} (row {labels.number(best.id)})"
    opening = "The winner is" if tuning.proven else "The best so far, not yet proven, is"
    text = f"{opening} {who}: {with_interval(gain)} as fast as the baseline{memory_clause(best)}."
    if len(jobs := tuning.job_s) == 2:
        text += (
            f" With its start, the job takes {figure(jobs[best.id])} s against {figure(jobs[baseline.id])} s."
        )
    return text + " Its mathematics is not checked." * (best.check.verdict == "skipped") + rest
