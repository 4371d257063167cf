"""Labels each allocation of a simulated step as parameters, gradients, optimizer state or activations."""

from collections.abc import Iterator

import torch

from stepbench.introspection.quantized import with_scales
from stepbench.introspection.shards import is_sharded, plain_tensors
from stepbench.introspection.trees import tensors_in
from stepbench.meters.memory import storage_bytes
from stepbench.meters.module_tracker import OUTSIDE, ModuleTracker
from stepbench.results.row import RANK_KINDS
from stepbench.simulator.device.device_mode import GPU
from stepbench.simulator.device.simulator import Simulator
from stepbench.simulator.memory.alloc_trace import Block, Change, Event
from stepbench.worker.steps.step import Step


class MemoryKinds:
    """Labels a step's memory blocks by kind and module. Blocks that get no label are temporaries.

    Pass `mark` to the step, which calls it at the end of each phase. `largest` has each kind's own largest
    size, in bytes.
    """

    def __init__(self, step: Step, simulator: Simulator, tracker: ModuleTracker) -> None:
        self._step, self._simulator = step, simulator
        weights = [tensor for weight in step.params.values() for tensor in with_scales(weight)]
        self.largest: dict[str, int | None] = {
            "parameters": storage_bytes(weights, GPU),
            "gradients": None,
            "optimizer_state": None,
            "activations": None,
        }
        self._owner = {id(weight): OUTSIDE for weight in step.params.values()}
        for tensor, module in tracker.holdings():
            self._owner[id(tensor)] = module
            self._claim(with_scales(tensor), "parameters", module)
        self._claim(tensors_in(step.batch), "activations", "(batch)")

    def mark(self, phase: str) -> None:
        step, alloc_trace = self._step, self._simulator.alloc_trace
        if phase == "forward":
            kept = [
                block
                for block in _taken_in_this_phase(alloc_trace.events)
                if block in alloc_trace.live and block.module and block.kind not in RANK_KINDS
            ]
            for block in kept:
                block.kind = "activations"
            self.largest["activations"] = sum(block.size for block in kept)
        elif phase == "backward":
            for weight in step.trainable:
                # FSDP2 keeps a whole layer's gradient shards in one buffer, which keeps its module.
                owner = None if is_sharded(weight) else self._owner[id(weight)]
                self._claim(tensors_in(weight.grad), "gradients", owner)
            self.largest["gradients"] = storage_bytes(tensors_in([w.grad for w in step.trainable]), GPU)
        elif step.optimizer:
            for block in _taken_in_this_phase(alloc_trace.events):
                block.module = "(optimizer)"
            for weight, state in step.optimizer.state.items():
                self._claim(tensors_in(state), "optimizer_state", self._owner.get(id(weight), ""))
            self.largest["optimizer_state"] = step.optimizer_bytes()
        alloc_trace.events.append(phase)

    def _claim(self, tensors: list[torch.Tensor], kind: str, module: str | None) -> None:
        """Label the blocks of `tensors` with `kind`, and with `module` unless that is None."""
        for tensor in plain_tensors(tensors):
            if block := self._simulator.block_of(tensor):
                block.kind, block.module = kind, block.module if module is None else module


def _taken_in_this_phase(events: list[Event]) -> Iterator[Block]:
    """Yield the blocks that were allocated since the last phase ended, latest first."""
    for event in reversed(events):
        if not isinstance(event, Change):
            return
        if event.allocated:
            yield event.block
