"""The Python values that a step reads. A graph has them baked in, so it is good only while they stay."""

import contextlib
import dis
import functools
import itertools
import operator
import sys
import types
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

_LARGEST = 10_000  # a longer list or dict is data, not settings
_DEEPEST = 4
_LIBRARIES = {"torch", "transformers", "peft", "timm", "numpy", "stepbench", *sys.stdlib_module_names}
_MODULE_TABLES = (
    "_parameters",
    "_buffers",
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_ABSENT = object()
_SIMPLE = (bool, int, float, str)
_OF_EVERY_TENSOR: tuple[Callable[[Tensor], object], ...] = (
    Tensor.data_ptr,
    operator.attrgetter("requires_grad"),
    lambda tensor: not tensor._backward_hooks and not tensor._post_accumulate_grad_hooks,
)


class _Some:
    """Some entries of a dict, as a live view."""

    def __init__(self, table: dict[Any, Any], keys: Collection[str]) -> None:
        self.table, self.keys = table, sorted(keys)

    def __iter__(self) -> Iterator[Any]:
        return (self.table.get(key, _ABSENT) for key in self.keys)


class _Cell:
    def __init__(self, cell: types.CellType) -> None:
        self.cell = cell

    def __iter__(self) -> Iterator[Any]:
        with contextlib.suppress(ValueError):  # not yet assigned
            yield self.cell.cell_contents


class Derived:
    """Values that are worked out afresh each time."""

    def __init__(self, values: Callable[[], list[object]]) -> None:
        self._values = values

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values())


@dataclass
class _Place:
    label: str
    holder: Any  # a dict, a list, or one of the views above
    values: list[Any]
    keys: list[Any] | None

    @property
    def live(self) -> Any:
        return self.holder.values() if isinstance(self.holder, dict) else self.holder

    def change(self) -> str | None:
        now = list(self.live)
        for position, (old, new) in enumerate(zip(self.values, now, strict=False)):
            if not _same(old, new):
                return f"{self.label}.{self.keys[position]}".lstrip(".") if self.keys else self.label
        if len(now) > len(self.values) and isinstance(self.holder, dict):
            return f"{self.label}.{list(self.holder)[len(self.values)]}"
        return self.label if len(now) != len(self.values) else None

    def restore(self) -> None:
        if isinstance(self.holder, _Cell) and self.values:
            self.holder.cell.cell_contents = self.values[0]
        elif isinstance(self.holder, list):
            self.holder[:] = self.values
        elif isinstance(self.holder, _Some):
            self.holder.table.update(zip(self.holder.keys, self.values, strict=True))
            for key in [key for key in self.holder.keys if self.holder.table[key] is _ABSENT]:
                del self.holder.table[key]
        elif isinstance(self.holder, dict):
            self.holder.clear()
            self.holder.update(zip(self.keys or (), self.values, strict=True))


def _same(old: object, new: object) -> bool:
    if type(old) is tuple and type(new) is tuple:
        return len(old) == len(new) and all(map(_same, old, new))
    return old is new or (type(old) is type(new) and isinstance(old, _SIMPLE) and old == new)


