"""The operator trace: every operator that a step runs on the simulated GPU, in order."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from stepbench.compat.autograd_graph import running_sequence_nr
from stepbench.compat.dispatch import schema_of
from stepbench.meters.flops import matmul_flops
from stepbench.meters.module_tracker import around_every_module
from stepbench.simulator.memory.workspace import uses_tf32
from stepbench.simulator.time.records import Kind, Operand, OpRecord, Phase


@functools.cache
def _name(func: Any) -> str:
    if isinstance(func, str):
        return func
    name: str = func.overloadpacket.__name__
    return name if func.namespace == "aten" else f"{func.namespace}::{name}"


@functools.cache
def _argument_names(func: Any) -> list[str]:
    return [argument.name for argument in schema_of(func).arguments]


class OpTrace:
    """Collects an `OpRecord` for each operator, but only within `recording`."""

    def __init__(self, storage_of: Callable[[torch.Tensor], int], module: Callable[[], str]) -> None:
        self._storage_of, self._module = storage_of, module
        self.is_recording = False
        self.ops: list[OpRecord] = []  # since the last phase ended
        # Gets each new record, with the tensors of its reads and writes.
        self.on_record: Callable[[OpRecord, Sequence[torch.Tensor]], None] = lambda op, tensors: None
        self._phases: list[Phase] = []

    @contextlib.contextmanager
    def recording(self, is_on: bool = True) -> Iterator[list[Phase]]:
        """Record within this context, into the list that it yields. `end_phase` adds to that list."""
        self.is_recording, self.ops, self._phases = is_on, [], []
        try:
            with around_every_module(self._note_module, lambda *_: None):
                yield self._phases
        finally:
            self.is_recording, self.ops = False, []

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out the operators within this context, which a real step would not run."""
        before, self.is_recording = self.is_recording, False
        try:
            yield
        finally:
            self.is_recording = before

    def end_phase(self, name: str) -> None:
        """Note that the operators since the last phase make up the phase `name`."""
        self._phases.append(Phase(name, self.ops))
        self.ops = []

    def add_host_op(self, func: Any) -> None:
        """Record an operator that touches no data, such as a view, or by its name other work of the host."""
        if self.is_recording:
            self._append(OpRecord(_name(func), "host", node=running_sequence_nr()))

    def add_operator(
        self,
        func: Any,
        kind: Kind,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        result: Any,
        reads: Sequence[torch.Tensor],
        writes: Sequence[torch.Tensor],
        syncs: bool = False,
        flops: int | None = None,
    ) -> None:
        """Record an operator of the dispatcher. `flops` is for one whose shapes do not give them."""
        if not self.is_recording:
            return
        arguments = dict(zip(_argument_names(func), args, strict=False)) | kwargs
        is_causal = arguments.get("is_causal") or arguments.get("causal")
        flops = (flops or matmul_flops(func, args, kwargs, result)) // (2 if is_causal else 1)
        self.add(_name(func), kind, arguments, reads, writes, flops, syncs)

    def add(
        self,
        name: str,
        kind: Kind,
        arguments: dict[str, Any],
        reads: Sequence[torch.Tensor],
        writes: Sequence[torch.Tensor],
        flops: int = 0,
        syncs: bool = False,
    ) -> None:
        """Record any work on the GPU, such as the launch of a Triton kernel."""
        if not self.is_recording:
            return
        operands = {id(tensor): self._operand(tensor) for tensor in (*reads, *writes)}

        def plain(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return operands.get(id(value)) or self._operand(value)
            if isinstance(value, list | tuple):
                return tuple(map(plain, value))
            return value if isinstance(value, int | float | str | torch.dtype) else None

        record = OpRecord(
            name,
            kind,
            {key: plain(value) for key, value in arguments.items()},
            plain(reads),
            plain(writes),
            flops,
            uses_tf32=bool(flops) and uses_tf32("convolution" in name),
            syncs=syncs,
            module=self._module(),
            node=running_sequence_nr(),
            stream=id(torch.cpu.current_stream()),
        )
        self._append(record, (*reads, *writes))

    def _append(self, record: OpRecord, tensors: Sequence[torch.Tensor] = ()) -> None:
        self.ops.append(record)
        self.on_record(record, tensors)

    def _operand(self, tensor: torch.Tensor) -> Operand:
        return Operand(tuple(tensor.shape), tensor.stride(), tensor.dtype, self._storage_of(tensor))

    def _note_module(self, module: torch.nn.Module, args: Any) -> None:
        if self.is_recording:
            name = "RNN" if isinstance(module, torch.nn.RNNBase) else type(module).__name__
            self._append(OpRecord(name, "module", node=running_sequence_nr()))
