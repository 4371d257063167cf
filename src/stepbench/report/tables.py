"""Tables for a terminal of 80 columns."""

from collections.abc import Callable, Sequence
from typing import Generic, Literal, NamedTuple, TypeVar

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stepbench.report.labels import printable

_STYLES = {
    "faster": "green",
    "slower": "red",
    "unclear": "yellow",
    "yes": "green",
    "no": "red",
    "marginal": "yellow",
    "mismatch": "bold red",
    "non-finite": "bold red",
}
_NARROWEST_LABEL = 14

T = TypeVar("T")


class Column(NamedTuple, Generic[T]):
    header: str
    cell: Callable[[T], str]
    justify: Literal["left", "right"] = "right"


def plain(text: str, style: str = "") -> Text:
    """Never read as markup."""
    return Text(printable(text), style=style)


def print_notes(
    console: Console, notes: Sequence[tuple[str, str]], title: str = "", gap: bool = True
) -> None:
    if notes:
        if gap:
            console.print()
        if title:
            console.print(plain(title, "bold"))
        grid = Table.grid(padding=(0, 2))
        grid.add_column(justify="right", max_width=16)
        grid.add_column(overflow="fold")
        for numbers, text in notes:
            grid.add_row(numbers, plain(text))
        print_trimmed(console, grid)


def print_table(
    console: Console,
    columns: Sequence[Column[T]],
    sections: Sequence[Sequence[T]],
    title: Callable[[T], str] | None = None,
) -> None:
    """Empty columns are left out. Figures are never cut: the widest left-aligned column wraps."""
    rows = [row for section in sections for row in section]
    cells = {column: {id(row): printable(column.cell(row)) for row in rows} for column in columns}
    widths = {
        column: max(map(cell_len, [column.header, *texts.values()]))
        for column, texts in cells.items()
        if any(texts.values())
    }
    wrapping = max(
        (column for column in widths if column.justify == "left"), key=widths.__getitem__, default=None
    )
    excess = sum(widths.values()) + 2 * (len(widths) - 1) - console.width
    gap = 2
    if excess > 0 and wrapping:
        gap, excess = 1, excess - (len(widths) - 1)
        widths[wrapping] = max(min(widths[wrapping], _NARROWEST_LABEL), widths[wrapping] - max(excess, 0))

    def lines(entries: Sequence[Sequence[Text]]) -> None:
        grid = Table.grid(padding=(0, gap))
        for column, width in widths.items():
            grid.add_column(justify=column.justify, width=width, overflow="fold")
        for entry in entries:
            grid.add_row(*entry)
        print_trimmed(console, grid)

    lines([[Text(column.header, style="dim") for column in widths]])
    for section in sections:
        if title:
            console.print(plain(title(section[0]), "bold"))
        texts = [[cells[column][id(row)] for column in widths] for row in section]
        lines([[Text(text, style=_STYLES.get(text, "")) for text in line] for line in texts])


def print_trimmed(console: Console, content: Table | Text) -> None:
    """Without the spaces that pad each line, which get in the way when output is pasted."""
    for segments in console.render_lines(content, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)
