"""How much input is taken. docs/limits.md states each figure."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from stepbench.core.errors import UsageError

MOST_ROWS = 2000
DEEPEST = 32  # of values in values, and of lists in lists
MOST_YAML_VALUES = 100_000  # with each alias written out
LONGEST_LINE = 4096  # of a list
MOST_LAYERS, MOST_LABELS = 2000, 1_000_000

TYPED_FILE_BYTES = 10**6  # --config and lists
MODEL_CONFIG_BYTES = 100 * 10**6
RESULTS_BYTES = 2 * 10**9

_DEPTH = re.compile(r"(.*\.)?(num_hidden_layers|n_layer|depth)")
_COUNTS = (
    (re.compile(r"(.*[._])?(n_?layer|layers|depths?|blocks)"), MOST_LAYERS),
    (re.compile(r"(.*\.)?num_labels"), MOST_LABELS),
)


class BeyondLimit(UsageError):
    """Even within a list of models, it fails the command."""


def require_small_grid(sizes: Iterable[int]) -> None:
    rows = math.prod(sizes)
    if rows > MOST_ROWS:
        count = f"{rows:,}" if rows < 10**18 else "too many"
        raise BeyondLimit(f"the grid has {count} rows, and the limit is {MOST_ROWS:,}. Split it up.")


def require_shallow(value: object, what: str) -> None:
    """A value that contains itself is too deep as well."""
    level = [value]
    for _ in range(DEEPEST + 1):
        containers = {id(one): one for one in level if isinstance(one, Mapping | list | tuple)}.values()
        if not containers:
            return
        level = [item for one in containers for item in (one.values() if isinstance(one, Mapping) else one)]
    raise too_deep(what)


def too_deep(what: object) -> BeyondLimit:
    return BeyondLimit(f"{what} is nested too deeply: the limit is {DEEPEST} levels.")


def require_buildable(fields: Mapping[str, Any]) -> None:
    """Layers and labels are made one by one, so a few zeros too many would take hours and all the RAM."""
    for key, value in fields.items():
        if isinstance(value, Mapping):
            require_buildable(value)
        if _DEPTH.fullmatch(str(key)) and isinstance(value, int) and value < 0:  # it would build none
            raise UsageError(f"{key} is {value}, and must not be below 0.")
        most = next((most for name, most in _COUNTS if name.fullmatch(str(key))), math.inf)
        for count in value if isinstance(value, list) else [value]:
            if isinstance(count, int) and count > most:
                raise BeyondLimit(f"{key} is {count:,}, and the limit is {most:,}.")
