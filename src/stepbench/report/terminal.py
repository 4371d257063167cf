"""Results and plans in a terminal."""

import dataclasses
from collections.abc import Sequence

from rich.console import Console

from stepbench.core.results import Results, Row
from stepbench.core.tuned import Tuning
from stepbench.report.document import Column, Paragraph, number_column
from stepbench.report.labels import Labels, groups
from stepbench.report.notes import notes, shortfalls
from stepbench.report.printing import print_document
from stepbench.report.tables import plain, print_notes, print_table
from stepbench.report.tuning import space_document
from stepbench.report.views import document_of


def print_results(results: Results, console: Console) -> None:
    document = document_of(results)
    if results.command in ("run", "optim") and (caveats := " ".join(shortfalls(results))):
        document = dataclasses.replace(document, blocks=[*document.blocks, Paragraph(caveats, aside=True)])
    print_document(document, console)


def print_plan(rows: Sequence[Row], console: Console, tuning: Tuning | None = None) -> None:
    if tuning:
        print_document(space_document(tuning), console)
        return
    labels = Labels(rows)
    runs = sum(row.status == "ok" for row in rows)
    console.print(plain(f"{runs} row{'s' * (runs != 1)} would run: {labels.shared(rows)}".rstrip(": ")))
    columns: list[Column[Row]] = [
        number_column(labels),
        Column("variant", labels.variant, "left"),
        Column("id", lambda row: row.id, "left"),
    ]
    print_table(console, columns, groups(rows), labels.group)
    print_notes(console, notes([row for row in rows if row.status != "ok"], labels))
