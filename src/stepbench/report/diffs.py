"""A diff in a terminal, and in Markdown."""

from collections.abc import Sequence

from rich.console import Console

from stepbench.report import diff_words as words
from stepbench.report import markdown_text
from stepbench.report.labels import Labels
from stepbench.report.tables import Column, plain, print_notes, print_table, print_trimmed
from stepbench.study.gate import surroundings
from stepbench.study.gate.diff import Diff
from stepbench.study.gate.findings import Finding

_MOST_ROWS, _MOST_CHANGES, _MOST_NUMBERS = 50, 30, 4


class _Layout:
    def __init__(self, diff: Diff, names: Sequence[str]) -> None:
        self.labels: Labels = words.labels_of(diff)
        self._numbers = {id(finding): str(number) for number, finding in enumerate(diff.findings, 1)}
        self.origins = [
            f"{side} {', '.join(filter(None, [name, words.origin(results)]))}"
            for side, name, results in zip(("OLD", "NEW"), names, (diff.old, diff.new), strict=True)
        ]
        self.altered = surroundings.of_runs(diff.old, diff.new)
        self.columns: list[Column[Finding]] = [
            Column("#", lambda finding: self._numbers[id(finding)]),
            Column("variant", lambda finding: words.name(finding, self.labels), "left"),
            Column("step ms", words.step_cell),
            Column(words.time_header(diff), words.time_cell),
            Column("memory", words.memory_cell),
            Column("verdict", lambda finding: words.verdict(finding, diff), "left"),
        ]

    def group(self, finding: Finding) -> str:
        return self.labels.group(finding.pair.row)

    def notes(self, findings: Sequence[Finding]) -> list[tuple[str, str]]:
        """Each once, with the numbers of its rows."""
        numbers: dict[str, list[str]] = {}
        for finding in findings:
            for text in words.remarks(finding):
                numbers.setdefault(text, []).append(self._numbers[id(finding)])
        return [
            (", ".join(rows) if len(rows) <= _MOST_NUMBERS else f"{rows[0]} and {len(rows) - 1:,} more", text)
            for text, rows in numbers.items()
        ]


def print_diff(diff: Diff, names: Sequence[str], console: Console) -> None:
    layout, shown = _Layout(diff, names), diff.findings
    print_trimmed(console, plain("\n".join([*layout.origins, *words.method(diff)])))
    changed = [f"  {key}: {words.value(old)} → {words.value(new)}" for key, old, new in layout.altered]
    if len(changed) > _MOST_CHANGES:
        changed[_MOST_CHANGES:] = [f"  and {len(changed) - _MOST_CHANGES:,} more"]
    console.print()
    console.print(plain("Changed:" if changed else "The environment and settings are the same."))
    if changed:
        print_trimmed(console, plain("\n".join(changed)))
    if len(shown) > _MOST_ROWS:
        notable = (one for one in shown if not one.regressions and words.verdict(one, diff) != "passes")
        shown = [*diff.regressed, *notable][:_MOST_ROWS]
    sections: dict[str, list[Finding]] = {}
    for finding in shown:
        sections.setdefault(layout.group(finding), []).append(finding)
    console.print()
    if shown:
        print_table(console, layout.columns, list(sections.values()), layout.group)
    if rest := len(diff.findings) - len(shown):
        console.print(plain(f"{rest:,} rows are not listed here. --out FILE.md lists all."))
    print_notes(console, layout.notes(shown))
    console.print()
    for text in words.caveats(diff):
        print_trimmed(console, plain(text))
    print_trimmed(console, plain(words.conclusion(diff), "bold red" if diff.regressed else "bold"))


def markdown(diff: Diff, names: Sequence[str]) -> str:
    layout, escape = _Layout(diff, names), markdown_text.escape
    findings = sorted(diff.findings, key=lambda finding: not finding.regressions)
    columns = [layout.columns[0], Column("model", layout.group, "left"), *layout.columns[1:]]
    filled = {column: cells for column in columns if any(cells := [column.cell(one) for one in findings])}
    right = [place for place, column in enumerate(filled) if column.justify == "right"]
    altered = [(key, words.value(old), words.value(new)) for key, old, new in layout.altered]
    blocks = [
        f"**{escape(words.conclusion(diff))}**",
        markdown_text.table(
            [column.header for column in filled], list(zip(*filled.values(), strict=True)), right
        ),
        "\n".join(f"- Row {numbers}: {escape(text)}" for numbers, text in layout.notes(findings)),
        escape(" ".join([*words.method(diff), *words.caveats(diff)])),
        "\n".join(f"- {escape(origin)}" for origin in layout.origins),
        markdown_text.table(["changed", "old", "new"], altered)
        if altered
        else "The environment and settings are the same.",
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"
