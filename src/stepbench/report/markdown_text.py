"""Text, tables and code in GitHub's Markdown, in which a user's text stays text."""

import re
from collections.abc import Collection, Iterable, Sequence

from stepbench.report.labels import printable

# GitHub finds mentions, issues, addresses and emoji after it has undone backslashes, but never in code.
_LIVE = re.compile(
    r"((?:@[\w./:-]*\w|#\d+|\bGH-\d+|(?:\b\w{1,16}://|\bwww\.)[\w./:%?=&#@~+-]*|(?<![^\W_]):[\w+-]+:)+)", re.I
)
_MARKUP = re.compile(r"[\\`*\[\]>|~$#]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = str.maketrans({"<": "&lt;", "&": "&amp;"})  # not every renderer takes a backslash for these
_LIST_MARK = re.compile(r"^(\d*)([-+=]|(?<=\d)[.)](?= |$))")


class Struck(str):
    """A table's cell that is struck out."""


def escape(text: str) -> str:
    """On one line, and safe in a table's cell, a heading, a list's item or a paragraph."""
    return "<br>".join(_line(line.strip()) for line in printable(text).strip().split("\n"))


def _line(text: str) -> str:
    parts = _LIVE.split(text)
    marked = (
        f"`{part}`" if place % 2 else _MARKUP.sub(r"\\\g<0>", part).translate(_ENTITIES)
        for place, part in enumerate(parts)
    )
    return _LIST_MARK.sub(r"\1\\\2", "".join(marked))


def table(headers: Sequence[str], lines: Iterable[Sequence[str]], right: Collection[int] = ()) -> str:
    """It escapes every cell. `right` holds the positions of the columns that are aligned right."""
    rule = ["--:" if place in right else ":--" for place in range(len(headers))]
    cells = [map(escape, headers), rule, *(map(_cell, line) for line in lines)]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _cell(text: str) -> str:
    return f"~~{escape(text)}~~" if text and isinstance(text, Struck) else escape(text)


def code_block(text: str, language: str = "") -> str:
    """The fence is longer than any within."""
    fence = "`" * max(3, max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence}{language}\n{printable(text)}\n{fence}"
