"""PyTorch's CUDA caching allocator with its default settings, as arithmetic."""

import bisect
import math
from collections import defaultdict
from collections.abc import Hashable
from typing import Generic, TypeVar

from stepbench.core.numbers import round_up

_Key = TypeVar("_Key")

_MIB = 2**20
_GRAIN = 512
_LARGEST_SMALL = _MIB
_SMALL_SEGMENT = 2 * _MIB
_LARGEST_SHARING = 10 * _MIB  # below this, requests share segments of the next size
_SHARED_SEGMENT = 20 * _MIB
_SEGMENT_GRAIN = 2 * _MIB


class OutOfMemory(Exception):
    pass


class _Pool:
    """The free stretches of some segments. Neighbours merge, and a gap keeps segments apart."""

    def __init__(self) -> None:
        self.segments: dict[int, int] = {}  # sizes by address
        self._by_size: list[tuple[int, int]] = []
        self._size_at: dict[int, int] = {}
        self._start_before: dict[int, int] = {}

    def best_fit(self, size: int) -> tuple[int, int] | None:
        index = bisect.bisect_left(self._by_size, (size, -math.inf))
        if index == len(self._by_size):
            return None
        address = self._by_size[index][1]
        return address, self._remove(address)

    def add(self, address: int, size: int) -> None:
        if address + size in self._size_at:
            size += self._remove(address + size)
        if (start := self._start_before.get(address)) is not None:
            address, size = start, size + self._remove(start)
        bisect.insort(self._by_size, (size, address))
        self._size_at[address], self._start_before[address + size] = size, address

    def release_unused(self) -> int:
        unused = [address for address, size in self.segments.items() if self._size_at.get(address) == size]
        for address in unused:
            del self.segments[address]
        return sum(map(self._remove, unused))

    def _remove(self, address: int) -> int:
        size = self._size_at.pop(address)
        del self._start_before[address + size]
        del self._by_size[bisect.bisect_left(self._by_size, (size, address))]
        return size


class Allocator(Generic[_Key]):
    def __init__(self, limit: float = math.inf) -> None:
        self.allocated = self.reserved = 0
        self._limit = limit
        self._pools: defaultdict[tuple[Hashable, bool], _Pool] = defaultdict(_Pool)
        self._held: dict[_Key, tuple[_Pool, int, int]] = {}
        self._lowest_address = 0

    def take(self, key: _Key, wanted: int, stream: Hashable = None) -> None:
        """What one stream has freed, no other can use."""
        size = round_up(wanted, _GRAIN)
        small = size <= _LARGEST_SMALL
        pool = self._pools[stream, small]
        address, found = pool.best_fit(size) or self._new_segment(pool, size)
        # A rest that is too small to split off counts as allocated.
        if found - size > (0 if small else _LARGEST_SMALL):
            pool.add(address + size, found - size)
            found = size
        self._held[key] = pool, address, found
        self.allocated += found

    def free(self, key: _Key) -> None:
        pool, address, size = self._held.pop(key)
        pool.add(address, size)
        self.allocated -= size

    def size_of(self, key: _Key) -> int:
        return self._held[key][2]

    def sizes(self) -> dict[_Key, int]:
        return {key: self.size_of(key) for key in self._held}

    def empty_cache(self) -> None:
        self.reserved -= sum(pool.release_unused() for pool in self._pools.values())

    def _new_segment(self, pool: _Pool, wanted: int) -> tuple[int, int]:
        if wanted <= _LARGEST_SMALL:
            size = _SMALL_SEGMENT
        else:
            size = _SHARED_SEGMENT if wanted < _LARGEST_SHARING else round_up(wanted, _SEGMENT_GRAIN)
        if self.reserved + size > self._limit:
            self.empty_cache()
        if self.reserved + size > self._limit:
            raise OutOfMemory
        self.reserved += size
        self._lowest_address -= size + _GRAIN  # the driver hands out falling addresses
        pool.segments[self._lowest_address] = size
        return self._lowest_address, size
