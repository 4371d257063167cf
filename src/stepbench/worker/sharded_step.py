"""The step of `--parallel fsdp` rows."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

from stepbench.axes.phases import has_backward
from stepbench.worker.parallel_step import ParallelStep


class _NoAllGather(DefaultAllGather):
    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, *_: Any, **__: Any) -> None:
        # Blank memory could hold NaN or subnormal numbers, which take another time to compute with.
        for part in output_tensor.chunk(len(output_tensor) // len(input_tensor)):
            if part.data_ptr() != input_tensor.data_ptr():
                part.copy_(input_tensor)


class _NoReduceScatter(DefaultReduceScatter):
    def __call__(self, output_tensor: torch.Tensor, *_: Any, **__: Any) -> Any:
        output_tensor.zero_()


@dataclass(kw_only=True)
class ShardedStep(ParallelStep):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._units = [module for module in self.whole.modules() if isinstance(module, FSDPModule)]

    def begin_micro_batch(self, index: int) -> None:
        if self.accumulate > 1 and index in (0, self.accumulate - 1):
            self._units[0].set_requires_gradient_sync(index > 0)

    def clear_gradients(self) -> None:
        super().clear_gradients()
        if not has_backward(self.phases):  # which would free the root's gathered weights
            self._units[0].reshard()

    def is_ready(self) -> bool:
        return self.last_loss is not None

    @property
    def needs_peers_weights(self) -> bool:
        return self.team.size > 1

    def on_one_thread(self) -> contextlib.AbstractContextManager[None]:
        # gloo's threads may be the last to let go of a buffer. Without them, FSDP2 makes the same ones.
        return self.without_communication()

    @contextlib.contextmanager
    def without_communication(self) -> Iterator[None]:
        self._communicate_by(_NoAllGather(), _NoReduceScatter())
        try:
            yield
        finally:
            self._communicate_by(DefaultAllGather(), DefaultReduceScatter())

    def _communicate_by(self, gather: DefaultAllGather, scatter: DefaultReduceScatter) -> None:
        for unit in self._units:
            unit.set_custom_all_gather(gather)
            unit.set_custom_reduce_scatter(scatter)
