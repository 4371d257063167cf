"""The time that a step cannot beat on a GPU, from its datasheet."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from stepbench.core.gpus import Datasheet
from stepbench.forecast.phantoms import tensors_of
from stepbench.forecast.scratch import uses_tf32
from stepbench.meters.flops import product_flops

_RATES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


class Work:
    """Observes operators, and counts the products that this variant does, recomputation included."""

    def __init__(self) -> None:
        self._flops: Counter[str] = Counter()
        self.saw_grouped_product = self.saw_fp32_convolution = False

    def __call__(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if not (flops := product_flops(func, args, kwargs, result)):
            return
        self.saw_grouped_product |= "grouped_mm" in func.__name__
        named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False))
        if named.get("is_causal"):  # fused kernels skip the masked half
            flops //= 2
        convolution = "convolution" in func.__name__
        # The efficient kernel does fp32 on tensor cores too.
        tf32 = uses_tf32(convolution) or "attention" in func.__name__
        rate = _RATES.get(tensors_of(args)[0].dtype, "tf32" if tf32 else "fp32")
        self._flops[rate] += flops
        self.saw_fp32_convolution |= convolution and rate == "fp32"

    def seconds(self, gpu: Datasheet) -> float:
        rates = gpu.peaks._asdict()
        return sum(flops / ((rates[kind] or rates["fp32"]) * 1e12) for kind, flops in self._flops.items())


def update_seconds(gradient_bytes: int, state_bytes: int, gpu: Datasheet) -> float:
    """Gradients are read. Their weights, which are as large, and the state are read and written."""
    return (3 * gradient_bytes + 2 * state_bytes) / (gpu.gb_per_s * 1e9)
