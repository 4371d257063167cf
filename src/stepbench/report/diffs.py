"""A diff in a terminal, and in Markdown."""

from collections.abc import Sequence

from rich.console import Console

from stepbench.report import diff_words as words
from stepbench.report.document import Block, Column, Document, Notes, Paragraph, Table
from stepbench.report.labels import Labels
from stepbench.report.markdown_text import escape, table
from stepbench.report.printing import print_document
from stepbench.study.gate import surroundings
from stepbench.study.gate.diff import Diff
from stepbench.study.gate.findings import Finding

_MOST_ROWS, _MOST_CHANGES, _MOST_NUMBERS = 50, 30, 4
_UNCHANGED = "The environment and settings are the same."


class DiffReport:
    def __init__(self, diff: Diff, files: Sequence[str]) -> None:
        self._diff = diff
        self._rows = list({finding.pair.row.id: finding.pair.row for finding in diff.findings}.values())
        self._labels = Labels(self._rows)
        self._numbers = {id(finding): str(number) for number, finding in enumerate(diff.findings, 1)}
        self._origins = [
            f"{side} {', '.join(filter(None, [file, words.origin(results)]))}"
            for side, file, results in zip(("OLD", "NEW"), files, (diff.old, diff.new), strict=True)
        ]
        self._altered = [
            (key, words.value(old), words.value(new))
            for key, old, new in surroundings.of_runs(diff.old, diff.new)
        ]
        self._columns: list[Column[Finding]] = [
            Column("#", lambda finding: self._numbers[id(finding)]),
            Column("variant", lambda finding: words.name(finding, self._labels), "left"),
            Column("step ms", words.step_cell),
            Column("against baseline" if diff.host_differences else "change", words.time_cell),
            Column("memory", words.memory_cell),
            Column("verdict", lambda finding: words.verdict(finding, diff), "left"),
        ]

    def print(self, console: Console) -> None:
        diff, shown = self._diff, self._diff.findings
        if len(shown) > _MOST_ROWS:
            notable = (one for one in shown if not one.regressions and words.verdict(one, diff) != "passes")
            shown = [*diff.regressed, *notable][:_MOST_ROWS]
        sections: dict[str, list[Finding]] = {}
        for finding in shown:
            sections.setdefault(self._group(finding), []).append(finding)
        changed = [f"  {key}: {old} → {new}" for key, old, new in self._altered]
        if len(changed) > _MOST_CHANGES:
            changed[_MOST_CHANGES:] = [f"  and {len(changed) - _MOST_CHANGES:,} more"]
        closing = list(words.caveats(diff))
        if rest := len(diff.findings) - len(shown):
            closing.insert(0, f"{rest:,} rows are not listed here. --out FILE.md lists all.")
        blocks: list[Block] = [
            Paragraph("\n".join(changed), title="Changed") if changed else Paragraph(_UNCHANGED),
            Table(self._columns, list(sections.values()), self._group),
            Notes(self._notes(shown)),
            *(Paragraph(text, gap=not place) for place, text in enumerate(closing)),
        ]
        heading = [*self._origins, *words.method(diff)]
        print_document(Document(self._rows, self._labels, heading, blocks, words.conclusion(diff)), console)

    def markdown(self) -> str:
        """One table with the regressions first, since they are what a pull request's reader looks for."""
        diff = self._diff
        findings = sorted(diff.findings, key=lambda finding: not finding.regressions)
        number, *others = self._columns
        columns = Table([number, Column("model", self._group, "left"), *others], [findings]).filled()
        parts = [
            f"**{escape(words.conclusion(diff))}**",
            table(
                [column.header for column in columns],
                ([column.cell(finding) for column in columns] for finding in findings),
                [place for place, column in enumerate(columns) if column.justify == "right"],
            ),
            "\n".join(f"- **{numbers}**: {escape(text)}" for numbers, text in self._notes(findings)),
            escape(" ".join([*words.method(diff), *words.caveats(diff)])),
            escape("\n".join(self._origins)),
            table(["changed", "old", "new"], self._altered) if self._altered else _UNCHANGED,
        ]
        return "\n\n".join(filter(None, parts)) + "\n"

    def _group(self, finding: Finding) -> str:
        return self._labels.group(finding.pair.row)

    def _notes(self, findings: Sequence[Finding]) -> list[tuple[str, str]]:
        """Each once, with the numbers of its rows."""
        numbers: dict[str, list[str]] = {}
        for finding in findings:
            for text in words.remarks(finding):
                numbers.setdefault(text, []).append(self._numbers[id(finding)])
        return [
            (", ".join(rows) if len(rows) <= _MOST_NUMBERS else f"{rows[0]} and {len(rows) - 1:,} more", text)
            for text, rows in numbers.items()
        ]
