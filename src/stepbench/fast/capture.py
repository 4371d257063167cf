"""Rehearsing a step, capturing it as a CUDA graph, and replaying that."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepbench.core.errors import UnsupportedError
from stepbench.fast import adam
from stepbench.fast.batches import load
from stepbench.fast.crossings import Player, Questions, Recorder
from stepbench.fast.cuda import Cuda
from stepbench.fast.gradients import ByWeight, EarlyUpdate, Gradients
from stepbench.fast.passes import Outcome, Passes
from stepbench.fast.snapshot import host_random_state
from stepbench.meters.clock import Mark
from stepbench.workloads.trees import map_tensors, move, tensors_in


@dataclass
class Rehearsal:
    """What a pass that really ran, and was then undone, has shown."""

    questions: Questions
    answers: list[Any]
    uploads: list[Tensor]
    gradient_types: dict[Tensor, torch.dtype]
    from_one_product: set[Tensor]
    fusable: set[Tensor]
    obstacle: str | None


def rehearse(gpu: Cuda, passes: Passes, batch: Any) -> Rehearsal:
    """It also compiles and tunes all kernels, which cannot be done under capture."""
    drawn = host_random_state()
    with gpu.own_stream():
        copy = move(batch, passes.device)
        recorder = Recorder(passes.device, [*tensors_in(copy), *passes.model.buffers()])
        gradients = Gradients(passes.lane(gpu), any_dtype=True)
        found = passes.run(copy, gradients, recorder).gradients
    obstacle = recorder.obstacle
    if host_random_state() != drawn:
        obstacle = "the forward pass draws random numbers with Python or NumPy"
    elif any(gradient.is_sparse for gradient in found.values()):
        obstacle = "a gradient is sparse"
    kinds = {weight: gradient.dtype for weight, gradient in found.items()}
    recorded = (recorder.questions(), recorder.answers, recorder.uploads)
    return Rehearsal(*recorded, kinds, gradients.from_one_product, gradients.fusable, obstacle)


@dataclass
class Update:
    """An update within the graph."""

    optimizer: adam.GraphedAdam
    weights: set[Tensor]
    early: EarlyUpdate | None
    max_grad_norm: float | None


class Captured:
    def __init__(
        self, gpu: Cuda, passes: Passes, batch: Any, rehearsal: Rehearsal, update: Update | None, mark: Mark
    ) -> None:
        self._gpu, self._device, self._rehearsal, self._update = gpu, passes.device, rehearsal, update
        self._buffers = list(passes.model.buffers())
        if not self.suits(batch):
            raise UnsupportedError("the forward pass branches on a value that compiled code has changed")
        static = move(batch, passes.device)
        self._inputs = tensors_in(static)
        self._replay: Callable[[], None]
        self._replay, self._outcome = gpu.capture(lambda: self._record(passes, static, mark))
        self._owns_gradients = True
        if update:
            update.optimizer.upload()

    @property
    def asks_questions(self) -> bool:
        return bool(self._rehearsal.questions.calls)

    def _record(self, passes: Passes, batch: Any, mark: Mark) -> Outcome:
        mark("capture")
        rehearsal, update = self._rehearsal, self._update
        gradients = Gradients(passes.lane(self._gpu), update is not None, update.early if update else None)
        player = Player(self._device, rehearsal.answers, rehearsal.uploads)
        with torch.compiler.set_stance("fail_on_recompile"):
            outcome = passes.run(batch, gradients, player, mark)
        player.require_all_used()
        if update:
            rest: ByWeight = {
                w: outcome.gradients.pop(w) for w in list(outcome.gradients) if w in update.weights
            }
            outcome.grad_norm = update.optimizer.clip_and_launch(rest, update.max_grad_norm)
            outcome.updated = True
            mark("optimizer")
        return outcome

    def suits(self, batch: Any) -> bool:
        """For a batch of the right signature."""
        questions = self._rehearsal.questions
        return not questions.calls or questions.answered_alike(
            [*tensors_in(batch), *self._buffers], self._device
        )

    def replay(self, batch: Any) -> Outcome:
        """The gradients are lent until any graph's next replay. The rest is the caller's."""
        for static, given in zip(self._inputs, tensors_in(batch), strict=True):
            load(static, given)
        if self._update:
            self._update.optimizer.advance()
        self._replay()
        outcome = self._outcome
        if self._owns_gradients:  # for the first update only, so that the allocator's peak counts them
            lent = {weight: self._gpu.borrow(gradient) for weight, gradient in outcome.gradients.items()}
            self._outcome, self._owns_gradients = dataclasses.replace(outcome, gradients=lent), False
        loss, extras, norm = map_tensors(Tensor.clone, (outcome.loss, outcome.extras, outcome.grad_norm))
        return Outcome(loss, extras, dict(outcome.gradients), norm, outcome.updated, True, outcome.idle)
