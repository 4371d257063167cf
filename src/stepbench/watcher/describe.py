"""What can be read from the script's own objects. The rest stays None."""

from collections.abc import Sequence
from typing import Any

import torch

from stepbench.axes import optimizer as optimizer_axis
from stepbench.meters.wrapping import is_ddp, is_first_fsdp, is_fsdp
from stepbench.worker.machine import environment


def describe(
    optimizers: Sequence[torch.optim.Optimizer],
    models: Sequence[torch.nn.Module],
    gpu: torch.device | None,
    accumulation: int | None,
) -> dict[str, Any]:
    device = gpu or torch.device("cpu")
    weights = {weight for one in optimizers for weight in optimizer_axis.weights_of(one)}
    variant: dict[str, Any] = {"accumulate": accumulation}
    if len(optimizers) == 1:
        variant |= optimizer_axis.describe(optimizers[0], device)
    modules = [module for model in models for module in model.modules()]
    if any(map(is_fsdp, modules)):
        variant["parallel"] = "fsdp"
    elif any(map(is_ddp, modules)):
        variant["parallel"] = "ddp"
    # A DTensor counts as the whole weight. The first FSDP shows its optimizer only this rank's part.
    trainable = sum(weight.numel() for weight in weights if weight.requires_grad)
    whole = not any(map(is_first_fsdp, modules))
    return {
        "environment": environment(device),
        "variant": variant,
        "optimizers": [type(one).__name__ for one in optimizers],
        "devices": sorted({str(weight.device) for weight in weights}),
        "trainable_parameters": trainable if trainable and whole else None,
    }
