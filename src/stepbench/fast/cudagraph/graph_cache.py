"""The cache of a step's CUDA graphs."""

from collections.abc import Callable, Hashable, Sequence

from stepbench.fast.cudagraph.capture import CapturedGraph
from stepbench.fast.cudagraph.split_graph import SplitGraph
from stepbench.fast.recording.side_effects import NotReplayable
from stepbench.fast.recording.tape import Input

Graph = CapturedGraph | SplitGraph
MAX_GRAPHS = 24  # twice the buckets that `unpad` usually opens
# A graph is evicted only after this many calls without a replay. A capture costs several steps, so
# evicting one for every new shape would be slower than having no graphs.
_CALLS_BEFORE_EVICTION = 200


class GraphCache:
    """Holds up to MAX_GRAPHS graphs by their tape's key, and evicts the least recently used.

    One key may have several graphs, such as one for each outcome of a branch on the batch's values.
    """

    def __init__(self, release_memory: Callable[[], None], optimizer_state: Callable[[], object]) -> None:
        self._release_memory, self._optimizer_state = release_memory, optimizer_state
        self._by_key: dict[Hashable, list[Graph]] = {}
        self._last_used: dict[Graph, int] = {}
        self._reused: set[Graph] = set()
        self._state: object = None
        self._eviction_age = _CALLS_BEFORE_EVICTION
        self.calls = 0  # of the step so far, as counted by the owner

    def __len__(self) -> int:
        return len(self._last_used)

    def are_stale(self) -> bool:
        """Whether the optimizer, whose state the graphs write to, has changed since the latest capture."""
        return self._state is not None and self._state != self._optimizer_state()

    def find(self, key: Hashable, inputs: Sequence[Input]) -> Graph | None:
        """The most recently used graph with this key that is valid for these inputs."""
        candidates = sorted(self._by_key.get(key, ()), key=self._last_used.__getitem__)
        found = next((graph for graph in reversed(candidates) if graph.matches(inputs)), None)
        if found:
            self._last_used[found] = self.calls
            self._reused.add(found)
        return found

    def require_room(self) -> None:
        """Raise NotReplayable if the cache is full, and every graph is too recently used to be evicted."""
        if len(self) >= MAX_GRAPHS and self.calls - min(self._last_used.values()) < self._eviction_age:
            raise NotReplayable(f"{MAX_GRAPHS} graphs for other batches are in use")

    def make_room(self) -> None:
        """Evict the least recently used graph, if the cache is full."""
        if len(self) < MAX_GRAPHS:
            return
        oldest = min(self._last_used, key=self._last_used.__getitem__)
        self._release_memory()  # it waits for the replays
        if oldest not in self._reused:  # steps that never repeat are captured less and less often
            self._eviction_age += self._eviction_age // 4
        del self._last_used[oldest]
        self._reused.discard(oldest)
        remaining = ((key, [g for g in kept if g is not oldest]) for key, kept in self._by_key.items())
        self._by_key = {key: graphs for key, graphs in remaining if graphs}

    def add(self, key: Hashable, graph: Graph) -> None:
        self._by_key.setdefault(key, []).append(graph)
        self._last_used[graph] = self.calls
        self._state = self._optimizer_state()

    def clear(self) -> None:
        if self._last_used:
            self._release_memory()
        self._by_key, self._last_used, self._reused, self._state = {}, {}, set(), None
