"""Accumulating, clipping and the optimizer's own step. On a GPU they are queued while the graph runs."""

from collections.abc import Iterable

import torch
from torch import Tensor

from stepbench.axes.optimizer import weights_of
from stepbench.fast.gradients import ByWeight


class Sums:
    """The gradients of the micro-batches so far."""

    def __init__(self) -> None:
        self._sums: ByWeight = {}
        self._room: ByWeight = {}

    def reserve(self, weights: Iterable[Tensor]) -> None:
        """For gradients that a graph only lends."""
        for weight in weights:
            if weight not in self._room:
                self._room[weight] = torch.empty_like(weight)

    def release(self) -> None:
        self._room = {}

    def add(self, gradients: ByWeight) -> None:
        if later := [weight for weight in gradients if weight in self._sums]:
            torch._foreach_add_([self._sums[w] for w in later], [gradients[w] for w in later])
        first = {weight: gradient for weight, gradient in gradients.items() if weight not in self._sums}
        if lent := [weight for weight in first if weight in self._room]:
            torch._foreach_copy_([self._room[w] for w in lent], [first[w] for w in lent])
        self._sums.update({weight: self._room.get(weight, gradient) for weight, gradient in first.items()})

    def take(self) -> ByWeight:
        sums, self._sums = self._sums, {}
        return sums


def update(
    optimizer: torch.optim.Optimizer,
    gradients: ByWeight,
    max_grad_norm: float | None,
    scaler: torch.amp.GradScaler | None,
) -> Tensor | None:
    """Returns the gradients' norm before clipping, where they are clipped."""
    weights, norm = weights_of(optimizer), None
    try:
        for weight in weights:
            weight.grad = gradients.get(weight)
        if max_grad_norm is not None:
            if scaler:
                scaler.unscale_(optimizer)
            norm = torch.nn.utils.clip_grad_norm_(weights, max_grad_norm)
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
    finally:
        for weight in weights:
            weight.grad = None
    return norm


def hand_over(gradients: ByWeight) -> None:
    """Into `.grad`, as a backward pass would: another optimizer may be waiting for these."""
    for weight, gradient in gradients.items():
        if weight.grad is None:
            weight.grad = gradient.to(weight.dtype, copy=True)
        else:
            weight.grad.add_(gradient)
