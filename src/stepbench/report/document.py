"""What a report says, apart from its form. The terminal, Markdown and HTML all show one of these."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from stepbench.core.results import Row
from stepbench.report.labels import Labels

T = TypeVar("T")

TONES = {
    **dict.fromkeys(("faster", "yes"), "good"),
    **dict.fromkeys(("slower", "no"), "bad"),
    **dict.fromkeys(("unclear", "marginal"), "doubtful"),
    **dict.fromkeys(("mismatch", "non-finite"), "wrong"),
}


class Column(NamedTuple, Generic[T]):
    header: str
    cell: Callable[[T], str]
    justify: Literal["left", "right"] = "right"
    bar: Callable[[T], float] | None = None  # a share from 0 to 1, which a page draws beside the text
    numeric: bool = False  # it holds figures, though it is aligned left
    in_full: Callable[[T], str] | None = None  # where the cell is shortened

    def is_void(self, item: T) -> bool:
        """A figure of a row that failed the check, which reports strike out."""
        is_figure = self.numeric or (self.justify == "right" and self.header != "#")
        return is_figure and isinstance(item, Row) and item.failed_check


class Sparkline(str):
    """A curve in block characters. A page leaves it out, since it draws the curve."""

    BARS = "▁▂▃▄▅▆▇█"


@dataclass(frozen=True)
class Block:
    _: KW_ONLY
    title: str = ""
    topic: str = ""  # a title that the terminal does without. With neither, a block continues the one before
    gap: bool = True  # a blank line before it in the terminal
    leading: bool = False  # a page shows it, and what continues it, ahead of the rest


@dataclass(frozen=True)
class Paragraph(Block):
    text: str
    aside: bool = False
    unbroken: bool = False  # the terminal does not wrap it, for the sake of a path


@dataclass(frozen=True)
class Code(Block):
    """Never wrapped, so that it can be pasted."""

    text: str
    language: str


@dataclass(frozen=True)
class Notes(Block):
    entries: Sequence[tuple[str, str]]
    justify: Literal["left", "right"] = "right"


@dataclass(frozen=True)
class Table(Block):
    columns: Sequence[Column[Any]]
    sections: Sequence[Sequence[Any]]
    section_title: Callable[[Any], str] | None = None
    sortable: bool = True
    brief: int | None = None  # the lines of a section that the terminal and Markdown show

    def briefly(self) -> list[Sequence[Any]]:
        return [section[: self.brief] for section in self.sections]

    def filled(self) -> list[Column[Any]]:
        """The columns that are not empty."""
        return [one for one in self.columns if any(one.cell(item) for part in self.sections for item in part)]


@dataclass(frozen=True)
class Document:
    rows: Sequence[Row]
    labels: Labels
    heading: Sequence[str]
    blocks: Sequence[Block]
    conclusion: str = ""
    summary: str = ""  # it opens a report where the terminal ends with no conclusion
    title: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "heading", [line for line in self.heading if line])
        object.__setattr__(self, "blocks", [block for block in self.blocks if not _is_empty(block)])

    @property
    def opening(self) -> str:
        return self.conclusion or self.summary

    def chapters(self) -> list[list[Block]]:
        """Each titled block with those that continue it, the leading ones first."""
        found: list[list[Block]] = []
        for block in self.blocks:
            if block.title or block.topic or not found:
                found.append([])
            found[-1].append(block)
        return sorted(found, key=lambda chapter: not chapter[0].leading)


def _is_empty(block: Block) -> bool:
    if isinstance(block, Table):
        return not any(block.sections)
    return isinstance(block, Notes) and not block.entries


def number_column(labels: Labels) -> Column[Row]:
    return Column("#", lambda row: str(labels.number(row.id)))
