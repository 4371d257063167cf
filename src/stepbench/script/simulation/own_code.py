"""Read the user's source files, to see what a script has yet to run."""

import ast
import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from stepbench.base.folders import imported_user_files

Line = tuple[str, int]  # a file, and the line's number
Function = ast.FunctionDef | ast.AsyncFunctionDef


class Site(NamedTuple):
    """Some lines of one of the user's files."""

    file: str
    first: int
    last: int

    @classmethod
    def of(cls, file: str, node: ast.expr | ast.stmt) -> "Site":
        return cls(file, node.lineno, node.end_lineno or node.lineno)

    def has_any(self, lines: Collection[Line]) -> bool:
        return any((self.file, number) in lines for number in range(self.first, self.last + 1))

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.first}"


def stack() -> list[Line]:
    """The lines that are running, from the innermost."""
    frame, lines = sys._getframe(1), []
    while frame.f_back:
        frame = frame.f_back
        lines.append((frame.f_code.co_filename, frame.f_lineno))
    return lines


def files() -> list[str]:
    """The script and the user's modules. At exit, Python no longer names the script's file."""
    script = sys.modules["__main__"].__dict__.get("__file__") or str(Path(sys.argv[0]).absolute())
    return list(dict.fromkeys([script, *imported_user_files()]))


@functools.cache
def tree(file: str) -> ast.Module:
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        return ast.parse(Path(file).read_bytes())
    return ast.Module([], [])


def name_of(node: ast.AST) -> str | None:
    """The last name in a variable, an attribute, or what a call calls."""
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", None) or getattr(node, "id", None)


def calls_in(node: ast.AST) -> Iterator[ast.Call]:
    return (part for part in ast.walk(node) if isinstance(part, ast.Call))


@functools.cache
def used_nodes(own: tuple[str, ...]) -> list[tuple[str, ast.AST]]:
    """All the nodes of these files, but for those of functions that the files never name."""
    named = {name_of(node) for file in own for node in ast.walk(tree(file))}
    found: list[tuple[str, ast.AST]] = [(file, tree(file)) for file in own]
    for file, node in found:
        found += [(file, part) for part in ast.iter_child_nodes(node) if _may_run(part, named)]
    return found


def _may_run(node: ast.AST, named: set[str | None]) -> bool:
    is_for_frameworks = isinstance(node, Function) and node.name.startswith(("__", "on_", "forward"))
    return not isinstance(node, Function) or node.name in named or is_for_frameworks


def functions_that(does: Callable[[ast.Call], bool]) -> set[str]:
    """The names of the user's functions that make such a call, themselves or through each other."""
    functions = [node for _, node in used_nodes(tuple(files())) if isinstance(node, Function)]
    found, count = set[str](), -1
    while count != (count := len(found)):
        found |= {f.name for f in functions if any(does(c) or name_of(c) in found for c in calls_in(f))}
    return found


class Place(NamedTuple):
    """Where one running line is within its function."""

    file: str
    statement: ast.stmt
    loops: list[Site]  # that it is in
    following: list[ast.stmt]  # that come after it, at any level


def places(lines: Collection[Line]) -> Iterator[Place]:
    """The places of those lines that are the user's."""
    own = files()
    for file, number in lines:
        if file in own and (place := _place(file, number)):
            yield place


@functools.cache
def _place(file: str, number: int) -> Place | None:
    node: ast.AST = tree(file)
    statement, loops, following = None, list[Site](), list[ast.stmt]()
    while inner := _part_with(node, number):
        node, later = inner
        following += later
        if isinstance(node, Function | ast.ClassDef):
            loops, following = [], []
        elif isinstance(node, ast.For | ast.While):
            loops.append(Site.of(file, node))
        statement = node if isinstance(node, ast.stmt) else statement
    return Place(file, statement, loops, following) if statement else None


def _part_with(node: ast.AST, number: int) -> tuple[ast.AST, list[ast.stmt]] | None:
    """The statement or handler directly within `node` that has this line, and the statements after it."""
    for field in ("body", "orelse", "handlers", "finalbody"):
        parts = getattr(node, field, ())
        for at, part in enumerate(parts):
            if part.lineno <= number <= part.end_lineno:
                return part, [later for later in parts[at + 1 :] if isinstance(later, ast.stmt)]
    return None
