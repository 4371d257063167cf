"""The allocation trace: every request that a step makes of the GPU's allocator, in order."""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple


@dataclass(eq=False, slots=True)
class Block:
    """One allocation, with the module and the kind of memory that it is attributed to."""

    size: int
    module: str
    kind: str = "temporaries"
    stream: Hashable = None
    is_optional: bool = False  # a workspace that its kernel can do without
    outlives_graph: bool = False  # it stands for a copy that is made outside a CUDA graph's pool


class Change(NamedTuple):
    """The allocation or the freeing of a block."""

    block: Block
    allocated: bool  # False if it is freed


Event = Change | str  # a string marks the end of the phase with that name
EMPTY_CACHE = "empty_cache"  # this string marks a call of `torch.cuda.empty_cache` instead
GRAPH_POOL = "CUDA graphs"  # as a block's `stream`: the private pool that CUDA graphs allocate from


def peak_increase(events: list[Event]) -> int:
    """Return the most bytes that are live during the events, beyond those that were live at the start."""
    changes = (event for event in events if isinstance(event, Change))
    sizes = (block.size if allocated else -block.size for block, allocated in changes)
    return max(accumulate(sizes, initial=0))


def activation_bytes(events: list[Event]) -> int:
    """Return the bytes of the activations that the first forward pass allocates and keeps."""
    changes = (event for event in events[: events.index("forward")] if isinstance(event, Change))
    return sum(
        block.size for block, is_live in dict(changes).items() if is_live and block.kind == "activations"
    )


class AllocTrace:
    """The events so far, and the blocks that are live."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.live: set[Block] = set()
        self.live_bytes = self.peak_bytes = 0  # as requested, before the allocator rounds them
        self._drained = 0

    @property
    def count(self) -> int:
        """The number of events so far, with those that were drained."""
        return self._drained + len(self.events)

    def allocate(self, size: int, module: str, kind: str = "temporaries", stream: Hashable = None) -> Block:
        block = Block(size, module, kind, stream)
        self.live.add(block)
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        self.events.append(Change(block, True))
        return block

    def free(self, block: Block) -> None:
        self.live.remove(block)
        self.live_bytes -= block.size
        self.events.append(Change(block, False))

    def undo_allocation(self, block: Block) -> None:
        """Remove a recent allocation from the trace, as if it had never happened."""
        self.live.remove(block)
        self.live_bytes -= block.size
        index = next(i for i in reversed(range(len(self.events))) if self.events[i] == Change(block, True))
        del self.events[index]

    def drain(self) -> list[Event]:
        """Remove and return the events so far."""
        events, self.events = self.events, []
        self._drained += len(events)
        return events
