"""Note which operators of a simulated step belong to a compiled graph, or to a CUDA graph.

A forward graph has the operators within one call of compiled code. Its backward graph has those of the
autograd nodes that the call created, which are known by their sequence numbers.
"""

import bisect
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from stepbench.compat.autograd_graph import next_sequence_nr, running_sequence_nr
from stepbench.introspection.source_lines import quoted_caller
from stepbench.simulator.device.simulator import Simulator
from stepbench.simulator.memory.alloc_trace import Block
from stepbench.simulator.time.records import OpRecord

_ACCUMULATE_GRAD = 2**64 - 1  # the sequence number of every AccumulateGrad node
_GUARDS = ("_local_scalar_dense", "equal")  # besides copies, the host syncs that a captured step may have
_BOUNDARY = OpRecord("", "host")


class Unpredictable(Exception):
    """The compiled step cannot be predicted, for the reason that is its text."""


@dataclass(eq=False)
class Graph:
    """One run of a compiled forward or backward graph."""

    is_backward: bool
    is_replayed: bool  # from a CUDA graph of its own, as with the mode reduce-overhead
    autocast: torch.dtype | None = None  # in which a backward graph runs its fp32 matmuls
    forward: "Graph | None" = None  # that of a backward graph


class Entry(NamedTuple):
    """An operator, with what its record does not say."""

    op: OpRecord
    position: int  # the number of events in the allocation trace when it ended
    graph: Graph | None
    capture: object | None  # the same for all operators of one CUDA graph that stepbench captures
    blocks: list[Block | None]  # of its reads and then its writes
    offsets: list[int]  # likewise

    @property
    def accumulates_grad(self) -> bool:
        return self.op.node == _ACCUMULATE_GRAD


class Calls:
    """Collects an `Entry` for each operator that the simulator records."""

    def __init__(self, simulator: Simulator, has_bf16: bool) -> None:
        """`has_bf16` is false for a GPU that only emulates it."""
        self._simulator, self._has_bf16 = simulator, has_bf16
        simulator.op_trace.on_record, simulator.is_compiled = self._note, self.is_compiled
        self.may_compile = False  # whether there is compiled code. Until then, nothing is collected
        self.doubt: str | None = None  # why the compiled step cannot be predicted
        self._entries: list[Entry] = []
        self._forward: Graph | None = None
        self._capture: object | None = None
        self.has_value_guards = False  # whether the latest capture has read a value of the batch
        # The sequence numbers at which calls began and ended, in turn, and each call's graph.
        self._bounds: list[int] = []
        self._calls: list[Graph] = []
        self._backward: tuple[int, Graph] | None = None  # the latest, with the number of its call

    @contextlib.contextmanager
    def compiled(self, is_replayed: bool = False, autocast: torch.dtype | None = None) -> Iterator[None]:
        """Treat the context as one call of compiled code. A call within another is part of that one."""
        if self._forward:
            yield
            return
        start, graph = next_sequence_nr(), Graph(False, is_replayed, autocast)
        self._forward = graph
        self._note_boundary()
        try:
            yield
        finally:
            self._note_boundary()
            self._forward = None
            self._bounds += start, next_sequence_nr()
            self._calls.append(graph)

    @contextlib.contextmanager
    def captured(self) -> Iterator[None]:
        """Treat the context as one replay of a CUDA graph."""
        self._capture, self.has_value_guards = object(), False
        self._note_boundary()
        try:
            yield
        finally:
            self._capture = None
            self._note_boundary()

    def is_compiled(self) -> bool:
        """Whether the running operator is part of a compiled graph."""
        return self._forward is not None or self._call_of(running_sequence_nr()) is not None

    def cannot_predict(self, reason: str) -> None:
        """Note why the compiled step cannot be predicted. The first reason is kept."""
        self.doubt = self.doubt or reason

    def drain(self, events: int) -> list[Entry]:
        """Remove and return the entries, with positions in the latest `events` events of the trace."""
        entries, self._entries, self._backward = self._entries, [], None
        graphs = {entry.graph for entry in entries}
        if any(graph and graph.forward and graph.forward not in graphs for graph in graphs):
            self.cannot_predict("an update comes between a compiled forward pass and its backward pass")
        if self.doubt:
            raise Unpredictable(self.doubt)
        start = self._simulator.alloc_trace.count - events
        return [entry._replace(position=max(entry.position - start, 0)) for entry in entries]

    def _call_of(self, node: int | None) -> int | None:
        """Return the number of the call that created this autograd node, if one did."""
        index = 0 if node is None else bisect.bisect_right(self._bounds, node)
        return index // 2 if index % 2 else None

    def _note_boundary(self) -> None:
        if self._simulator.op_trace.is_recording:
            self._note(_BOUNDARY, ())

    def _note(self, op: OpRecord, tensors: Sequence[torch.Tensor]) -> None:
        if not self.may_compile:
            return
        graph = self._forward or self._backward_graph(op)
        if graph and not self._has_bf16 and any(result.dtype == torch.bfloat16 for result in op.writes):
            self.cannot_predict("Inductor may not compile code in bf16, which this GPU only emulates")
        if op.syncs and op.reads and self._simulator.on_gpu(tensors[0]):
            if graph:
                self.cannot_predict(f"{quoted_caller()} reads a value from the GPU, which is a graph break")
            elif self._capture:
                self._note_captured_read(op, tensors[: len(op.reads)])
        blocks = [self._simulator.block_of(tensor) for tensor in tensors]
        offsets = [int(tensor.storage_offset()) for tensor in tensors] if graph else []
        position = self._simulator.alloc_trace.count
        self._entries.append(Entry(op, position, graph, self._capture, blocks, offsets))

    def _note_captured_read(self, op: OpRecord, tensors: Sequence[torch.Tensor]) -> None:
        """A read of what follows from the batch becomes a guard. Any other rules out the CUDA graph."""
        self.has_value_guards = True
        is_branch = op.name == "equal" or (op.name in _GUARDS and tensors[0].dtype == torch.bool)
        if not all(map(self._simulator.is_certain, tensors)) or (self._simulator.in_model and not is_branch):
            self.cannot_predict(f"{quoted_caller()} reads a value that a CUDA graph cannot")
        elif op.kind != "transfer" and op.name not in _GUARDS:
            self.cannot_predict(f"`{op.name}` waits for the GPU, which a CUDA graph cannot")

    def _backward_graph(self, op: OpRecord) -> Graph | None:
        """Return the operator's backward graph. An eager kernel in the middle of one begins another."""
        if (call := self._call_of(op.node)) is None:
            if op.node != _ACCUMULATE_GRAD and (op.writes or op.node is None):
                self._backward = None
            return None
        if not self._backward or self._backward[0] != call:
            self._backward = call, replace(self._calls[call], is_backward=True, forward=self._calls[call])
        return self._backward[1]
