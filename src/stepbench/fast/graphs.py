"""The graphs that a step keeps, and when they stop being good."""

from collections.abc import Callable, Hashable
from typing import Any

from stepbench.fast.capture import Captured
from stepbench.fast.cuda import Cuda
from stepbench.fast.state import State

MOST_GRAPHS = 16
# A graph makes way only after so many calls without it. A capture costs several steps, so
# evicting the least recent one for every new shape would be slower than having no graphs.
_IDLE_CALLS = 200
_QUIET_CALLS, _MOST_CHANGES = 10, 5


class Graphs:
    def __init__(self, gpu: Cuda, scan: Callable[[], State]) -> None:
        self._gpu, self._scan = gpu, scan
        self._by_signature: dict[Hashable, list[Captured]] = {}
        self._last_used: dict[Captured, int] = {}
        self._state: State | None = None
        self._calls = self._last_change = self._changes = 0
        self.restless: str | None = None  # a value that changes too often for graphs to pay

    def __len__(self) -> int:
        return len(self._last_used)

    def begin_call(self) -> None:
        self._calls += 1
        if self._state and (changed := self._state.change()):
            self.note_change(changed)

    def note_change(self, name: str) -> None:
        self.clear()
        self._changes = self._changes + 1 if self._calls - self._last_change <= _QUIET_CALLS else 1
        self._last_change = self._calls
        if self._changes >= _MOST_CHANGES:
            self.restless = name

    def find(self, signature: Hashable, batch: Any) -> Captured | None:
        candidates = sorted(self._by_signature.get(signature, ()), key=self._last_used.__getitem__)
        found = next((graph for graph in reversed(candidates) if graph.suits(batch)), None)
        if found:
            self._last_used[found] = self._calls
        return found

    def make_room(self) -> bool:
        if len(self) < MOST_GRAPHS:
            return True
        oldest = min(self._last_used, key=self._last_used.__getitem__)
        if self._calls - self._last_used[oldest] < _IDLE_CALLS:
            return False
        self._gpu.release_memory()  # it waits for the replays
        del self._last_used[oldest]
        remaining = (
            (key, [one for one in graphs if one is not oldest]) for key, graphs in self._by_signature.items()
        )
        self._by_signature = {key: graphs for key, graphs in remaining if graphs}
        return True

    def add(self, signature: Hashable, graph: Captured) -> None:
        self._by_signature.setdefault(signature, []).append(graph)
        self._last_used[graph] = self._calls
        self._state = self._scan()

    def clear(self) -> None:
        if self._last_used:
            self._gpu.release_memory()
        self._by_signature, self._last_used, self._state = {}, {}, None
