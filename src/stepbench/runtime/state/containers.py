"""Snapshot, compare and restore one container: a dict, list, closure cell, class, array or RNG."""

import contextlib
import itertools
import operator
import pickle
import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

ABSENT = object()
SIMPLE = (bool, int, float, str, bytes)
RANDOM_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)

Contents = dict[Any, Any]
Write = Callable[[Contents, Contents], object]


class Derived:
    """An iterable that calls a function for its values each time, and so acts like a live view."""

    def __init__(self, values: Callable[[], Iterable[object]]) -> None:
        self._values = values

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values())


class Unchanged:
    """A quick test of whether some live views still yield the very objects that they did at first.

    Every step checks some 20,000 values with it, so the comparison runs in C iterators.
    """

    def __init__(self, views: Iterable[Iterable[Any]]) -> None:
        views = list(views)
        self._empty = [view for view in views if not view]  # most are, and `any` is quicker than iterating
        self._views = [view for view in views if view]
        self._values = list(itertools.chain.from_iterable(self._views))

    def holds(self) -> bool:
        end = [object()]  # so that another length shows
        now = itertools.chain(itertools.chain.from_iterable(self._views), end)
        return not any(self._empty) and all(map(operator.is_, itertools.chain(self._values, end), now))

    def holds_equal_values(self) -> bool:
        """Like `holds`, but a value may have been replaced by one that is the `same`."""
        if self.holds():
            return True
        old, new = self._values, list(itertools.chain.from_iterable(self._views))
        replaced = itertools.compress(itertools.count(), map(operator.is_not, old, new))
        if any(self._empty) or len(new) != len(old) or not all(same(old[at], new[at]) for at in replaced):
            return False
        self._values = new
        return True


class Container:
    """A live view of something that holds Python values, and the values that it held at first (`saved`)."""

    def __init__(
        self, label: str, live: Iterable[Any], write: Write | None = None, keys: Iterable[Any] | None = None
    ) -> None:
        """`live` and `keys` are views that follow the owner.

        `write(old, new)` changes the owner's contents.
        """
        self.live, self.live_keys, self._label, self._write = live, keys, label, write
        self.saved = self.read()

    def read(self) -> Contents:
        """The present contents, by key or by position."""
        if self.live_keys is None:
            return dict(enumerate(self.live))
        return dict(zip(self.live_keys, self.live, strict=True))

    def label(self, key: object) -> str:
        """The name of an entry, for messages."""
        return self._label if self.live_keys is None else f"{self._label}.{key}".lstrip(".")

    def changes(self) -> Iterator[tuple[str, object]]:
        """Each entry that differs from the saved one, with its new value. A removed one's is ABSENT."""
        now = self.read()
        for key in {**self.saved, **now}:
            if not same(self.saved.get(key, ABSENT), now.get(key, ABSENT)):
                yield self.label(key), now.get(key, ABSENT)

    def write(self, old: Contents, new: Contents) -> None:
        """Change the contents from `old` to `new`, if this container can be written to."""
        if self._write:
            self._write(old, new)


def same(old: object, new: object) -> bool:
    """Whether two values are one object, equal numbers or strings of one type, or tuples of such."""
    if type(old) is tuple and type(new) is tuple:
        return len(old) == len(new) and all(map(same, old, new))
    return old is new or (type(old) is type(new) and isinstance(old, SIMPLE) and old == new)


def _entrywise(put: Callable[[Any, Any], object], remove: Callable[[Any], object]) -> Write:
    """A `write` function that changes only the entries that differ, so that changes to others are kept."""

    def write(old: Contents, new: Contents) -> None:
        for key in {**old, **new}:
            if (value := new.get(key, ABSENT)) is not old.get(key, ABSENT):
                remove(key) if value is ABSENT else put(key, value)

    return write


def in_dict(label: str, table: dict[Any, Any]) -> Container:
    return Container(label, table.values(), _entrywise(table.__setitem__, table.pop), table.keys())


def in_entries(label: str, table: dict[str, Any], keys: Sequence[str]) -> Container:
    """Only these keys of a dict."""
    absent = [ABSENT] * len(keys)
    live = Derived(lambda: map(table.get, keys, absent))
    return Container(label, live, _entrywise(table.__setitem__, table.pop), keys)


def in_attributes(label: str, owner: object, table: Mapping[str, Any] | Sequence[str]) -> Container:
    """Attributes that are set with `setattr`.

    `table` is a class's `vars`, or the names of an object's slots.
    """
    write = _entrywise(lambda key, value: setattr(owner, key, value), lambda key: delattr(owner, key))
    if isinstance(table, Mapping):
        return Container(label, table.values(), write, table.keys())
    return Container(label, Derived(lambda: [getattr(owner, key, ABSENT) for key in table]), write, table)


def in_collection(label: str, items: list[Any] | deque[Any] | set[Any]) -> Container:
    def write(_: Contents, new: Contents) -> None:
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(new.values())

    return Container(label, items, write)


def in_cell(label: str, cell: types.CellType) -> Container:
    def read() -> Iterator[Any]:
        with contextlib.suppress(ValueError):  # not yet assigned
            yield cell.cell_contents

    def write(_: Contents, new: Contents) -> None:
        if new:
            cell.cell_contents = new[0]

    return Container(label, Derived(read), write)


def in_array(label: str, array: np.ndarray[Any, Any]) -> Container:
    def write(_: Contents, new: Contents) -> None:
        array[...] = np.frombuffer(new[0], array.dtype).reshape(array.shape)

    return Container(label, Derived(lambda: [array.tobytes()]), write)


def in_generator(label: str, generator: Any) -> Container:
    """The state of a random generator, whose type is one of RANDOM_GENERATORS."""
    get: Callable[[], Any]
    put: Callable[[Any], object]
    if isinstance(generator, torch.Generator):
        get, put = lambda: generator.get_state().numpy(), lambda at: generator.set_state(torch.from_numpy(at))
    elif isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        get, put = lambda: bits.state, lambda at: setattr(bits, "state", at)
    elif isinstance(generator, np.random.RandomState):
        get, put = generator.get_state, generator.set_state
    else:
        get, put = generator.getstate, generator.setstate
    return Container(label, Derived(lambda: [pickle.dumps(get())]), lambda _, new: put(pickle.loads(new[0])))
