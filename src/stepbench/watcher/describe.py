"""What can be read from the script's own objects. The rest stays None."""

from collections.abc import Sequence
from typing import Any

import torch

from stepbench.axes import optimizer as optimizer_axis
from stepbench.worker.machine import environment


def describe(
    optimizers: Sequence[torch.optim.Optimizer], gpu: torch.device | None, accumulation: int | None
) -> dict[str, Any]:
    device = gpu or torch.device("cpu")
    weights = {id(p): p for one in optimizers for group in one.param_groups for p in group["params"]}
    variant: dict[str, Any] = {"accumulate": accumulation}
    if len(optimizers) == 1:
        variant |= optimizer_axis.describe(optimizers[0], device)
    return {
        "environment": environment(device),
        "variant": variant,
        "optimizers": [type(one).__name__ for one in optimizers],
        "devices": sorted({str(weight.device) for weight in weights.values()}),
        "trainable_parameters": sum(p.numel() for p in weights.values() if p.requires_grad) or None,
    }
