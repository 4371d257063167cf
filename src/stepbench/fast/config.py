"""What a compiled step is made from."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from stepbench.axes.optimizer import params_of
from stepbench.runtime import cuda
from stepbench.runtime.replicas import Replicas
from stepbench.runtime.sharding import Sharding

_CHECKPOINTING_FLAGS = ("gradient_checkpointing", "grad_checkpointing")  # of transformers, diffusers and timm


def is_checkpointed(modules: Iterable[torch.nn.Module]) -> bool:
    """Whether a model's own checkpointing is on, which says that memory matters more than time."""
    return any(vars(module).get(flag) for module in modules for flag in _CHECKPOINTING_FLAGS)


@dataclass
class StepConfig:
    """The arguments of `compile_step`, after they have been checked."""

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer | None  # None for a step that only computes gradients
    loss_fn: Callable[[Any, Any], Any]
    device: torch.device
    autocast: torch.dtype | None
    max_grad_norm: float | None
    scaler: torch.amp.GradScaler | None
    accumulate: int
    without: Collection[str]
    replicas: Replicas | None  # the ranks over which gradients are averaged
    sharding: Sharding | None = None  # set if FSDP2 does that, in place of the step
    fp8: bool = False  # run the blocks' linear layers in FP8

    def __post_init__(self) -> None:
        self.scaler = self.scaler if self.scaler and self.scaler.is_enabled() else None
        self.gpu = cuda.open_gpu(self.device)  # None unless the device is an NVIDIA GPU

    def trainable(self) -> list[torch.Tensor]:
        """The parameters of the model and of the optimizer that require a gradient now."""
        stepped = params_of(self.optimizer) if self.optimizer else ()
        return [p for p in dict.fromkeys([*self.model.parameters(), *stepped]) if p.requires_grad]
