"""What each block of a simulated step is for: parameters, gradients, optimizer state or activations."""

from collections.abc import Iterator

import torch

from stepbench.core.results import RANK_KINDS
from stepbench.forecast.disguise import GPU
from stepbench.forecast.simulator import Simulator
from stepbench.forecast.tape import Block, Change, Event
from stepbench.meters.memory import storage_bytes
from stepbench.meters.owners import OUTSIDE, Owners
from stepbench.meters.shards import is_sharded
from stepbench.worker.step import Step
from stepbench.workloads.trees import tensors_in


class Kinds:
    """Give `mark` to the step. Blocks that it does not claim are temporaries."""

    def __init__(self, step: Step, simulator: Simulator, owners: Owners) -> None:
        self._step, self._simulator = step, simulator
        self.largest: dict[str, int | None] = {
            "parameters": storage_bytes(step.weights.values(), GPU),
            "gradients": None,
            "optimizer_state": None,
            "activations": None,
        }
        self._owner = {id(weight): OUTSIDE for weight in step.weights.values()}
        for tensor, module in owners.holdings():
            self._owner[id(tensor)] = module
            self._claim([tensor], "parameters", module)
        self._claim(tensors_in(step.batch), "activations", "(batch)")

    def mark(self, phase: str) -> None:
        step, tape = self._step, self._simulator.tape
        if phase == "forward":
            kept = [
                block
                for block in _taken_in_this_phase(tape.events)
                if block in tape.live and block.module and block.kind not in RANK_KINDS
            ]
            for block in kept:
                block.kind = "activations"
            self.largest["activations"] = sum(block.size for block in kept)
        elif phase == "backward":
            for weight in step.trainable:
                # The shards of a whole block's gradients lie in one buffer, which stays the block's.
                owner = None if is_sharded(weight) else self._owner[id(weight)]
                self._claim(tensors_in(weight.grad), "gradients", owner)
            self.largest["gradients"] = storage_bytes(tensors_in([w.grad for w in step.trainable]), GPU)
        elif step.optimizer:
            for block in _taken_in_this_phase(tape.events):
                block.module = "(optimizer)"
            for weight, state in step.optimizer.state.items():
                self._claim(tensors_in(state), "optimizer_state", self._owner.get(id(weight), ""))
            self.largest["optimizer_state"] = step.optimizer_bytes()
        tape.events.append(phase)

    def _claim(self, tensors: list[torch.Tensor], kind: str, module: str | None) -> None:
        for tensor in tensors:
            if block := self._simulator.block_of(tensor):
                block.kind, block.module = kind, block.module if module is None else module


def _taken_in_this_phase(events: list[Event]) -> Iterator[Block]:
    for event in reversed(events):
        if not isinstance(event, Change):
            return
        if event.taken:
            yield event.block
