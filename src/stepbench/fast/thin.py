"""An fp32 layer with few inputs and many outputs, as the second of a LoRA adapter is.

cuBLAS gives the long sums of its input's gradient to a few multiprocessors. In shares, they take a fifth
of the time.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_MOST_INPUTS, _SHARE = 64, 256


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For weights that need no gradient from autograd."""
    outputs, inputs = weight.shape
    thin = inputs <= _MOST_INPUTS and outputs > _SHARE and outputs % _SHARE == 0
    if thin and weight.dtype == torch.float32 and bias is None:
        return _InShares.apply(x, weight)  # type: ignore[no-any-return]
    return functional.linear(x, weight, bias)


class _InShares(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return functional.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        weight = ctx.saved_tensors[0].unflatten(0, (-1, _SHARE))
        shares = gradient.reshape(-1, len(weight), _SHARE).transpose(0, 1)
        return torch.bmm(shares, weight).sum(0).view(*gradient.shape[:-1], weight.shape[2]), None
