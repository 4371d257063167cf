"""Mark the phases in a script's allocation trace, and label its blocks by kind and module."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from stepbench.compat.modules import uncompiled
from stepbench.introspection.quantized import with_scales
from stepbench.introspection.shards import plain_tensors
from stepbench.introspection.trees import tensors_in
from stepbench.meters.module_tracker import OUTSIDE, ModuleTracker
from stepbench.simulator.compiled.compiler import Compiler
from stepbench.simulator.device.simulator import Simulator
from stepbench.simulator.memory.alloc_trace import Block, Change, Event, activation_bytes
from stepbench.simulator.time.records import Phase

SETUP, EVALUATION = "setup", "evaluation"
_UNLABELED = "temporaries"


class Phases:
    """The running phase, and each kind of tensor at its largest."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator, self._trace = simulator, simulator.alloc_trace
        self.tracker = ModuleTracker(nn.Module())
        simulator.module = self.tracker.current
        self.current, self._start = SETUP, 0
        self.largest: dict[str, int | None] = {}
        self._owners: dict[int, str] = {}  # each parameter's module
        self.update_ends: list[int] = []  # in the trace
        self._compiled = 0  # the number of events that are those of the compiled script
        self._compiled_activations = 0

    def enter(self, phase: str) -> None:
        """End the running phase, unless it is `phase`."""
        if phase == self.current:
            return
        events = self._trace.events
        new = [
            event.block for event in events[self._start :] if isinstance(event, Change) and event.allocated
        ]
        if self.current == "forward" and phase == "backward":
            kept = [block for block in new if block in self._trace.live and block.kind == _UNLABELED]
            self._label([block for block in kept if block.module], "activations")
        elif self.current == "optimizer":
            for block in new:
                block.module = "(optimizer)" if block.kind == _UNLABELED else block.module
        events.append(self.current)
        self.current, self._start = phase, len(events)

    def end_update(self) -> None:
        self.update_ends.append(len(self._trace.events))

    def early_evaluations(self) -> list[list[Event]]:
        """Return the events of each evaluation before the first update, unless one came later."""
        events = self._trace.events
        ends = [-1, *(at for at, event in enumerate(events) if isinstance(event, str))]
        spans = [(before + 1, end) for before, end in itertools.pairwise(ends) if events[end] == EVALUATION]
        has_later = self.update_ends and any(end >= self.update_ends[0] for _, end in spans)
        return [] if has_later else [events[start:end] for start, end in spans]

    def compile(self, compiler: Compiler, timed: Sequence[Phase]) -> list[Phase]:
        """Rewrite the events since the last call as compiled code has them, and return `timed` likewise."""
        events = self._trace.events
        new, timed = compiler.rewrite(events[self._compiled :], timed)
        events[self._compiled :] = new
        self._start = next((at + 1 for at in reversed(range(len(events))) if isinstance(events[at], str)), 0)
        self._compiled = len(events)
        if compiler.was_called and "forward" in new:
            self._compiled_activations = max(self._compiled_activations, activation_bytes(new))
            self.largest["activations"] = self._compiled_activations
        return timed

    def add_model(self, model: nn.Module) -> None:
        self.tracker.add(model := uncompiled(model))
        for tensor, module in ModuleTracker(model).holdings():
            self._owners[id(tensor)] = module

    def label_parameters(self, tensors: Iterable[torch.Tensor]) -> None:
        self._claim([(tensor, with_scales(tensor)) for tensor in tensors], "parameters")

    def label_gradients(self, parameters: Iterable[torch.Tensor]) -> None:
        self._claim([(weight, weight.grad) for weight in parameters if weight.is_leaf], "gradients")

    def label_state(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        self._claim([item for optimizer in optimizers for item in optimizer.state.items()], "optimizer_state")

    def _claim(self, held: list[tuple[torch.Tensor, Any]], kind: str) -> None:
        """Label the tensors that each parameter holds."""
        blocks = set()
        for weight, tensors in held:
            for tensor in plain_tensors(tensors_in(tensors)):
                if block := self._simulator.block_of(tensor):
                    block.module = self._owners.get(id(weight), OUTSIDE)
                    blocks.add(block)
        self._label(blocks, kind)

    def _label(self, blocks: Iterable[Block], kind: str) -> None:
        total = 0
        for block in blocks:
            block.kind, total = kind, total + block.size
        self.largest[kind] = max(self.largest.get(kind) or 0, total)
