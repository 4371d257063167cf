"""Finding the Python values that a step can read, from its model and its loss function.

Modules and what they hold count whole. Of any other object, those attributes count whose names occur in
code of the user's that has been reached, since a trainer has much state that its loss never reads.
"""

import dis
import functools
import io
import random
import sys
import types
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

from stepbench.fast import places
from stepbench.fast.places import Derived, Place

_DEEPEST = 5
_LIBRARIES = {"torch", "transformers", "peft", "timm", "numpy", "stepbench", *sys.stdlib_module_names}
_MODULE_TABLES = (
    "_parameters",
    "_buffers",
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_CALLED_UNNAMED = ("forward", "backward", "__call__", "__getitem__", "__getattr__")
_WRAPPED = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


@dataclass
class _Object:
    value: Any
    label: str
    depth: int
    tried: set[str] = field(default_factory=set)


class Reach:
    def __init__(self, **roots: object) -> None:
        self.places: list[Place] = []
        self.tensors: dict[Tensor, str] = {}
        self.buffers: list[Tensor] = []
        self.irreversible: str | None = None  # something that cannot be put back once it is used
        self.names = set(_CALLED_UNNAMED)  # that occur in the user's code
        self._seen: dict[tuple[int, bool], tuple[object, int]] = {}  # held, so that their ids stay theirs
        self._by_name: list[_Object] = []
        for label, root in roots.items():
            self._visit(root, label, 0, whole=True)
        while waiting := [one for one in self._by_name if len(one.tried) < len(self.names)]:
            for one in waiting:
                names, one.tried = sorted(self.names - one.tried), set(self.names)
                self._visit_named(one, names)

    def _watch(self, place: Place, depth: int, whole: bool) -> None:
        self.places.append(place)
        for position, value in enumerate(place.values):
            if value is not None and not isinstance(value, places.SIMPLE):
                self._visit(value, place.label(position), depth + 1, whole)

    def _visit(self, value: Any, label: str, depth: int, whole: bool) -> None:
        if isinstance(value, Tensor):
            self.tensors.setdefault(value, label)
            return
        if isinstance(value, nn.Module):
            depth, whole = 0, True
        key = (id(value), whole)
        if (
            value is None
            or isinstance(value, places.SIMPLE)
            or depth >= self._seen.get(key, (0, _DEEPEST + 1))[1]
        ):
            return
        self._seen[key] = (value, depth)
        if isinstance(value, nn.Module):
            self._visit_module(value, label)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value, depth)
        elif parts := _WRAPPED.get(type(value)):
            for part in parts:
                self._visit(getattr(value, part), label, depth, whole and part != "__self__")
        elif isinstance(value, Iterator | random.SystemRandom) and not isinstance(value, io.IOBase):
            self.irreversible = self.irreversible or label
        elif isinstance(value, places.RANDOM_GENERATORS):
            self.places.append(places.in_generator(label, value))
        elif isinstance(value, np.ndarray):
            if value.size <= places.LARGEST and not value.dtype.hasobject:
                self.places.append(places.in_array(label, value))
        elif isinstance(value, Derived):
            self._watch(Place(label, value), depth, whole)
        elif isinstance(value, dict | list | deque | set | tuple):
            if len(value) <= places.LARGEST:
                self._watch(_in_container(label, value), depth, whole)
        else:
            self._visit_object(value, label, depth, whole)

    def _visit_module(self, module: nn.Module, label: str) -> None:
        attributes = vars(module)
        self.places.append(places.in_dict(label, attributes))
        self.buffers += module.buffers(recurse=False)
        for table in _MODULE_TABLES:
            name = f"{label}.{table}" if table.endswith("hooks") else label  # a hook's key is only a number
            self._watch(places.in_dict(name, attributes[table]), -1, whole=True)
        for name in attributes.keys() - _MODULE_INTERNALS:
            self._visit(attributes[name], f"{label}.{name}", 1, whole=True)
        self._visit(type(module), type(module).__name__, 0, whole=False)

    def _visit_function(self, function: types.FunctionType, depth: int) -> None:
        self._visit(getattr(function, "__wrapped__", None), function.__name__, depth, whole=False)
        if _is_library(function.__globals__.get("__name__")):
            return
        code, variables = function.__code__, function.__globals__
        self.names |= _names(code, everything=True)
        self._watch(places.in_entries("", variables, sorted(_names(code) & variables.keys())), depth, False)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._watch(places.in_cell(name, cell), depth, whole=False)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._visit(default, function.__name__, depth + 1, whole=False)

    def _visit_object(self, value: Any, label: str, depth: int, whole: bool) -> None:
        if isinstance(value, type | types.ModuleType):
            if not _is_library(value.__module__ if isinstance(value, type) else value.__name__):
                self._by_name.append(_Object(value, label, depth))
                for base in value.__bases__ if isinstance(value, type) else ():
                    self._visit(base, base.__name__, depth, whole=False)
            return
        kind, attributes = type(value), _attributes(value)
        self._visit(kind, kind.__name__, depth, whole=False)
        if whole and attributes and (_is_settings(kind) or not _is_library(kind.__module__)):
            self._watch(places.in_dict(label, attributes), depth, whole)
        elif attributes or hasattr(kind, "__slots__") or not _is_library(kind.__module__):
            self.places.append(places.in_keys(label, attributes))
            self._by_name.append(_Object(value, label, depth))

    def _visit_named(self, found: _Object, names: list[str]) -> None:
        value, label, depth = found.value, found.label, found.depth
        if isinstance(value, type):
            members = {name: vars(value)[name] for name in names if name in vars(value)}
            for name, member in members.items():
                self._visit(member, f"{label}.{name}", depth + 1, whole=False)
            if data := [name for name, member in members.items() if not hasattr(member, "__get__")]:
                self.places.append(places.in_attributes(label, value, data))
            return
        attributes = _attributes(value)
        if held := [name for name in names if name in attributes]:
            self._watch(places.in_entries(label, attributes, held), depth, whole=False)
        if isinstance(value, types.ModuleType):
            return
        members = {name: getattr(type(value), name, None) for name in names}
        if slots := [name for name, one in members.items() if isinstance(one, types.MemberDescriptorType)]:
            self._watch(places.in_attributes(label, value, slots), depth, whole=False)
        runs_code = any(isinstance(one, types.FunctionType | property) for one in members.values())
        if runs_code and _is_library(type(value).__module__):  # which is not read, and may use any attribute
            self.places.append(places.in_dict(label, attributes))


def _in_container(label: str, value: Any) -> Place:
    if isinstance(value, tuple):
        return Place(label, value)
    return places.in_dict(label, value) if isinstance(value, dict) else places.in_collection(label, value)


def _attributes(value: object) -> dict[str, Any]:
    found = getattr(value, "__dict__", None)
    return found if isinstance(found, dict) else {}


def _is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_settings(kind: type) -> bool:
    return kind.__name__.endswith(("Config", "Namespace", "Arguments"))


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType, everything: bool = False) -> frozenset[str]:
    """The global variables that the code uses, or also its attributes and the strings that could be."""
    inner = (_names(one, everything) for one in code.co_consts if isinstance(one, types.CodeType))
    if everything:
        used = (*code.co_names, *(one for one in code.co_consts if isinstance(one, str)))
        own = [name for name in used if name.isidentifier() and not name.startswith("__")]
    else:
        own = [one.argval for one in dis.get_instructions(code) if one.opname.endswith("_GLOBAL")]
    return frozenset(own).union(*inner)