class State:
    """The attributes of the modules, and the variables that the user's own functions name."""

    def __init__(self, device: torch.device, **roots: object) -> None:
        self._places: list[_Place] = []
        self._seen: dict[object, object] = {}  # it holds the objects, so that their ids stay theirs
        self._tensors: dict[Tensor, str] = {}
        self._device = device
        for label, root in roots.items():
            self._visit(root, label, None, 0)
        self._views = [place.live for place in self._places]
        self._values = list(itertools.chain.from_iterable(self._views))
        self.tensors = list(self._tensors)
        plain = [one for one in self.tensors if one.layout == torch.strided and not one.is_inference()]
        # A kernel gets the value of a CPU tensor, where it gets the address of a GPU's.
        by_value = [one for one in plain if one.is_cpu and one.device != device]
        readings = [(read, plain) for read in _OF_EVERY_TENSOR]
        readings.append((operator.attrgetter("_version"), by_value))
        self._readings = [(read, tensors, list(map(read, tensors))) for read, tensors in readings]

    def change(self) -> str | None:
        """The name of something that is no longer as it was found.

        Every call of the step asks, about 10,000 values, so Python code sees only those that are new objects.
        """
        old, new = self._values, list(itertools.chain.from_iterable(self._views))
        replaced = itertools.compress(itertools.count(), map(operator.is_not, old, new))
        if len(new) != len(old) or not all(_same(old[at], new[at]) for at in replaced):
            return next(filter(None, (place.change() for place in self._places)), None)
        for read, tensors, before in self._readings:
            if (now := list(map(read, tensors))) != before:
                return self._tensors[next(itertools.compress(tensors, map(operator.ne, before, now)))]
        return None

    def restore(self) -> None:
        for place in self._places:
            if place.change():
                place.restore()

    def _watch(self, holder: Any, label: str) -> list[tuple[str, Any]]:
        keys = list(holder) if isinstance(holder, dict) else getattr(holder, "keys", None)
        place = _Place(label, holder, [], keys)
        place.values = list(place.live)
        self._places.append(place)
        labels = [f"{label}.{key}".lstrip(".") for key in keys] if keys else [label] * len(place.values)
        return list(zip(labels, place.values, strict=True))

    def _visit(self, value: Any, label: str, names: frozenset[str] | None, depth: int) -> None:
        """`names` are those that the code which leads here uses, if it is known."""
        if isinstance(value, Tensor):
            self._tensors.setdefault(value, label)
            return
        key = id(value) if isinstance(value, nn.Module | types.FunctionType) else (id(value), names)
        if value is None or isinstance(value, _SIMPLE) or key in self._seen:
            return
        if depth > _DEEPEST and not isinstance(value, nn.Module):
            return
        self._seen[key] = value
        if isinstance(value, nn.Module):
            self._visit_module(value, label)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value, depth)
        elif isinstance(value, types.MethodType) and isinstance(value.__func__, types.FunctionType):
            self._visit_method(value.__func__, value.__self__, label, depth)
        elif isinstance(value, functools.partial):
            for part in (value.func, value.args, value.keywords):
                self._visit(part, label, None, depth)
        else:
            for inner_label, inner in self._contents(value, label, names):
                self._visit(inner, inner_label, names, depth + 1)
            if callable(value) and isinstance(call := type(value).__call__, types.FunctionType):
                self._visit_method(call, value, label, depth)

    def _contents(self, value: Any, label: str, names: frozenset[str] | None) -> list[tuple[str, Any]]:
        if isinstance(value, Derived):
            return self._watch(value, label)
        if isinstance(value, dict | list | tuple):
            return self._watch(value, label) if len(value) <= _LARGEST else []
        attributes = getattr(value, "__dict__", None)
        if not isinstance(attributes, dict) or (_is_library(value) and not _is_settings(value)):
            return []
        if names is None:
            return [] if isinstance(value, types.ModuleType) else self._watch(attributes, label)
        return self._watch(_Some(attributes, names), label)

    def _visit_module(self, module: nn.Module, label: str) -> None:
        attributes = vars(module)
        self._watch(attributes, label)
        for table in _MODULE_TABLES:
            for inner_label, inner in self._watch(attributes[table], label):
                self._visit(inner, inner_label, None, 0)
        for name in attributes.keys() - _MODULE_INTERNALS:
            self._visit(attributes[name], f"{label}.{name}", None, 1)
        self._visit(type(module).forward, label, None, 0)

    def _visit_method(self, function: types.FunctionType, owner: object, label: str, depth: int) -> None:
        if _is_library(function):
            self._visit(owner if isinstance(owner, nn.Module) else None, label, None, depth)
            return
        names = _names(function.__code__, everything=True)
        self._visit(function, label, None, depth)
        self._visit(owner, label, names, depth)
        for name in names:
            other = getattr(type(owner), name, None)
            if isinstance(other, types.FunctionType) and id(other) not in self._seen and depth < _DEEPEST:
                self._visit_method(other, owner, label, depth + 1)

    def _visit_function(self, function: types.FunctionType, depth: int) -> None:
        if _is_library(function):
            return
        code = function.__code__
        found = self._watch(_Some(function.__globals__, _names(code) & function.__globals__.keys()), "")
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            found += self._watch(_Cell(cell), name)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        for label, value in [*found, *((function.__name__, default) for default in defaults)]:
            self._visit(value, label, _names(code, everything=True), depth + 1)


def _is_library(value: object) -> bool:
    if isinstance(value, types.ModuleType):
        home = value.__name__
    else:
        home = value.__module__ if isinstance(value, types.FunctionType) else type(value).__module__
    return str(home).partition(".")[0] in _LIBRARIES


def _is_settings(value: object) -> bool:
    return type(value).__name__.endswith(("Config", "Namespace", "Arguments"))


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType, everything: bool = False) -> frozenset[str]:
    """The global variables that the code uses, or its attributes too."""
    globals_used = (one.argval for one in dis.get_instructions(code) if one.opname.endswith("_GLOBAL"))
    inner = (_names(one, everything) for one in code.co_consts if isinstance(one, types.CodeType))
    return frozenset(code.co_names if everything else globals_used).union(*inner)
