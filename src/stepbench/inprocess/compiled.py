"""`stepbench.compile_step`: the fastest step for the caller's own model and optimizer."""

import warnings
from collections.abc import Callable, Collection
from typing import Any, Literal, NoReturn

import torch
from torch import nn

from stepbench.fast.loop import Loop
from stepbench.inprocess.arguments import (
    default_group,
    default_loss,
    device_of,
    largest_norm,
    micro_batches,
    replicas_of,
    require_keywords,
    require_options,
    require_training_allowed,
    require_usable,
    unwrapped,
)


class CompiledStep:
    """Made by `compile_step`. Its tensors stay on the device, so nothing waits until they are read."""

    def __init__(self, loop: Loop, takes_keywords: bool) -> None:
        self._loop, self._takes_keywords, self._called = loop, takes_keywords, False
        self.extras: Any = None
        """What `loss_fn` returned beside the loss in the latest call, detached."""
        self.grad_norm: torch.Tensor | None = None
        """The norm before clipping in the latest update. It needs `max_grad_norm`, which may be infinite."""
        self.updated: bool = False
        """Whether the latest call was the last micro-batch of an update."""

    def __call__(self, batch: Any) -> torch.Tensor:
        """Train on one micro-batch, and return its loss."""
        if self._takes_keywords:
            require_keywords(batch)
        require_training_allowed()
        outcome = self._loop(batch)
        self.extras, self.updated, self._called = outcome.extras, outcome.updated, True
        if outcome.updated:
            self.grad_norm = outcome.grad_norm
        return outcome.loss

    def __reduce__(self) -> NoReturn:
        raise TypeError("a compiled step is tied to its model. Copy or save the model, and compile that.")

    def explain(self) -> str:
        """The techniques that the latest call used, and why it left out the others."""
        text = self._loop.techniques.explain(planned=not self._called)
        if replicas := self._loop.replicas:
            ranks = f"{replicas.size} rank{'s' * (replicas.size > 1)}"
            text += f"\nGradients are averaged over {ranks}, after each update's last backward pass."
        return text


def compile_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    loss_fn: Callable[[Any, Any], Any] | None = None,
    autocast: torch.dtype | None = None,
    max_grad_norm: float | None = None,
    scaler: torch.amp.GradScaler | None = None,
    accumulate: int = 1,
    without: Collection[str] = (),
    process_group: "torch.distributed.ProcessGroup | Literal['off'] | None" = None,
) -> CompiledStep:
    """Return `step`, where `step(batch)` does forward, backward, clipping and the update, and gives the loss.

    `loss_fn(model, batch)` gives a scalar, or a scalar and extra outputs; the default is
    `model(**batch).loss`. With `accumulate=N`, every Nth call updates with the mean gradient. `without`
    names techniques to leave out. The first call compiles.

    Gradients are averaged over the group of a DistributedDataParallel model, or for a plain model over
    `process_group`. "off" keeps the step to this rank.
    """
    model, wrapper = unwrapped(model)
    device = device_of(model)
    require_usable(optimizer, model)
    require_options(loss_fn, autocast, scaler)
    loss = loss_fn or default_loss
    loop = Loop(
        model,
        optimizer,
        wrapper.around(loss) if wrapper else loss,
        device,
        autocast=autocast,
        max_grad_norm=largest_norm(max_grad_norm),
        scaler=scaler,
        accumulate=micro_batches(accumulate),
        without=[without] if isinstance(without, str) else without or (),
        replicas=replicas_of(model, wrapper, optimizer, process_group),
    )
    if process_group is None and wrapper is None and (world := default_group()) and world.size() > 1:
        warnings.warn(
            "the model is no DistributedDataParallel, so each rank trains its own. To average their "
            'gradients pass process_group=torch.distributed.group.WORLD, or else pass "off".',
            stacklevel=2,
        )
    return CompiledStep(loop, takes_keywords=loss_fn is None)
