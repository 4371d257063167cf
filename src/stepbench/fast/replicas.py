"""The copies of one model on several ranks, and keeping their weights and buffers equal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stepbench.fast.wrappers import Wrapper

_BUCKET_BYTES = 25 * 2**20  # as DistributedDataParallel's


@dataclass
class Replicas:
    group: "dist.ProcessGroup"
    weights: Callable[[], list[Tensor]]  # in the same order on every rank
    buffers: Callable[[], list[Tensor]]
    are_equal: bool = True  # the weights
    bucket_bytes: int = _BUCKET_BYTES
    wrapper: Wrapper | None = None

    @classmethod
    def of_wrapper(cls, wrapper: Wrapper) -> "Replicas":
        return cls(wrapper.group, wrapper.weights, wrapper.buffers, True, wrapper.bucket_bytes, wrapper)

    @classmethod
    def of_model(
        cls, group: "dist.ProcessGroup", model: nn.Module, stepped: Callable[[], list[Tensor]]
    ) -> "Replicas":
        def weights() -> list[Tensor]:
            return list(dict.fromkeys([*model.parameters(), *stepped()]))

        return cls(group, weights, lambda: list(model.buffers()), are_equal=False)

    @property
    def size(self) -> int:
        return self.group.size()

    def require_supported(self) -> None:
        if self.wrapper:
            self.wrapper.require_plain()

    def begin_step(self) -> None:
        """Every rank takes the first one's buffers and, the first time, its weights."""
        if not self.are_equal:
            self._broadcast(self.weights())
            self.are_equal = True
        self._broadcast(self.buffers())
        if self.wrapper:
            self.wrapper.note_training()

    def gather(self, numbers: Sequence[int], device: torch.device) -> list[list[int]]:
        """Those of each rank. It waits for the device."""
        own = torch.tensor(numbers, device=device)
        found = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(found, own, group=self.group)
        return torch.stack(found).tolist()

    def _broadcast(self, tensors: list[Tensor]) -> None:
        if tensors:
            plain = [one.detach() for one in tensors]
            dist._broadcast_coalesced(self.group, plain, self.bucket_bytes, 0)  # type: ignore[attr-defined]
