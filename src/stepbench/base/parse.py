"""Parsers for option values, which arrive as flag text, YAML values or Python values."""

import contextlib
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from stepbench.base.errors import UsageError, unknown
from stepbench.base.limits import require_shallow, require_small_grid, too_deep

Parser = Callable[[Any], Any]

_ON = ("on", "true", "yes", "1")
_OFF = ("off", "false", "no", "0")
_CONSTANTS = {"true": True, "false": False, "null": None}
FRACTION = r"[-+]?(?:(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)"


def word(raw: object) -> str:
    """Return the value as lower-case text.

    A bool becomes `on` or `off`, because YAML reads those as bools.
    """
    if isinstance(raw, bool):
        return "on" if raw else "off"
    return str(raw).strip().lower()


def is_off(raw: object) -> bool:
    return raw is None or word(raw) in ("off", "none", "false", "no")


def or_off(parser: Parser) -> Parser:
    """Extend a parser to accept `off` and its synonyms."""
    return lambda raw: "off" if is_off(raw) else parser(raw)


def choice(choices: Sequence[str], aliases: Mapping[str, str] | None = None) -> Callable[[object], str]:
    """Return a parser for one of the choices, or an alias of one."""

    def parse(raw: object) -> str:
        text = word(raw).replace("_", "-")
        text = (aliases or {}).get(text, text)
        if text not in choices:
            raise unknown("value", raw, choices)
        return text

    return parse


def boolean(raw: object) -> bool:
    if word(raw) not in _ON + _OFF:
        raise unknown("value", raw, ("off", "on"))
    return word(raw) in _ON


def integer(least: int, most: int = 2**31 - 1) -> Callable[[object], int]:
    def parse(raw: object) -> int:
        value = _whole(raw)
        if not least <= value <= most:
            bound = f"at least {least}" if value < least else f"at most {most}"
            raise UsageError(f"{value} is out of range: it must be {bound}.")
        return value

    return parse


def _whole(raw: object) -> int:
    """Parse an integer. 1e5 and 8.0 are accepted, but not 1.000, which means a thousand in some locales."""
    text = str(raw).strip()
    with contextlib.suppress(ValueError):
        if re.fullmatch(FRACTION, text) and float(text).is_integer() and not re.search(r"\.\d{3}$", text):
            return int(float(text))
        return int(text)
    raise UsageError(f"{raw!r} is not a whole number.")


def number(raw: object) -> float:
    try:
        value = float(str(raw))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise UsageError(f"{raw!r} is not a number.")
    return value


def positive(raw: object) -> float:
    value = number(raw)
    if value <= 0:
        raise UsageError(f"{raw} is out of range: it must be above 0.")
    return value


def size(raw: object) -> int:
    """Parse a size such as 40GB or 24GiB into bytes. A number without a unit is bytes."""
    found = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?) *(?:([kmgt])(i?)b|b)?", word(raw))
    if not found:
        raise UsageError(f"{raw!r} is not a size, such as 40GB or 24GiB.")
    value: float = float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
    if not 1 <= value <= 10**18:
        raise UsageError(f"{raw} is out of range. Give a size with its unit, such as 40GB or 24GiB.")
    return round(value)


def memory_size(raw: object) -> int:
    if (value := size(raw)) < 10**6:
        raise UsageError(f"{raw} is no GPU's memory. Give a size with its unit, such as 40GB or 24GiB.")
    return value


def literal(text: str) -> Any:
    """Parse the text as JSON, a Python constant or a tuple.

    If it is none of those, return the text itself.
    """
    # As text, "False" would be true.
    if text == "None" or text.lower() in _CONSTANTS:
        return _CONSTANTS.get(text.lower())
    source = f"[{text[1:-1]}]" if text.startswith("(") and text.endswith(")") else text
    try:
        value = float(text) if re.fullmatch(FRACTION, text) else json.loads(source)
        json.dumps(value, allow_nan=False)
    except ValueError:
        return text
    except RecursionError:
        raise too_deep("the value") from None
    return value


def comma_list(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    commas, depth, quoted, escaped = [-1], 0, False, False
    for place, char in enumerate(text):
        if char == "," and depth <= 0 and not quoted:
            commas.append(place)
        elif char == '"' and not escaped:
            quoted = not quoted
        elif not quoted:
            depth += (char in "[({") - (char in "])}")
        escaped = char == "\\" and not escaped
    items = [text[start + 1 : end].strip() for start, end in itertools.pairwise([*commas, len(text)])]
    if re.fullmatch(r"\d{1,3}(,\d{3})+", text.strip()) and any(item.startswith("0") for item in items[1:]):
        raise UsageError(f"{text} would be {len(items)} values. For one, write {text.replace(',', '')}.")
    if not all(items):
        raise UsageError(f"{text!r} has an empty item.")
    return items


def listed(raw: object) -> list[Any]:
    """Return the items of a list, tuple or range, or a list of the single value."""
    if isinstance(raw, range):
        require_small_grid([-((raw.start - raw.stop) // raw.step)])
    items = list(raw) if isinstance(raw, list | tuple | range) else [raw]
    if not items:
        raise UsageError("the list is empty.")
    return items


def assignments(raw: object, value_of: Callable[[str], Any] = literal) -> dict[str, list[Any]]:
    """Parse `KEY=V1,V2` entries, or a mapping, into the values to try for each key."""
    found: dict[str, list[Any]] = {}
    for entry in raw if isinstance(raw, list | tuple) else [raw]:
        if isinstance(entry, str):
            key, equals, text = entry.partition("=")
            if key.strip() and equals:
                entry = {key.strip(): text}
        if not isinstance(entry, Mapping):
            raise UsageError(f"{entry!r} is not of the form KEY=VALUE.")
        for key, given in entry.items():
            values = (
                [value_of(item) for item in comma_list(given)] if isinstance(given, str) else listed(given)
            )
            for value in values:
                require_shallow(value, f"the value of {key}")
            try:
                found.setdefault(str(key), []).extend(json.loads(json.dumps(values, allow_nan=False)))
            except (TypeError, ValueError):
                raise UsageError(f"the value of {key} must be expressible in JSON: {given!r}.") from None
    return found


def require_text(value: object) -> None:
    """Reject surrogates and NUL characters, which no file name or results file can hold."""
    if re.search(r"[\ud800-\udfff]|(?<!\\)\\u0000", json.dumps(value, ensure_ascii=False, default=str)):
        raise UsageError(f"{value!r} is not valid UTF-8 text.")


def require_booleans(given: Mapping[str, Any], defaults: Mapping[str, Any], owner: str) -> None:
    """Reject text such as "off" for an argument whose default is a bool. As a string, it would be true."""
    for key, value in given.items():
        if isinstance(value, str) and isinstance(defaults.get(key), bool) and word(value) in _ON + _OFF:
            raise UsageError(f"{owner}'s {key} must be true or false, not {value!r}.")


def path(raw: object) -> Path:
    if not isinstance(raw, str | os.PathLike) or not str(raw) or "\0" in str(raw):
        raise UsageError(f"{raw!r} is not a file name.")
    return Path(os.path.expanduser(raw))  # noqa: PTH111, since Path's own raises for an unknown user
