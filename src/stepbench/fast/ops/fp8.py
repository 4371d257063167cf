"""Linear layers whose three matmuls run in FP8, with one scale for each tensor.

    y = e4m3(x) @ e4m3(W).T        dx = e5m2(dy) @ e4m3(W)        dW = e5m2(dy).T @ e4m3(x)

Each scale maps the tensor's largest magnitude in this call to the dtype's largest, so nothing is remembered
between steps. This is torchao's default recipe. Parameters, biases and results keep their dtypes.

Casts decide how much FP8 gains. A maximum is first taken by rows, which Inductor fuses into the kernel that
computes the tensor. One kernel then writes both layouts that the matmuls need (kernels/to_fp8.py). Only the
FP8 copy of x is saved, and W is cast again in the backward pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepbench.base.numbers import round_up
from stepbench.compat.scaled_mm import scaled_mm

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
MULTIPLE = 16  # of which FP8 matmuls need their sizes to be
_SMALLEST_MAXIMUM = 1e-12  # so that a tensor of zeros has a scale


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` in FP8. The result has x's dtype."""
    return linears(x, [weight], [] if bias is None else [bias], x.dtype, [])[0]


torch.compiler.allow_in_graph(linear)  # so that it is one node, which match_linear.py can find


def linears(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    dtype: torch.dtype,
    dummies: Sequence[Tensor],
) -> list[Tensor]:
    """Several layers on one input, as one matmul. With the `dummy_kinds`, autograd skips the weights."""
    given = [weight.detach() for weight in weights] if dummies else weights
    parts = _Linears.apply(x.to(dtype).reshape(-1, x.shape[-1]), len(weights), *given, *dummies)
    parts = [part.unflatten(0, x.shape[:-1]) if x.ndim > 1 else part[0] for part in parts]
    return [part + bias.to(dtype) for part, bias in zip(parts, biases, strict=True)] if biases else parts


def dummy_kinds(rows: Any, inputs: int, outputs: int) -> list[tuple[Sequence[Any], torch.dtype]]:
    """The shapes and dtypes of what `linears` hands out for dW: x.T, dy.T, and their scales."""
    padded = round_up(rows, MULTIPLE)
    return [((inputs, padded), VALUES), ((outputs, padded), GRADIENTS), *[((), torch.float32)] * 2]


class _Linears(torch.autograd.Function):
    """`x @ cat(weights).T`, split by weight. It takes x, the number of weights, those, and dummies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, count: int, *others: Tensor) -> tuple[Tensor, ...]:
        weights = list(others[:count])
        ctx.has_dummies, ctx.is_trained = len(others) > count, any(ctx.needs_input_grad[2:])
        x_scale, weight_scale = _scale([x], VALUES), _scale(weights, VALUES)
        x8, x8_transposed = _to_fp8([x], 0, x_scale, VALUES, True, ctx.is_trained)
        weight8, _ = _to_fp8(weights, 0, weight_scale, VALUES, True, False)
        ctx.save_for_backward(x8_transposed, x_scale, weight_scale, *weights)
        y = scaled_mm(x8, weight8.T, (x_scale, weight_scale), x.dtype, fast_accumulation=True)
        return y.split([len(weight) for weight in weights], 1) if count > 1 else (y,)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x8_transposed, x_scale, weight_scale, *weights = ctx.saved_tensors
        dy_scale, dtype = _scale(gradients, GRADIENTS), gradients[0].dtype
        needs_dx, dx = ctx.needs_input_grad[0], None
        dy8, dy8_transposed = _to_fp8(list(gradients), 1, dy_scale, GRADIENTS, needs_dx, ctx.is_trained)
        if needs_dx:
            _, weight8_transposed = _to_fp8(weights, 0, weight_scale, VALUES, False, True)
            dx = scaled_mm(dy8, weight8_transposed.T, (dy_scale, weight_scale), dtype)
        nothing = [None] * len(weights)
        if ctx.has_dummies:
            return dx, None, *nothing, x8_transposed, dy8_transposed, x_scale, dy_scale
        if not ctx.is_trained:
            return dx, None, *nothing
        dw = scaled_mm(dy8_transposed, x8_transposed.T, (dy_scale, x_scale), dtype)
        return dx, None, *dw.split([len(weight) for weight in weights])


def _scale(parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """What one unit of the FP8 copy of these matrices is worth."""
    by_row = [part.abs().amax(1).float() for part in parts]
    return torch.cat(by_row).amax().clamp(min=_SMALLEST_MAXIMUM) / torch.finfo(dtype).max


def _new_outputs(
    parts: list[Tensor], dim: int, scale: Tensor, dtype: torch.dtype, plain: bool, transposed: bool
) -> tuple[Tensor, Tensor]:
    shape = list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    shapes = (shape if plain else (0,), (shape[1], round_up(shape[0], MULTIPLE)) if transposed else (0,))
    return scale.new_empty(shapes[0], dtype=dtype), scale.new_empty(shapes[1], dtype=dtype)


@torch.library.custom_op("stepbench::to_fp8", mutates_args=())
def _to_fp8(
    parts: list[Tensor], dim: int, scale: Tensor, dtype: torch.dtype, plain: bool, transposed: bool
) -> tuple[Tensor, Tensor]:
    """`cat(parts, dim) / scale` in FP8, and its transpose padded with zeros. One not asked for is empty."""
    from stepbench.fast.kernels import to_fp8

    outputs, start = _new_outputs(parts, dim, scale, dtype, plain, transposed), 0
    for part in parts:
        own = (slice(None),) * dim + (slice(start, start + part.shape[dim]),)
        own_transposed = (slice(None), own[0]) if dim == 0 and len(parts) > 1 else own[1:]
        to_fp8.launch(
            part,
            scale,
            outputs[0][own] if plain else None,
            outputs[1][own_transposed] if transposed else None,
        )
        start += part.shape[dim]
    return outputs


_to_fp8.register_fake(_new_outputs)
