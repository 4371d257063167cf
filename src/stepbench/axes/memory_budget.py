"""--memory-budget: a bound on the peak, which `fx` rows meet by recomputing."""

from __future__ import annotations

from typing import Any

from stepbench.axes.base import Axis
from stepbench.core import parse
from stepbench.core.numbers import size


class _Budget(Axis):
    def columns(self, value: Any) -> dict[str, str | None]:
        if not isinstance(value, int):
            return {self.name: value}
        forms = [size(value).replace(" ", "").replace(",", ""), *[f"{value / 1e9:g}GB"] * (value > 1e9)]
        return {self.name: next((text for text in forms if parse.size(text) == value), str(value))}


AXIS = _Budget(
    name="memory_budget",
    metavar="SIZE",
    help="a bound on the peak, such as 8GB, that fx rows meet by recomputing, or off (default)",
    parse=parse.or_off(parse.size),
    default="off",
    resolve=lambda value, variant, context: value if variant["compile"] == "fx" else "off",
)
