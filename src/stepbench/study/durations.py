"""How long processes took, and from that how long the rest will."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from stepbench.axes import uses_compiler
from stepbench.core.results import Row

_LATER_SHARE = 0.4  # of a first process, which also inspects, checks and compiles; until one is seen


class Durations:
    """A row's first process does more than its later ones, and a compiled row's much more than an eager's."""

    def __init__(self) -> None:
        self._by_row: dict[str, list[float]] = defaultdict(list)
        self._firsts: dict[bool, list[float]] = defaultdict(list)
        self._laters: dict[bool, list[float]] = defaultdict(list)

    def record(self, row: Row, seconds: float) -> None:
        (self._laters if self._by_row[row.id] else self._firsts)[uses_compiler(row.variant)].append(seconds)
        self._by_row[row.id].append(seconds)

    def least(self, row: Row) -> float:
        """What the row's next process is sure to take."""
        return min(self._by_row[row.id][1:], default=0)

    def seconds_left(self, rows: Sequence[Row], owed: Mapping[str, int]) -> float | None:
        """None until a process of each kind of row has been seen."""
        total = 0.0
        for row in rows:
            if not (count := owed.get(row.id)):
                continue
            compiles = uses_compiler(row.variant)
            own, firsts = self._by_row[row.id], self._firsts[compiles]
            if not firsts:
                return None
            first = own[0] if own else statistics.median(firsts)
            later = statistics.median(own[1:] or self._laters[compiles] or [first * _LATER_SHARE])
            total += (later if own else first) + (count - 1) * later
        return total
