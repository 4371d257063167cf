"""A document in a terminal."""

from rich.console import Console

from stepbench.report.document import Block, Code, Document, Notes, Paragraph, Table
from stepbench.report.tables import plain, print_notes, print_table, print_trimmed


def print_document(document: Document, console: Console) -> None:
    if document.title:
        print_trimmed(console, plain(document.title, "bold"))
    for line in document.heading:
        print_trimmed(console, plain(line))
    for block in document.blocks:
        _print_block(block, console)
    if document.conclusion:
        console.print()
        print_trimmed(console, plain(document.conclusion, "bold"))


def _print_block(block: Block, console: Console) -> None:
    if block.gap:
        console.print()
    if block.title:
        print_trimmed(console, plain(block.title, "bold"))
    match block:
        case Table():
            print_table(console, block.columns, block.briefly(), block.section_title)
        case Notes():
            print_notes(console, block.entries, gap=False, justify=block.justify)
        case Code() | Paragraph(unbroken=True):
            console.print(plain(block.text), soft_wrap=True)
        case Paragraph():
            print_trimmed(console, plain(block.text, "dim" * block.aside))
