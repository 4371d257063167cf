"""--set: a field of the model's config, or an argument of the user's function."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stepbench.axes.base import KeyedAxis
from stepbench.core import parse

if TYPE_CHECKING:
    from stepbench.core.job import Context
    from stepbench.core.results import Variant


def _resolve(value: dict[str, Any], variant: Variant, context: Context) -> dict[str, Any]:
    """A key is for those of the grid's models that have it."""
    known = context.model.set_keys
    return {key: item for key, item in value.items() if known is None or key in known}


AXIS = KeyedAxis(
    name="set",
    metavar="KEY=V1,V2",
    help="a config field, or an argument of your function; JSON, else text; repeatable",
    parse=parse.assignments,
    default={},
    resolve=_resolve,
)
