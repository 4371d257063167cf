"""A linear layer and cross-entropy as one autograd node, which holds one narrow copy of the logits."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stepbench.core.numbers import round_up
from stepbench.fast.gradients import Gradients, Product

_ALIGNMENT = 64  # cuBLAS's quick kernels need 8, and gain a little more up to here


@dataclass(frozen=True)
class Options:
    classes: int
    dtype: torch.dtype  # of the product
    scale: float = 1.0
    cap: float | None = None  # the logits are cap * tanh(scale * product)
    ignore_index: int = -100
    smoothing: float = 0.0


def linear_cross_entropy(
    hidden: Tensor, layer: torch.nn.Linear, targets: Tensor, options: Options, gradients: Gradients | None
) -> Tensor:
    """The loss of each row, in fp32. `gradients` takes over the layer's own."""
    fitting = ((targets >= 0) & (targets < options.classes)) | (targets == options.ignore_index)
    torch._assert_async(fitting.all(), "a target of cross_entropy is out of range")
    if not all(isinstance(part, torch.nn.Parameter | None) for part in (layer.weight, layer.bias)):
        gradients = None  # pruning, for one, computes the weight from another
    inputs = (hidden.to(options.dtype), layer.weight, layer.bias, targets.contiguous())
    with torch.autocast(hidden.device.type, enabled=False):
        return _LinearCrossEntropy.apply(*inputs, options, gradients)  # type: ignore[no-any-return]


def _padded(weight: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    if rows == len(weight):
        return weight.to(dtype)
    padded = weight.new_empty((rows, *weight.shape[1:]), dtype=dtype)
    padded[: len(weight)].copy_(weight)
    padded[len(weight) :].zero_()
    return padded


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        options: Options,
        gradients: Gradients | None,
    ) -> Tensor:
        from stepbench.fast.kernels import cross_entropy as kernel

        as_it_is = weight.dtype == options.dtype and len(weight) % 8 == 0
        rows = len(weight) if as_it_is else round_up(len(weight), _ALIGNMENT)
        matrix = _padded(weight, rows, options.dtype)
        logits = functional.linear(
            hidden, matrix, None if bias is None else _padded(bias, rows, options.dtype)
        )
        losses, log_sums = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
        kernel.forward(logits, targets, losses, log_sums, options)
        ctx.save_for_backward(hidden, matrix, logits, targets, log_sums)
        ctx.layer, ctx.options, ctx.gradients = (weight, bias), options, gradients
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        from stepbench.fast.kernels import cross_entropy as kernel

        hidden, matrix, logits, targets, log_sums = ctx.saved_tensors
        kernel.backward(logits, targets, upstream.contiguous(), log_sums, ctx.options)
        torch.autograd.graph.increment_version(logits)  # so that a second backward pass is refused
        needed, classes = ctx.needs_input_grad, ctx.options.classes
        found = [logits @ matrix if needed[0] else None, *[None] * 5]
        if ctx.gradients is None:
            found[1] = (logits.T @ hidden)[:classes] if needed[1] else None
            found[2] = logits.sum(0)[:classes] if needed[2] else None
        elif needed[1] or needed[2]:
            weight, bias = ctx.layer
            ctx.gradients.add([Product([weight] * needed[1], [bias] * needed[2], hidden, logits)])
        return tuple(found)
