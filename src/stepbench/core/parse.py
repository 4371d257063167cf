"""Parsers for option values, which arrive as flag text, YAML values or Python values."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stepbench.core.errors import UsageError, unknown

Parser = Callable[[Any], Any]

_ON = ("on", "true", "yes", "1")
_OFF = ("off", "false", "no", "0")
_PYTHON_LITERALS = {"True": True, "False": False, "None": None}


def word(raw: object) -> str:
    """Lower-case text. YAML reads a bare `on` or `off` as a bool."""
    if isinstance(raw, bool):
        return "on" if raw else "off"
    return str(raw).strip().lower()


def is_off(raw: object) -> bool:
    return raw is None or word(raw) in ("off", "none", "false", "no")


def or_off(parser: Parser) -> Parser:
    return lambda raw: "off" if is_off(raw) else parser(raw)


def choice(choices: Sequence[str], aliases: Mapping[str, str] | None = None) -> Callable[[object], str]:
    def parse(raw: object) -> str:
        text = word(raw).replace("_", "-")
        text = (aliases or {}).get(text, text)
        if text not in choices:
            raise unknown("value", raw, choices)
        return text

    return parse


def switch(raw: object) -> bool:
    if word(raw) not in _ON + _OFF:
        raise unknown("value", raw, ("off", "on"))
    return word(raw) in _ON


def integer(least: int, most: int = 2**31 - 1) -> Callable[[object], int]:
    def parse(raw: object) -> int:
        try:
            value = int(str(raw))
        except ValueError:
            raise UsageError(f"{raw!r} is not a whole number.") from None
        if not least <= value <= most:
            bound = f"at least {least}" if value < least else f"at most {most}"
            raise UsageError(f"{value} is out of range: it must be {bound}.")
        return value

    return parse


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
    """Bytes. A bare number is bytes too."""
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
    """JSON where the text is JSON, else the text itself."""
    # As text, "False" would be true.
    if text in _PYTHON_LITERALS:
        return _PYTHON_LITERALS[text]
    source = f"[{text[1:-1]}]" if text.startswith("(") and text.endswith(")") else text
    try:
        value = json.loads(source)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    return value


def comma_list(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    items, depth, quoted, escaped = [""], 0, False, False
    for char in text:
        if char == "," and depth <= 0 and not quoted:
            items.append("")
            continue
        items[-1] += char
        if char == '"' and not escaped:
            quoted = not quoted
        elif not quoted:
            depth += (char in "[({") - (char in "])}")
        escaped = char == "\\" and not escaped
    items = [item.strip() for item in items]
    if not all(items):
        raise UsageError(f"{text!r} has an empty item.")
    return items


def listed(raw: object) -> list[Any]:
    items = list(raw) if isinstance(raw, list | tuple | range) else [raw]
    if not items:
        raise UsageError("the list is empty.")
    return items


def assignments(raw: object) -> dict[str, list[Any]]:
    """`KEY=V1,V2` texts, or a mapping, as the values to try for each key."""
    found: dict[str, list[Any]] = {}
    for entry in raw if isinstance(raw, list | tuple) else [raw]:
        if isinstance(entry, str):
            key, equals, text = entry.partition("=")
            if not (key.strip() and equals):
                raise UsageError(f"{entry!r} is not of the form KEY=VALUE.")
            entry = {key.strip(): text}
        if not isinstance(entry, Mapping):
            raise UsageError(f"{entry!r} is not of the form KEY=VALUE.")
        for key, given in entry.items():
            values = (
                [literal(item) for item in comma_list(given)] if isinstance(given, str) else listed(given)
            )
            try:
                found.setdefault(str(key), []).extend(json.loads(json.dumps(values, allow_nan=False)))
            except (TypeError, ValueError):
                raise UsageError(f"the value of {key} must be expressible in JSON: {given!r}.") from None
    return found
