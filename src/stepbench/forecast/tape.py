"""The record of what a step asks of the GPU's allocator."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(eq=False, slots=True)
class Block:
    size: int
    module: str
    kind: str = "temporaries"
    stream: Hashable = None


class Change(NamedTuple):
    block: Block
    taken: bool  # else freed


Event = Change | str  # a name ends that phase


class Tape:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.live: set[Block] = set()

    def take(self, size: int, module: str, kind: str = "temporaries", stream: Hashable = None) -> Block:
        block = Block(size, module, kind, stream)
        self.live.add(block)
        self.events.append(Change(block, True))
        return block

    def free(self, block: Block) -> None:
        self.live.remove(block)
        self.events.append(Change(block, False))

    def take_back(self, block: Block) -> None:
        """As if the block, which is among the last ones taken, had never been."""
        self.live.remove(block)
        index = next(i for i in reversed(range(len(self.events))) if self.events[i] == Change(block, True))
        del self.events[index]

    def cut(self) -> list[Event]:
        """The events since the last cut."""
        events, self.events = self.events, []
        return events
