"""Somewhere that holds Python values: how to see that they have changed, and how to put them back."""

import contextlib
import functools
import operator
import pickle
import random
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

LARGEST = 10_000  # a longer collection is data, not settings
ABSENT = object()
SIMPLE = (bool, int, float, str, bytes)
RANDOM_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


class Derived:
    """Values that are worked out afresh each time."""

    def __init__(self, values: Callable[[], Iterable[object]]) -> None:
        self._values = values

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values())


class Place:
    def __init__(
        self,
        label: str,
        live: Iterable[Any],
        put: Callable[[list[Any]], object] | None = None,
        keys: Collection[Any] = (),
    ) -> None:
        self.live, self.values = live, list(live)
        self._label, self._put, self._live_keys, self.keys = label, put, keys, list(keys)

    def label(self, position: int) -> str:
        keys = self.keys if position < len(self.keys) else list(self._live_keys)
        return f"{self._label}.{keys[position]}".lstrip(".") if position < len(keys) else self._label

    def changes(self) -> Iterator[tuple[str, object]]:
        """With the new values. That of a collection of another length is ABSENT."""
        now = list(self.live)
        for position, (old, new) in enumerate(zip(self.values, now, strict=False)):
            if not same(old, new):
                yield self.label(position), new
        if len(now) != len(self.values):
            yield self.label(min(len(now), len(self.values))), ABSENT

    def change(self) -> str | None:
        return next((label for label, _ in self.changes()), None)

    def restore(self) -> None:
        if self._put and self.change():
            self._put(self.values)


def same(old: object, new: object) -> bool:
    if type(old) is tuple and type(new) is tuple:
        return len(old) == len(new) and all(map(same, old, new))
    return old is new or (type(old) is type(new) and isinstance(old, SIMPLE) and old == new)


def in_dict(label: str, table: dict[Any, Any]) -> Place:
    def put(values: list[Any]) -> None:
        table.clear()
        for key, value in zip(place.keys, values, strict=True):
            table[key] = value

    place = Place(label, table.values(), put, table.keys())
    return place


def in_collection(label: str, items: list[Any] | deque[Any] | set[Any]) -> Place:
    def put(values: list[Any]) -> None:
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(values)

    return Place(label, items, put)


def in_entries(label: str, table: dict[str, Any], keys: Sequence[str]) -> Place:
    def put(values: list[Any]) -> None:
        for key, value in zip(keys, values, strict=True):
            table[key] = value
            if value is ABSENT:
                del table[key]

    return Place(label, Derived(lambda: [table.get(key, ABSENT) for key in keys]), put, keys)


def in_keys(label: str, table: dict[str, Any]) -> Place:
    """Only which entries there are."""

    def put(keys: list[Any]) -> None:
        for added in table.keys() - keys:
            del table[added]

    return Place(label, table.keys(), put, table.keys())


def in_attributes(label: str, owner: object, keys: Sequence[str]) -> Place:
    """For classes and slots, which have no dict to write to."""

    def put(values: list[Any]) -> None:
        for key, value in zip(keys, values, strict=True):
            if value is not ABSENT:
                setattr(owner, key, value)
            elif hasattr(owner, key):
                delattr(owner, key)

    return Place(label, Derived(lambda: [getattr(owner, key, ABSENT) for key in keys]), put, keys)


def in_cell(label: str, cell: types.CellType) -> Place:
    def read() -> Iterator[Any]:
        with contextlib.suppress(ValueError):  # not yet assigned
            yield cell.cell_contents

    def put(values: list[Any]) -> None:
        if values:
            cell.cell_contents = values[0]

    return Place(label, Derived(read), put)


def in_array(label: str, array: np.ndarray[Any, Any]) -> Place:
    def put(values: list[Any]) -> None:
        array[...] = np.frombuffer(values[0], array.dtype).reshape(array.shape)

    return Place(label, Derived(lambda: [array.tobytes()]), put)


def in_generator(label: str, generator: Any) -> Place:
    """One of RANDOM_GENERATORS."""
    get: Callable[[], Any]
    put: Callable[[Any], object]
    if isinstance(generator, torch.Generator):
        get, put = lambda: generator.get_state().numpy(), lambda at: generator.set_state(torch.from_numpy(at))
    elif isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        get, put = (
            functools.partial(operator.attrgetter("state"), bits),
            functools.partial(setattr, bits, "state"),
        )
    elif isinstance(generator, np.random.RandomState):
        get, put = generator.get_state, generator.set_state
    else:
        get, put = generator.getstate, generator.setstate
    return Place(label, Derived(lambda: [pickle.dumps(get())]), lambda values: put(pickle.loads(values[0])))
