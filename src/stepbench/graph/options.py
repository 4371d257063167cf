"""Ways to recompute each stretch of the forward pass, with what they cost and save.

The forward pass is halved again and again, where the least is handed on. For each stretch and each price of a
byte, a minimum cut gives the cheapest set of units to run again. What a stretch hands on is always kept.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse

from stepbench.graph.costs import Costs
from stepbench.graph.program import Storage
from stepbench.graph.recompute import Unit, Units

_MOST_STRETCHES, _SHORTEST_STRETCH, _SHORT_ENOUGH = 64, 2, 12  # the last two in units
_PRICES = 7
_LAUNCH_S = 1e-6  # no unit is free

Stretch = tuple[int, int]


@dataclass(frozen=True)
class Option:
    stretch: Stretch
    units: tuple[Unit, ...]
    seconds: float
    changes: list[tuple[int, int]]  # from a slot on, so many bytes more are live


class Options:
    def __init__(self, units: Units, costs: Costs) -> None:
        self._units, self._costs, ordered = units, costs, units.in_order
        self._index = {unit: number for number, unit in enumerate(ordered)}
        self._seconds = np.array([_LAUNCH_S + sum(map(costs.seconds, unit.ops)) for unit in ordered])
        self._last_reader = {s: number for number, unit in enumerate(ordered) for s in unit.sources}
        self._reach = np.array([max(self._last_reader.get(s, 0) for s in unit.made) for unit in ordered])
        self._repeatable = np.array([unit.repeatable for unit in ordered])
        self._levels = list(self._halvings())
        self._storages = list({s: None for unit in ordered for s in (*unit.made, *unit.sources)})
        self._sizes = np.array([storage.size for storage in self._storages], dtype=float)
        self._availability = self._constraints()

    def leanest(self) -> list[Option]:
        """They keep the fewest bytes, and depend on no measured time."""
        # Of two that keep as much, the one with fewer units.
        return self._cuts([np.concatenate([np.ones(len(self._index)), self._sizes])])

    def priced(self) -> list[Option]:
        made = np.array([sum(storage.size for storage in unit.made) for unit in self._units.in_order])
        useful = self._repeatable & (made > 0)
        if not useful.any():
            return []
        per_byte = self._seconds[useful] / made[useful]
        order = np.argsort(per_byte)
        low, high = np.interp(
            [0.05, 0.98], np.cumsum(made[useful][order]) / made[useful].sum(), per_byte[order]
        )
        prices = np.geomspace(1.5 * low, 6 * high, _PRICES)
        return self._cuts(
            [np.concatenate([self._seconds, price * self._sizes]) / _LAUNCH_S for price in prices]
        )

    def _halvings(self) -> Iterator[list[Stretch]]:
        handed_on = np.zeros(len(self._index) + 2, dtype=np.int64)
        for storage, reader in self._last_reader.items():
            if (maker := self._units.maker.get(storage)) and self._index[maker] < reader:
                handed_on[self._index[maker] + 1] += storage.size
                handed_on[reader + 1] -= storage.size
        width = np.cumsum(handed_on)

        def halves(start: int, end: int) -> list[Stretch]:
            margin = max(1, (end - start) // 4)
            cut = min(
                range(start + margin, end - margin + 1), key=lambda at: (width[at], abs(2 * at - start - end))
            )
            return [(start, cut), (cut, end)]

        shortest = min(max(len(self._index) // _MOST_STRETCHES, _SHORTEST_STRETCH), _SHORT_ENOUGH)
        level = [(0, len(self._index))] if self._index else []
        while level:
            yield level
            level = [half for a, b in level if b - a > shortest for half in halves(a, b)]

    def _constraints(self) -> optimize.LinearConstraint:
        """A storage that the backward pass or a repeated unit reads is kept, or its maker is repeated."""
        column = {storage: len(self._index) + number for number, storage in enumerate(self._storages)}
        needs: list[tuple[Storage, Unit | None]] = [
            (storage, None)
            for storage in self._storages
            if self._units.lives[storage].first_later is not None
        ]
        needs += [(storage, unit) for unit in self._index if unit.repeatable for storage in unit.sources]
        matrix = sparse.lil_array((len(needs), len(self._index) + len(column)))
        for row, (storage, reader) in enumerate(needs):
            matrix[row, column[storage]] = 1
            if maker := self._units.maker.get(storage):
                matrix[row, self._index[maker]] = 1
            if reader:
                matrix[row, self._index[reader]] = -1
        return optimize.LinearConstraint(matrix.tocsc(), lb=[float(reader is None) for _, reader in needs])

    def _cuts(self, objectives: Sequence[NDArray[np.float64]]) -> list[Option]:
        """All stretches of a level in one linear program, whose corners are whole numbers."""
        found: dict[tuple[int, ...], Stretch] = {}
        for level, objective in itertools.product(self._levels, objectives):
            upper = np.concatenate([np.zeros(len(self._index)), np.ones(len(self._storages))])
            for start, end in level:
                upper[start:end] = self._repeatable[start:end] & (self._reach[start:end] < end)
            bounds = optimize.Bounds(0, upper)
            repeated = optimize.milp(objective, constraints=self._availability, bounds=bounds).x > 0.5
            for start, end in level:
                if chosen := tuple(start + int(at) for at in np.flatnonzero(repeated[start:end])):
                    found[chosen] = (start, end)  # the shortest stretch comes last, and excludes the least
        return [self._option(stretch, chosen) for chosen, stretch in found.items()]

    def _option(self, stretch: Stretch, chosen: tuple[int, ...]) -> Option:
        due = self._units.schedule([self._units.in_order[number] for number in chosen])
        seconds = float(sum(self._seconds[self._index[unit]] for unit in due))
        return Option(stretch, tuple(due), seconds, _changes(self._units, due, self._costs.scratch))


def _changes(units: Units, due: dict[Unit, int], scratch: Callable[..., int]) -> list[tuple[int, int]]:
    spans: list[tuple[int, int, int]] = []  # first slot, last slot, bytes
    last_reader = {storage: unit for unit in due for storage in unit.sources}
    for storage, reader in last_reader.items():
        if units.maker.get(storage) not in due:  # it is kept for longer
            spans.append((units.lives[storage].last + 1, due[reader], storage.size))
    for slot, together in itertools.groupby(due, due.__getitem__):
        live = most = 0
        freed_after: dict[Unit, int] = {}
        for unit in together:
            for storage in unit.made:
                life, reader = units.lives[storage], last_reader.get(storage, unit)
                spans.append((life.last_forward + 1, life.last, -storage.size))
                live += storage.size
                if (last := max(life.last, due[reader])) > slot:
                    spans.append((slot + 1, last, storage.size))
                else:
                    freed_after[reader] = freed_after.get(reader, 0) + storage.size
            most = max(most, live + max(map(scratch, unit.ops)))
            live -= freed_after.pop(unit, 0)
        spans.append((slot, slot, most))
    return [
        change
        for first, last, size in spans
        if first <= last
        for change in ((first, size), (last + 1, -size))
    ]
