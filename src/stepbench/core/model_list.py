"""`@file` and `@suite:NAME`: several models in one argument."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from stepbench.core import parse
from stepbench.core.errors import UsageError, unknown
from stepbench.core.files import read_text
from stepbench.core.limits import DEEPEST, LONGEST_LINE, MOST_ROWS, TYPED_FILE_BYTES, BeyondLimit, too_deep
from stepbench.core.model_spec import ModelSpec, parse_model
from stepbench.core.suites import SUITES

_SUITE = "@suite:"
_COMMENT = re.compile(r"(^|\s)#.*")
_WITH_BATCH = re.compile(r"""(?P<model>.*?[^\s,;])[\s,;]+["']?(?P<batch>[-+]?\d[\d.]*)["']?""")
_HEADER = re.compile(r"""["']?(model|name)\w*["']?[\s,;]+["']?batch[\w ]*["']?""", re.IGNORECASE)
_AROUND = " \t\xa0\u200b\ufeff"  # joined files have a BOM within


def expand(text: str) -> list[ModelSpec]:
    """The models that one MODEL argument stands for."""
    text = text.strip()
    return list(_list(text, Path(), ())) if text.startswith("@") else [parse_model(text)]


def _list(argument: str, folder: Path, within: tuple[Path, ...]) -> Iterable[ModelSpec]:
    if argument.lower().startswith(_SUITE):
        name = parse.word(argument[len(_SUITE) :])
        if name not in SUITES:
            raise unknown("suite", name, SUITES)
        return _entries(SUITES[name], argument, folder, within)
    if argument == "@":
        raise UsageError("@ needs a file after it, as in @models.txt.")
    path = folder / parse.path(argument[1:].strip())
    lines = read_text(path, TYPED_FILE_BYTES).splitlines()
    if path.resolve() in within:
        raise UsageError(f"{path} includes itself.")
    if len(within) >= DEEPEST:
        raise too_deep(f"the list {path}")
    entries = _entries(lines, str(path), path.parent, (*within, path.resolve()))
    found = list(itertools.islice(entries, MOST_ROWS + 1))
    if not found:
        raise UsageError(f"{path} names no model.")
    if len(found) > MOST_ROWS:
        raise BeyondLimit(f"{path} names too many models: the limit is {MOST_ROWS:,}. Split it up.")
    return found


def _entries(
    lines: Iterable[str], source: str, folder: Path, within: tuple[Path, ...]
) -> Iterator[ModelSpec]:
    for number, line in enumerate(lines, 1):
        if len(line) > LONGEST_LINE:
            raise BeyondLimit(f"line {number} of {source} is over the limit of {LONGEST_LINE:,} characters.")
        text = _COMMENT.sub("", line.strip(_AROUND)).strip(_AROUND + ",;")
        if not text or _HEADER.fullmatch(text):
            continue
        try:
            yield from _list(text, folder, within) if text.startswith("@") else [_entry(text, folder)]
        except BeyondLimit:
            raise
        except UsageError as error:
            yield ModelSpec(text, "invalid", f"line {number} of {source}: {error}", listed=True)


def _entry(text: str, folder: Path) -> ModelSpec:
    batch = None
    if (found := _WITH_BATCH.fullmatch(text)) and not _is_model_folder(text, folder):
        try:
            text, batch = found["model"], parse.integer(1)(found["batch"])
        except UsageError as error:
            raise UsageError(f"the batch size {error}") from None
    return dataclasses.replace(parse_model(text.strip("\"'"), folder), listed=True, batch=batch)


def _is_model_folder(text: str, folder: Path) -> bool:
    """Its name may end in a number, as in `run 2`."""
    try:
        return any((base / text / "config.json").is_file() for base in (Path(), folder))
    except OSError:
        return False
