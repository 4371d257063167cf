"""What a report adds to the terminal's words, for a reader who did not run the command."""

import json
import shlex
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stepbench.core.numbers import ranges, size
from stepbench.core.results import Results, Row
from stepbench.report.document import Block, Column, Document, Notes, Table
from stepbench.report.labels import Labels
from stepbench.report.notes import failure, shortfalls
from stepbench.report.tuning import set_up_names
from stepbench.report.views import document_of

NO_COMMAND = "The file does not record the command that made it."
_MOST_NAMED = 3


@dataclass(frozen=True)
class Report:
    file: str
    results: Results
    document: Document
    title: str
    caveats: Sequence[str]
    leading: Sequence[Sequence[Block]]
    failures: Table | None
    following: Sequence[Sequence[Block]]
    command: str | None
    environment: Sequence[tuple[str, str]]
    settings: Sequence[tuple[str, str]]

    @property
    def estimated(self) -> bool:
        return self.results.command == "estimate"


def report_of(results: Results, file: str = "") -> Report:
    document = document_of(results)
    labels = document.labels
    # Watch's conclusion and notes tell of its failures, rank by rank.
    failed = [row for row in document.rows if failure(row, labels) and results.command != "watch"]
    if results.tuning:  # a trial that an estimate ruled out did not fail
        failed = [row for row in failed if row.source == "measured"]
    by_reason: dict[str, list[Row]] = {}
    for row in failed:
        by_reason.setdefault(failure(row, labels), []).append(row)
    name = set_up_names(results) if results.tuning and results.rows else labels.whole
    blocks = [_with_names(_without(block, by_reason), name) for block in document.blocks]
    chapters = replace(document, blocks=blocks).chapters()
    return Report(
        file,
        results,
        document,
        document.title or _title(results),
        list(_caveats(results)),
        [chapter for chapter in chapters if chapter[0].leading],
        _failures(by_reason, labels, name) if failed else None,
        [chapter for chapter in chapters if not chapter[0].leading],
        shlex.join(results.command_line) if results.command_line else None,
        list(_facts(results.environment)),
        list(_facts(results.settings)),
    )


def _title(results: Results) -> str:
    models = list(dict.fromkeys(row.model for row in results.rows))
    named = ", ".join(models) if len(models) <= _MOST_NAMED else f"{len(models):,} models"
    return f"stepbench {results.command}: {named}".removesuffix(": ")


def _caveats(results: Results) -> Iterator[str]:
    if results.command == "estimate":
        yield "These figures are estimates. Nothing was measured on a GPU."
    if not results.tuning:
        yield from shortfalls(results)


def _without(block: Block, texts: Container[str]) -> Block:
    if isinstance(block, Notes):
        return replace(block, entries=[entry for entry in block.entries if entry[1] not in texts])
    return block


def _with_names(block: Block, name: Callable[[Row], str]) -> Block:
    """Where the terminal has room for a row's number alone."""
    if not isinstance(block, Table) or not isinstance(block.sections[0][0], Row):
        return block
    number, *rest = block.columns
    if number.header != "#" or rest[0].header in ("variant", "set-up"):
        return block
    return replace(block, columns=[number, Column("row", name, "left"), *rest])


def _failures(by_reason: Mapping[str, Sequence[Row]], labels: Labels, name: Callable[[Row], str]) -> Table:
    def names(reason: str) -> str:
        rows = by_reason[reason]
        if len(rows) <= _MOST_NAMED:
            return "\n".join(map(name, rows))
        variants = set(map(labels.variant, rows))
        return f"{len(rows):,} rows" + (
            f", all {one}" if len(variants) == 1 and (one := variants.pop()) else ""
        )

    columns: list[Column[str]] = [
        Column("#", lambda reason: ranges([labels.number(row.id) for row in by_reason[reason]]), "left"),
        Column("row", names, "left"),
        Column("reason", str, "left"),
    ]
    return Table(columns, [list(by_reason)], title="Failed rows", sortable=False)


def _facts(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        words = key.replace("_", " ")
        if isinstance(value, int) and key.endswith(("_bytes", "_memory")):
            yield words.replace(" bytes", " size"), size(value)
        elif isinstance(value, dict) and value:
            yield words, "\n".join(f"{name}: {_text(item)}" for name, item in value.items())
        elif value not in (None, {}):
            yield words, _text(value)


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
