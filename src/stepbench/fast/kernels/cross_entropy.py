"""Cross-entropy of each row of padded logits, and its gradient in their place. The arithmetic is fp32."""

import triton
import triton.language as tl
from torch import Tensor

from stepbench.fast.cross_entropy import Options

_BLOCK, _WARPS = 2048, 4


@triton.jit
def _activate(raw, scale, cap, CAPPED: tl.constexpr):
    """The logit that the loss sees, and its derivative."""
    z = raw.to(tl.float32) * scale
    slope = scale
    if CAPPED:
        # The usual form cancels near zero, where a cap's tanh mostly is.
        square = z * z
        series = z * (1 + square * (-1 / 3 + square * (2 / 15 - square * 17 / 315)))
        tanh = tl.where(square < 0.04, series, 1 - 2 / (tl.exp(2 * z) + 1))
        z = cap * tanh
        slope = scale * cap * (1 - tanh * tanh)
    return z, slope


@triton.jit
def _cross_entropy_forward(
    logits,
    targets,
    losses,
    log_sums,
    width: tl.constexpr,
    classes,
    ignored,
    scale,
    cap,
    smoothing,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + row)
    if target == ignored:
        tl.store(losses + row, 0.0)
    else:
        logits += row * width
        top = tl.full((), float("-inf"), tl.float32)
        exponentials, total = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            z, _ = _activate(tl.load(logits + columns, columns < width, 0.0), scale, cap, CAPPED)
            if smoothing > 0:
                total += tl.sum(tl.where(columns < classes, z, 0.0))
            z = tl.where(columns < classes, z, float("-inf"))
            higher = tl.maximum(top, tl.max(z))
            shift = tl.where(higher == float("-inf"), 0.0, higher)
            exponentials = exponentials * tl.exp(top - shift) + tl.sum(tl.exp(z - shift))
            top = higher
        log_sum = top + tl.log(exponentials)
        raw = tl.load(logits + target, (target >= 0) & (target < classes), 0.0)
        chosen, _slope = _activate(raw, scale, cap, CAPPED)
        tl.store(losses + row, log_sum - (1 - smoothing) * chosen - smoothing * total / classes)
        tl.store(log_sums + row, log_sum)


@triton.jit
def _cross_entropy_backward(
    logits,
    targets,
    upstream,
    log_sums,
    width: tl.constexpr,
    classes,
    ignored,
    scale,
    cap,
    smoothing,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + row)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logits += row * width + columns
    z, slope = _activate(tl.load(logits, (columns < width) & (target != ignored), 0.0), scale, cap, CAPPED)
    wanted = tl.where(columns == target, 1 - smoothing, 0.0) + smoothing / classes
    gradient = (tl.exp(z - tl.load(log_sums + row)) - wanted) * slope * tl.load(upstream + row)
    tl.store(logits, tl.where((columns < classes) & (target != ignored), gradient, 0.0), columns < width)


def _arguments(logits: Tensor, options: Options) -> tuple[object, ...]:
    width, cap = logits.shape[1], options.cap
    numbers = (float(options.scale), float(cap or 0), float(options.smoothing))
    return width, options.classes, options.ignore_index, *numbers, cap is not None


def forward(logits: Tensor, targets: Tensor, losses: Tensor, log_sums: Tensor, options: Options) -> None:
    block = min(_BLOCK, triton.next_power_of_2(logits.shape[1]))
    _cross_entropy_forward[(len(logits),)](
        logits, targets, losses, log_sums, *_arguments(logits, options), block, num_warps=_WARPS
    )


def backward(logits: Tensor, targets: Tensor, upstream: Tensor, log_sums: Tensor, options: Options) -> None:
    block = min(_BLOCK, triton.next_power_of_2(logits.shape[1]))
    _cross_entropy_backward[len(logits), triton.cdiv(logits.shape[1], block)](
        logits, targets, upstream, log_sums, *_arguments(logits, options), block, num_warps=_WARPS
    )
