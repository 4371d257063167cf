"""The body of a training loop: gradients, accumulation, and the update."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stepbench.axes.optimizer import weights_of
from stepbench.fast import adam
from stepbench.fast.averaging import average
from stepbench.fast.engine import Engine
from stepbench.fast.gradients import ByWeight
from stepbench.fast.passes import Outcome
from stepbench.fast.replicas import Replicas
from stepbench.fast.techniques import Techniques
from stepbench.fast.update import Sums, hand_over, update
from stepbench.fast.wrappers import require_whole
from stepbench.meters.clock import Mark, no_mark, on_device


class Loop:
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        loss_fn: Callable[[Any, Any], Any],
        device: torch.device,
        *,
        autocast: torch.dtype | None,
        max_grad_norm: float | None,
        scaler: torch.amp.GradScaler | None,
        accumulate: int,
        without: Iterable[str],
        replicas: Replicas | None = None,
    ) -> None:
        require_whole(model)
        self.replicas = replicas
        self._optimizer, self._device, self._autocast = optimizer, device, autocast
        self._max_grad_norm, self._accumulate = max_grad_norm, accumulate
        self._scaler = scaler if scaler and scaler.is_enabled() else None
        self.techniques = Techniques(without)
        self._sums = Sums() if accumulate > 1 else None
        self.engine = Engine(
            model, loss_fn, optimizer, max_grad_norm, self._sums, device, self.techniques, replicas
        )
        if optimizer is None:
            self.techniques.leave_out("update", "the step has no optimizer")
        elif replicas:
            self.techniques.leave_out("update", "the ranks average their gradients first, outside any graph")
        elif self._scaler or self._sums:
            why = "a loss scaler" if self._scaler else "accumulation"
            self.techniques.leave_out("update", f"with {why} the optimizer runs itself")
        if max_grad_norm is not None:
            self.techniques.leave_out("fuse", "clipping needs all gradients before any update")
        self._micro_batches = 0
        self._begun: int | None = None  # one rank may try a micro-batch again, after an error
        self.scale_loss(1.0)

    def scale_loss(self, scale: float) -> None:
        self.engine.passes.loss_factor.fill_(scale / self._accumulate)

    def __call__(self, batch: Any, mark: Mark = no_mark) -> Outcome:
        """Without an optimizer, the outcome of every last micro-batch has the mean gradients."""
        with self._surroundings():
            if self.replicas:
                self._begin_with(self.replicas)
            if self._scaler:
                factor = self.engine.passes.loss_factor
                factor.copy_(self._scaler.scale(torch.full_like(factor, 1 / self._accumulate)))
            outcome = self.engine.run(batch, mark)
            with torch.no_grad():
                gradients, outcome.gradients = outcome.gradients, {}
                if not self.replicas:
                    self._hand_over_strays(gradients)
                self._micro_batches += 1
                last = self._micro_batches % self._accumulate == 0
                if self._sums:
                    self._sums.add(gradients)
                    gradients = self._sums.take() if last else {}
                    mark("graph" if outcome.replayed else "backward")
                if self.replicas and last:
                    average(gradients, self.replicas)
                    self._hand_over_strays(gradients)
                    mark("graph" if outcome.replayed else "backward")
            if self._optimizer is None:
                outcome.gradients = gradients
            elif last and not outcome.updated:
                outcome.grad_norm = update(self._optimizer, gradients, self._max_grad_norm, self._scaler)
                outcome.updated = True
                mark("optimizer")
        return outcome

    def _begin_with(self, replicas: Replicas) -> None:
        replicas.require_supported()
        if self._begun != self._micro_batches and self._micro_batches % self._accumulate == 0:
            replicas.begin_step()
            self._begun = self._micro_batches

    @contextlib.contextmanager
    def _surroundings(self) -> Iterator[None]:
        """An autocast around the call holds for the forward pass alone."""
        kind = self._device.type
        around = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self.engine.passes.autocast = self._autocast or around
        with torch.autocast(kind, enabled=False), on_device(self._device):
            yield

    def _hand_over_strays(self, gradients: ByWeight) -> None:
        if self._optimizer and gradients:
            stepped = set(weights_of(self._optimizer))
            hand_over({weight: gradients.pop(weight) for weight in list(gradients) if weight not in stepped})

    def update_from(self, gradients: ByWeight) -> None:
        """The update that a replay would make from these gradients."""
        optimizer, gpu = self._optimizer, self.engine.gpu
        assert optimizer
        if not gpu or "update" in self.techniques.reasons() or adam.obstacle(optimizer, gradients):
            update(optimizer, gradients, self._max_grad_norm, None)
            return
        graphed = adam.GraphedAdam(optimizer, {weight: found.dtype for weight, found in gradients.items()})

        def work() -> Tensor | None:
            return graphed.clip_and_launch(gradients, self._max_grad_norm)

        replay, _ = gpu.capture(work)
        graphed.upload()
        graphed.advance()
        replay()
        gpu.release_memory()
