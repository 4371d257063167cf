"""What a report adds to the terminal's words, for a reader who did not run the command."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stepbench.core.numbers import size
from stepbench.core.results import Results, Row
from stepbench.report.document import Block, Column, Document, Notes, Table, number_column
from stepbench.report.notes import failure
from stepbench.report.tuning import set_up_names
from stepbench.report.views import document_of

NO_COMMAND = "The file does not record the command that made it."
_MOST_MODELS_NAMED = 3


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
    # Watch's conclusion and notes tell of its failures, rank by rank.
    failed = [row for row in document.rows if failure(row, document.labels) and results.command != "watch"]
    if results.tuning:  # a trial that an estimate ruled out did not fail
        failed = [row for row in failed if row.source == "measured"]
    told = {failure(row, document.labels) for row in failed}
    chapters = replace(document, blocks=[_without(block, told) for block in document.blocks]).chapters()
    return Report(
        file,
        results,
        document,
        document.title or _title(results),
        list(_caveats(results)),
        [chapter for chapter in chapters if chapter[0].leading],
        _failures(failed, results, document) if failed else None,
        [chapter for chapter in chapters if not chapter[0].leading],
        shlex.join(results.command_line) if results.command_line else None,
        list(_facts(results.environment)),
        list(_facts(results.settings)),
    )


def _title(results: Results) -> str:
    models = list(dict.fromkeys(row.model for row in results.rows))
    named = ", ".join(models) if len(models) <= _MOST_MODELS_NAMED else f"{len(models):,} models"
    return f"stepbench {results.command}: {named}".removesuffix(": ")


def _caveats(results: Results) -> Iterator[str]:
    if results.command == "estimate":
        yield "These figures are estimates. Nothing was measured on a GPU."
    if results.tuning:
        return
    if count := len(results.unfinished):
        yield f"The command stopped early, with {count:,} row{'s' * (count != 1)} unfinished."
    if any(row.interval == "within-process" for row in results.rows):
        which = "Intervals" if len({row.interval for row in results.rows} - {None}) == 1 else "Some intervals"
        yield f"{which} come from one process, so they leave out how much another run would differ."


def _without(block: Block, texts: set[str]) -> Block:
    if isinstance(block, Notes):
        return replace(block, entries=[entry for entry in block.entries if entry[1] not in texts])
    return block


def _failures(rows: Sequence[Row], results: Results, document: Document) -> Table:
    labels = document.labels
    columns: list[Column[Row]] = [
        number_column(labels),
        Column("row", set_up_names(results) if results.tuning else labels.whole, "left"),
        Column("reason", lambda row: failure(row, labels), "left"),
    ]
    return Table(columns, [rows], title="Failed rows")


def _facts(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if value is None or value == {}:
            continue
        if isinstance(value, int) and key.endswith(("_bytes", "_memory")):
            yield key.removesuffix("_bytes"), size(value)
        elif isinstance(value, dict):
            yield key, "\n".join(f"{name}: {_text(item)}" for name, item in value.items())
        else:
            yield key, _text(value)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
