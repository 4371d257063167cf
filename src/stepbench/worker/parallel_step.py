"""The step of `--parallel ddp` rows, and the single process that parallel rows are checked against."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from stepbench.axes import parallel
from stepbench.axes.phases import has_backward
from stepbench.fast.snapshot import Snapshot
from stepbench.meters.clock import Mark, no_mark
from stepbench.worker.step import Step


class Whole(nn.Module):
    """What is wrapped: the model with its loss function, which may have weights or call any part of it."""

    def __init__(self, model: nn.Module, loss_fn: object) -> None:
        super().__init__()
        self.parts = nn.ModuleList(part for part in (model, loss_fn) if isinstance(part, nn.Module))

    def forward(self, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        return compute()


@dataclass(kw_only=True)
class ParallelStep(Step):
    whole: nn.Module

    def loss(self) -> torch.Tensor:
        loss: torch.Tensor = self.whole(functools.partial(Step.loss, self))
        return loss

    @property
    def needs_peers_weights(self) -> bool:
        return False


@dataclass(kw_only=True)
class ReplicatedStep(ParallelStep):
    find_unused: bool | None = None
    _calls: int = field(default=0, init=False)
    _muted: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.find_unused is None:
            self.find_unused = has_backward(self.phases) and self.team.any(self._leaves_weights_unused())
        self.whole = self._ddp = parallel.replicate(self.whole, self.find_unused)

    def _leaves_weights_unused(self) -> bool:
        """DDP would wait for their gradients. Looking for them costs time, so it does that only if needed."""
        snapshot = Snapshot(self.buffers(), self.device, None)
        try:
            with torch.compiler.set_stance("force_eager"):
                self.forward().backward()
            return any(weight.grad is None for weight in self.trainable)
        except torch.OutOfMemoryError:  # the compiled step may still fit
            return False
        finally:
            self.clear_gradients()
            snapshot.restore()

    def __call__(self, mark: Mark = no_mark) -> None:
        super().__call__(mark)
        self._calls += 1

    def begin_micro_batch(self, index: int) -> None:
        self._ddp.require_backward_grad_sync = index == self.accumulate - 1 and not self._muted

    def is_ready(self) -> bool:
        return self._calls >= 2  # the second call sorts the buckets anew

    def unseen_bytes(self) -> int:
        sparse = {part.weight for part in self._ddp.modules() if getattr(part, "sparse", None) is True}
        return sum(weight.nbytes for weight in set(self._ddp.parameters()) - sparse if weight.requires_grad)

    @contextlib.contextmanager
    def without_communication(self) -> Iterator[None]:
        # The second switch is for sending rank 0's buffers to the rest, as a step begins.
        self._muted, self._ddp.require_forward_param_sync = True, False
        self.begin_micro_batch(0)
        try:
            yield
        finally:
            self._muted, self._ddp.require_forward_param_sync = False, True


@dataclass(kw_only=True)
class InTurnStep(Step):
    """One process that takes each rank's batch, from the same buffers and random state as that rank."""

    batches: list[Any]
    _losses: list[float] = field(default_factory=list, init=False)

    def compute_gradients(self, mark: Mark = no_mark, loss_scale: float | None = None) -> None:
        start, self._losses = Snapshot(self.buffers(), self.device, None), []
        for batch in self.batches:
            self.batch = batch
            start.restore()
            super().compute_gradients(mark, (loss_scale or 1) / len(self.batches))
            self._losses.append(super().global_loss())

    def global_loss(self) -> float:
        return statistics.mean(self._losses)
