"""Bringing a model that other code built to the variant's device, weight type and attention."""

from typing import Any

import torch
from torch import nn

from stepbench.axes import attention, precision
from stepbench.core.errors import UnsupportedError, summary
from stepbench.core.results import Variant
from stepbench.workloads.structure import attention_implementation, timm_attention_layers, transformers_models
from stepbench.workloads.trees import move
from stepbench.workloads.workload import LossFn, Workload


def adopt(model: nn.Module, batch: Any, loss_fn: LossFn, variant: Variant, device: torch.device) -> Workload:
    dtype, _ = precision.dtypes(variant["precision"])
    theirs = {p.dtype for p in model.parameters() if p.is_floating_point()}
    warnings = []
    if theirs - {dtype, torch.float32}:
        had = " and ".join(sorted(str(kind).removeprefix("torch.") for kind in theirs))
        warnings.append(f"the model's {had} weights were cast for --precision {variant['precision']}.")
    cast = dtype if theirs != {dtype} else None
    for module in (model, loss_fn) if isinstance(loss_fn, nn.Module) else (model,):
        module.to(device)
        if cast:
            cast_floats(module, cast)
    _set_attention(model, variant["attention"])
    return Workload(
        model,
        move(batch, device, cast),
        loss_fn,
        attention=attention_implementation(model),
        warnings=warnings,
    )


def cast_floats(model: nn.Module, dtype: torch.dtype) -> None:
    # Not `model.to(dtype)`, which also turns complex buffers, such as rotary tables, into real ones.
    {torch.float32: model.float, torch.bfloat16: model.bfloat16, torch.float16: model.half}[dtype]()


def _set_attention(model: nn.Module, requested: str | None) -> None:
    name = attention.implementation(requested)
    if name in (None, attention_implementation(model)):
        return
    found, layers = transformers_models(model), timm_attention_layers(model)
    if layers and not found and name in ("eager", "sdpa"):
        for layer in layers:
            layer.fused_attn = name == "sdpa"
    elif layers and not found:
        raise UnsupportedError(f"timm's attention is eager or sdpa, and cannot be {name}.")
    elif not found and name != "sdpa":
        raise UnsupportedError(
            f"--attention {name} needs a transformers or timm model with attention. For other models, "
            "hold SDPA to a kernel (sdpa:math, sdpa:flash) or choose in your function with --set."
        )
    for part in found:
        try:
            part.set_attn_implementation(name)
        except (ValueError, ImportError) as error:
            raise UnsupportedError(summary(error, 300)) from None
        if part.config._attn_implementation != name:  # transformers only logs this
            raise UnsupportedError(f"{type(part).__name__} cannot switch to {name} once it is built.")
