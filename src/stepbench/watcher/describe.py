"""What can be read from the script's own objects. The rest stays None."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from stepbench.axes import optimizer as optimizer_axis
from stepbench.worker.machine import environment

_FSDP = "torch.distributed.fsdp"


def describe(
    optimizers: Sequence[torch.optim.Optimizer],
    models: Sequence[torch.nn.Module],
    gpu: torch.device | None,
    accumulation: int | None,
) -> dict[str, Any]:
    device = gpu or torch.device("cpu")
    weights = {id(p): p for one in optimizers for group in one.param_groups for p in group["params"]}
    variant: dict[str, Any] = {"accumulate": accumulation}
    if len(optimizers) == 1:
        variant |= optimizer_axis.describe(optimizers[0], device)
    if parallel := _parallel(models):
        variant["parallel"] = parallel
    # A DTensor counts as the whole weight. The first FSDP shows its optimizer only this rank's part.
    trainable = sum(p.numel() for p in weights.values() if p.requires_grad)
    whole = not _holds(models, _FSDP, "FullyShardedDataParallel")
    return {
        "environment": environment(device),
        "variant": variant,
        "optimizers": [type(one).__name__ for one in optimizers],
        "devices": sorted({str(weight.device) for weight in weights.values()}),
        "trainable_parameters": trainable if trainable and whole else None,
    }


def _parallel(models: Sequence[torch.nn.Module]) -> str | None:
    if _holds(models, _FSDP, "FSDPModule") or _holds(models, _FSDP, "FullyShardedDataParallel"):
        return "fsdp"
    return "ddp" if _holds(models, "torch.nn.parallel", "DistributedDataParallel") else None


def _holds(models: Sequence[torch.nn.Module], package: str, name: str) -> bool:
    """A script that has not imported a wrapper does not use it, and the import is slow."""
    wrapper = getattr(sys.modules.get(package), name, ())
    return any(isinstance(module, wrapper) for model in models for module in model.modules())
