"""Refusing bad arguments before any long work."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from stepbench.axes import optimizer as optimizer_axis
from stepbench.core.errors import UsageError


def checked(name: str, parse: Callable[[Any], Any], value: object) -> Any:
    try:
        return None if value is None else parse(value)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None


def require_usable(optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}.")
    if set(model.parameters()).isdisjoint(optimizer_axis.weights_of(optimizer)):
        raise UsageError("the optimizer holds none of this model's parameters.")
    optimizer_axis.require_plain_step(type(optimizer))


def device_of(model: nn.Module) -> torch.device:
    if not isinstance(model, nn.Module):
        raise UsageError(
            f"model must be a torch.nn.Module, not {type(model).__name__}. For a name, use stepbench.run."
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UsageError("the model has lazy layers. Call it once first, so that they take their shapes.")
    if not any(weight.requires_grad for weight in model.parameters()):
        raise UsageError("the model has no trainable parameters.")
    devices = {weight.device for weight in model.parameters()}
    if len(devices) > 1 or not {device.type for device in devices} <= {"cpu", "cuda"}:
        raise UsageError(
            f"the model must be on the CPU or on one CUDA device, not on {sorted(map(str, devices))}."
        )
    return devices.pop()


def require_autocast_type(autocast: object) -> None:
    if autocast not in (None, torch.bfloat16, torch.float16):
        raise UsageError(f"autocast must be torch.bfloat16, torch.float16 or None, not {autocast!r}.")


def require_keywords(batch: object) -> None:
    if not isinstance(batch, Mapping):
        raise UsageError(
            "the default loss is model(**batch).loss, and this batch is not a dict. Pass loss_fn."
        )
