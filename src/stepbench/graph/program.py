"""A step as a list of operators over storages. Passes work on this, and only their result becomes FX."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from stepbench.core.graphed import Role
from stepbench.core.numbers import round_up
from stepbench.meters.dispatch import talks_to_ranks

_GPU_GRANULE = 512

Path = tuple[int, ...]  # of a tensor, within an operator's result


@dataclass(eq=False, slots=True)
class Storage:
    size: int  # the bytes that it takes on the step's device. Measuring its maker may correct that


@dataclass(eq=False, frozen=True, slots=True)
class Value:
    example: Any  # a fake tensor, or a Python number
    storage: Storage


@dataclass(frozen=True, slots=True)
class Operand:
    position: int  # among an operator's inputs


@dataclass(eq=False)
class Op:
    func: Any
    arguments: tuple[Any, Any]  # args and kwargs, with operands in place of values
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...] = ()
    paths: tuple[Path, ...] = ()  # of the outputs
    writes: tuple[int, ...] = ()  # positions among the inputs
    statistics: tuple[int, ...] = ()  # those of the writes that the outputs do not depend on
    phase: str = "forward"
    module: str = ""
    role: Role = "traced"
    # Where it runs in the traced order: the nth operator has 2n + 1, and what is put before it 2n.
    slot: int = 0
    origins: tuple["Op", ...] = ()  # the traced operators whose work it does, if it is not one itself

    @functools.cached_property
    def touched(self) -> tuple[Storage, ...]:
        return tuple(dict.fromkeys(value.storage for value in (*self.inputs, *self.outputs)))

    @functools.cached_property
    def made(self) -> tuple[Storage, ...]:
        return self.touched[len({value.storage for value in self.inputs}) :]

    @functools.cached_property
    def written(self) -> tuple[Storage, ...]:
        return tuple(self.inputs[position].storage for position in self.writes)

    @property
    def operands(self) -> list[Value]:
        """The inputs that the outputs depend on."""
        return [value for position, value in enumerate(self.inputs) if position not in self.statistics]

    @property
    def is_view(self) -> bool:
        return bool(self.outputs) and not self.made and not self.writes

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.func.tags

    @property
    def is_collective(self) -> bool:
        """It starts one or waits for one, so it must never run but in its place in the step."""
        return talks_to_ranks(self.func)

    @property
    def is_wait(self) -> bool:
        return self.is_collective and self.func._opname == "wait_tensor"

    @property
    def has_unseen_effect(self) -> bool:
        """One that its outputs and writes do not show."""
        return self.func.namespace != "aten" or not (self.outputs or self.writes)

    def changed(self, **fields: Any) -> "Op":
        return dataclasses.replace(self, origins=self.origins or (self,), **fields)

    def filled(self, inputs: Sequence[Any]) -> tuple[Any, Any]:
        """The args and kwargs."""
        filled = map_aggregate(self.arguments, lambda a: inputs[a.position] if type(a) is Operand else a)  # type: ignore
        return filled[0], filled[1]


def make_op(
    func: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    written: Iterable[Value] = (),
    statistics: Iterable[Value] = (),
    **fields: Any,
) -> Op:
    """From arguments that hold values. A single output needs no path."""
    positions: dict[Value, int] = {}

    def operand(leaf: Any) -> Any:
        return Operand(positions.setdefault(leaf, len(positions))) if type(leaf) is Value else leaf

    arguments: Any = map_aggregate((tuple(args), dict(kwargs or {})), operand)  # type: ignore
    unread = tuple(positions[value] for value in statistics)
    writes = tuple(dict.fromkeys((*(positions[value] for value in written), *unread)))
    fields.setdefault("paths", ((),) * len(fields.get("outputs", ())))
    return Op(func, arguments, tuple(positions), writes=writes, statistics=unread, **fields)


def before(op: Op) -> dict[str, Any]:
    """The fields of an operator that is put before this one."""
    return {"phase": op.phase, "slot": op.slot & ~1}


@dataclass(eq=False)
class Input:
    name: str
    kind: Literal["parameter", "buffer", "constant", "batch", "optimizer_state", "hyperparameter", "host"]
    value: Value
    fetch: Callable[[], Any]  # what to pass in this call


@dataclass
class Program:
    device: torch.device
    inputs: list[Input] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    gradients: set[Storage] = field(default_factory=set)

    def given_storages(self) -> set[Storage]:
        return {one.value.storage for one in self.inputs}

    def returned_storages(self) -> set[Storage]:
        return {value.storage for value in self.outputs}

    def written_storages(self) -> set[Storage]:
        return {storage for op in self.ops for storage in op.written}

    def used_values(self) -> set[Value]:
        return {value for op in self.ops for value in op.inputs} | set(self.outputs)

    def with_ops(self, ops: list[Op]) -> "Program":
        return dataclasses.replace(self, ops=ops)


def without_dead_code(program: Program) -> Program:
    """A draw that nothing uses stays, so that the next one is the same as in eager."""
    values, kept = set(program.outputs), []
    storages = program.given_storages() | program.returned_storages()
    for op in reversed(program.ops):
        has_effect = op.is_random or op.has_unseen_effect
        if has_effect or not values.isdisjoint(op.outputs) or not storages.isdisjoint(op.written):
            kept.append(op)
            values.update(op.inputs)
            storages.update(op.touched)
    return program.with_ops(kept[::-1])


def ancestry(
    ops: Sequence[Op], values: Iterable[Value], follow: Callable[[Value], bool] = lambda value: True
) -> list[Op]:
    """The operators behind the values. Going by storage takes in writes through views."""
    needed, found = {value.storage for value in values if follow(value)}, []
    for op in reversed(ops):
        if any(value.storage in needed for value in op.outputs) or not needed.isdisjoint(op.written):
            found.append(op)
            needed.update(value.storage for value in op.inputs if follow(value))
    return found[::-1]


def evaluate(ops: Sequence[Op], values: Sequence[Value], supply: Callable[[Value], Any]) -> list[Any]:
    """Really run the operators. `supply` gives what none of them makes."""
    known: dict[Value, Any] = {}

    def get(value: Value) -> Any:
        if value not in known:
            known[value] = supply(value)
        return known[value]

    for op in ops:
        args, kwargs = op.filled([get(value) for value in op.inputs])
        result = op.func(*args, **kwargs)
        for value, path in zip(op.outputs, op.paths, strict=True):
            known[value] = functools.reduce(lambda part, index: part[index], path, result)
    return [get(value) for value in values]


def allocated_bytes(tensor: Tensor, device: torch.device) -> int:
    size = tensor.untyped_storage().nbytes() if tensor.device == device else 0
    granule = _GPU_GRANULE if device.type == "cuda" else 1
    return round_up(size, granule)


def tensors_by_path(result: Any, path: Path = ()) -> dict[Path, Tensor]:
    if isinstance(result, list | tuple):
        parts = (tensors_by_path(part, (*path, index)) for index, part in enumerate(result))
        return {at: tensor for part in parts for at, tensor in part.items()}
    return {path: result} if isinstance(result, Tensor) else {}


def strides(tensor: Tensor) -> list[int]:
    """Those that matter."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_conj()


def signature(op: Op) -> tuple[object, ...]:
    """Equal for operators that do the same work."""
    operands = (layout(v.example) if isinstance(v.example, Tensor) else None for v in op.inputs)
    return op.func, repr(op.arguments), *operands
