"""A script as a MODEL: its path, then its arguments, in which `{key}` stands for a value of `--set`."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from stepbench.base.errors import UsageError

_SCRIPT = re.compile(r"""(["']?)(.+?\.py)\1(?:\s+(.*))?""", re.DOTALL)
_KEY = re.compile(r"\{\{([A-Za-z_][\w.-]*)\}\}|\{([A-Za-z_][\w.-]*)\}")  # `{{name}}` is the text `{name}`


def is_script(model: str) -> bool:
    """Whether a MODEL argument, or a row's `model`, names a script."""
    return bool(_SCRIPT.fullmatch(model))


def without_arguments(model: str) -> str:
    """A script's path. Any other MODEL stays as it is."""
    return found[2] if (found := _SCRIPT.fullmatch(model)) else model


def split(model: str) -> tuple[str, list[str]]:
    """The script's path and its arguments. Quotes group words as in a shell, and nothing is expanded."""
    found = _SCRIPT.fullmatch(model)
    assert found
    try:
        return found[2], shlex.split((found[3] or "").replace("\\\n", " "))
    except ValueError as error:
        raise UsageError(f"cannot read the arguments of {found[2]}: {str(error).lower()}.") from None


def keys_in(arguments: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(found[2] for word in arguments for found in _KEY.finditer(word) if found[2]))


def filled(arguments: Sequence[str], values: Mapping[str, Any]) -> list[str]:
    """The arguments with each `{key}` replaced. A value stays within its argument, whatever it contains."""

    def text(found: re.Match[str]) -> str:
        return f"{{{found[1]}}}" if found[1] else as_argument(values[found[2]])

    return [_KEY.sub(text, word) for word in arguments]


def as_argument(value: Any) -> str:
    """A value as the script gets it. A list or a dict from Python or a config file becomes JSON."""
    return json.dumps(value) if isinstance(value, list | dict) else str(value)


def value_of(text: str) -> Any:
    """A typed value of `--set`. It is a number only if the script would still get the same text."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    is_same = type(value) in (int, float) and abs(value) < float("inf") and str(value) == text
    return value if is_same or isinstance(value, str) else text
