"""The step of `--compile step` and `--compile cudagraph` rows."""

import functools
from dataclasses import dataclass
from typing import Any

from stepbench.axes.phases import has_update
from stepbench.fast.gradients import ByWeight
from stepbench.fast.loop import Loop
from stepbench.fast.replicas import Replicas
from stepbench.fast.techniques import TECHNIQUES
from stepbench.meters.clock import Mark, no_mark
from stepbench.worker.step import Step

_OF_MODE = {"step": tuple(TECHNIQUES), "cudagraph": ("graph", "masks")}


def replicas_of(step: Step) -> Replicas | None:
    """A row's ranks have built equal weights."""
    group = step.team.group
    return None if group is None else Replicas(group, lambda: step.trainable, step.buffers)


@dataclass
class FastStep(Step):
    """`forward` and `backward` stay plain, for counting FLOPs."""

    mode: str = "step"

    def _make_loop(self, whole: bool) -> Loop:
        return Loop(
            self.model,
            self.optimizer if whole and has_update(self.phases) else None,
            self.loss_fn,
            self.device,
            autocast=self.autocast,
            max_grad_norm=self.max_grad_norm,
            scaler=self.scaler if whole else None,
            accumulate=self.accumulate,
            without=[name for name in TECHNIQUES if name not in _OF_MODE[self.mode]],
            replicas=replicas_of(self),
        )

    @functools.cached_property
    def _loop(self) -> Loop:
        return self._make_loop(whole=True)

    @functools.cached_property
    def _checked_loop(self) -> Loop:
        return self._make_loop(whole=False)

    def _run(self, loop: Loop, mark: Mark) -> ByWeight:
        for _ in range(self.accumulate):
            outcome = loop(self.batch, mark)
        self.last_loss = outcome.loss
        return outcome.gradients

    def __call__(self, mark: Mark = no_mark) -> None:
        self._run(self._loop, mark)

    def compute_gradients(self, mark: Mark = no_mark, loss_scale: float | None = None) -> None:
        loop = self._loop if self.optimizer is None and loss_scale is None else self._checked_loop
        if loss_scale is not None:  # the check, which changes switches that a graph has baked in
            loop.engine.drop_graphs()
            loop.engine.passes.around_backward = self.around_backward
            loop.scale_loss(loss_scale)
        for weight, gradient in self._run(loop, mark).items():
            weight.grad = gradient

    def update(self, scaled: bool = True) -> None:
        self._checked_loop.engine.drop_graphs()
        self._loop.update_from({w: w.grad for w in self.trainable if w.grad is not None})

    def is_ready(self) -> bool:
        return self.last_loss is not None and self._loop.engine.settled

    def release_graphs(self) -> None:
        self._loop.engine.drop_graphs()

    def observations(self) -> dict[str, Any]:
        reasons, asked = self._loop.techniques.reasons(), _OF_MODE[self.mode]
        unasked = [name for name in TECHNIQUES if name not in asked]
        return ({"not_asked_for": unasked} if unasked else {}) | {
            "techniques": [name for name in asked if name not in reasons],
            "left_out": {name: reasons[name] for name in asked if name in reasons},
        }
