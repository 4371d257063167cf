"""Describe the training run from the script's own objects."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch

from stepbench.axes import optimizer as optimizer_axis
from stepbench.compat.modules import COMPILED_CALL, uncompiled
from stepbench.introspection.structure import attention_implementation
from stepbench.introspection.wrapping import is_ddp, is_fsdp, is_fsdp1
from stepbench.worker.machine import environment

_HALVES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def describe(
    optimizers: Sequence[torch.optim.Optimizer],
    models: Sequence[torch.nn.Module],
    gpu: torch.device | None,
    accumulation: int | None,
    manual: Sequence[torch.Tensor] = (),
    dtypes: Collection[torch.dtype] = (),
) -> dict[str, Any]:
    """Return the environment, the axis values that can be inferred, and facts about the optimizers.

    `manual` holds the parameters that the script updates without an optimizer. `dtypes` are those that its
    first pass was seen to compute in.
    """
    device = gpu or torch.device("cpu")
    parameters = {param for opt in optimizers for param in optimizer_axis.params_of(opt)} | {*manual}
    variant: dict[str, Any] = {"accumulate": accumulation}
    if len(optimizers) == 1:
        variant |= optimizer_axis.describe(optimizers[0], device)
    modules = [module for model in models for module in model.modules()]
    if any(map(is_fsdp, modules)):
        variant["parallel"] = "fsdp"
    elif any(map(is_ddp, modules)):
        variant["parallel"] = "ddp"
    # A DTensor reports its full size. FSDP1 shows the optimizer only this rank's shard.
    trainable = sum(param.numel() for param in parameters if param.requires_grad)
    is_complete = not any(map(is_fsdp1, modules))
    trained = [model for model in models if any(param in parameters for param in model.parameters())]
    held = parameters.union(*(model.parameters() for model in trained))
    is_compiled = any(
        uncompiled(module) is not module or vars(module).get(COMPILED_CALL) for module in modules
    )
    return {
        "environment": environment(device),
        "variant": variant,
        "optimizers": [type(optimizer).__name__ for optimizer in optimizers],
        "devices": sorted({str(param.device) for param in parameters}),
        "trainable_parameters": trainable if trainable and is_complete else None,
        "parameters": sum(param.numel() for param in held) if trained and is_complete else None,
        "precision": _precision(held, dtypes, is_compiled or not trained, gpu),
        "attention": next(filter(None, map(attention_implementation, trained)), None),
        "gpu_uuid": str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None,
    }


def _precision(
    parameters: Collection[torch.Tensor],
    dtypes: Collection[torch.dtype],
    is_hidden: bool,
    gpu: torch.device | None,
) -> str | None:
    """The name that `--precision` has for it. None if compiled code may hide an autocast."""
    sizes = Counter[torch.dtype]()
    for param in parameters:
        sizes[param.dtype] += param.numel()
    held = max(sizes, key=sizes.__getitem__, default=None)
    if held in _HALVES:
        return f"{_HALVES[held]}-true"
    if held != torch.float32:
        return None
    if narrow := [name for dtype, name in _HALVES.items() if dtype in dtypes]:
        return f"{narrow[0]}-mixed"
    is_tf32 = gpu is not None and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return None if is_hidden else "tf32" if is_tf32 else "fp32"
