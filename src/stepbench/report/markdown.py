"""Results as Markdown for a pull request."""

import textwrap
from collections.abc import Iterator, Sequence

from stepbench.report.document import Block, Code, Notes, Paragraph, Table
from stepbench.report.markdown_text import Struck, code_block, escape, table
from stepbench.report.outline import NO_COMMAND, Report


def markdown(reports: Sequence[Report]) -> str:
    return "\n\n".join(part for report in reports for part in _parts(report, len(reports) > 1)) + "\n"


def _parts(report: Report, one_of_many: bool) -> Iterator[str]:
    yield f"### {escape(report.title + f' ({report.file})' * one_of_many)}"
    yield f"**{escape(report.document.opening)}**"
    if report.document.heading:
        yield escape("\n".join(report.document.heading))
    yield from (f"> {escape(text)}" for text in report.caveats)
    chapters = [*report.leading, *([[report.failures]] if report.failures else []), *report.following]
    for block in (block for chapter in chapters for block in chapter):
        yield from _block(block)
    yield "#### To reproduce it"
    yield code_block(report.command, "sh") if report.command else NO_COMMAND
    yield "<details><summary>Environment and settings</summary>"
    for name, facts in (("environment", report.environment), ("setting", report.settings)):
        if facts:
            yield table([name, "value"], facts)
    yield "</details>"


def _block(block: Block) -> Iterator[str]:
    if title := block.title or block.topic:
        yield f"#### {escape(title)}"
    match block:
        case Table():
            yield from _tables(block)
        case Notes():
            yield "\n".join(
                f"- {f'**{escape(key)}**: ' * bool(key)}{escape(text)}" for key, text in block.entries
            )
        case Paragraph():
            yield escape(block.text)
        case Code():
            yield code_block(textwrap.dedent(block.text), block.language)


def _tables(block: Table) -> Iterator[str]:
    columns = block.filled()
    right = [place for place, column in enumerate(columns) if column.justify == "right"]
    for section in block.briefly():
        if block.section_title:
            yield f"**{escape(block.section_title(section[0]))}**"
        lines = (
            [(Struck if one.is_void(item) else str)(one.cell(item)) for one in columns] for item in section
        )
        yield table([column.header for column in columns], lines, right)
