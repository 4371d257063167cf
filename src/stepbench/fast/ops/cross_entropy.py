"""A linear layer and cross-entropy as one autograd node, for the technique `head`.

    forward    logits [tokens, padded classes] = hidden [tokens, width] @ weight.T + bias
               loss [tokens] = cross_entropy(logits, targets), in fp32
    backward   the logits are overwritten with their gradient, from which the other gradients follow

So there is only one tensor of the logits' size, in the matmul's dtype. Two things make it smaller:

- The rows that have a label are gathered first, and the others are never computed.
- Large logits are computed in chunks of rows. Each chunk's gradients follow at once, in the forward pass, and
  the backward pass only scales them. So no matmul runs twice.

The weight is padded with zero rows, because cuBLAS is slow for sizes that 8 does not divide, such as GPT-2's
vocabulary of 50,257.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stepbench.base.numbers import round_up
from stepbench.compat.tensors import assert_on_device
from stepbench.fast.kernels.arguments import Options
from stepbench.fast.ops.gradients import Gradients, WgradInputs
from stepbench.fast.ops.wgrad import multiply_in_fp32

_ALIGNMENT = 64  # cuBLAS's quick kernels need 8, and gain a little more up to here
_CHUNK_BYTES = 2**29  # of logits
_FEW_ROWS = 512  # of a chunk that saves memory. With fewer, its matmuls wait for the weight
_ROW_MULTIPLE = 128  # of a chunk, as of cuBLAS's tiles
_LARGEST_GRADIENT = 2.0**15  # of a logit, before it is scaled. fp16 holds it, and loses the least below it

# Given the targets, the ignored one and the FLOPs of a row: how many rows to compute. All the labels fit.
RowsFor = Callable[[Tensor, int, int], int]


def linear_cross_entropy(
    hidden: Tensor,
    layer: torch.nn.Linear,
    targets: Tensor,
    options: Options,
    gradients: Gradients | None,
    capacity: RowsFor,
    summed: bool,
    saves_memory: bool = False,
) -> Tensor:
    """The loss of each row, or their sum, in fp32. `gradients`, if given, may compute the layer's own."""
    weight, bias, rows = layer.weight, layer.bias, len(targets)
    ignored = targets == options.ignore_index
    fitting = ((targets >= 0) & (targets < options.classes)) | ignored
    assert_on_device(fitting.all(), "a target of cross_entropy is out of range")
    if not all(isinstance(part, torch.nn.Parameter | None) for part in (weight, bias)):
        gradients = None  # pruning, for one, computes the weight from another
    needed = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in (hidden, weight, bias)]
    kept = capacity(targets, options.ignore_index, 2 * weight.numel() * (1 + needed[0] + needed[1]))
    if kept < rows:
        assert_on_device(ignored.sum() >= rows - kept, "there are more labels than `head` has rows for")
        picked = ignored.to(torch.uint8).argsort(stable=True)[:kept]  # ignored rows fill up the rest
        hidden, targets = hidden.index_select(0, picked), targets.index_select(0, picked)

    inputs = (hidden.to(options.dtype), weight, bias, targets.contiguous(), options)
    chunk = _chunk_rows(kept, weight, options.dtype, trained=needed[1], saves_memory=saves_memory)
    with torch.autocast(hidden.device.type, enabled=False):
        if chunk < kept:
            losses: Tensor = _ChunkedLinearCrossEntropy.apply(*inputs, chunk, needed, summed)
        else:
            losses = _LinearCrossEntropy.apply(*inputs, gradients)
        if summed:
            return losses.sum()
        return losses.new_zeros(rows).index_copy(0, picked, losses) if kept < rows else losses


def _chunk_rows(
    rows: int, weight: Tensor, dtype: torch.dtype, trained: bool, saves_memory: bool = False
) -> int:
    """The size of the fewest chunks that are small enough.

    Each chunk reads and writes a trained weight's whole gradient in fp32. So those chunks are larger, and
    never smaller than that gradient, below which they would save no memory.
    """
    row_bytes = len(weight) * dtype.itemsize
    limit = max(2 * _CHUNK_BYTES, 4 * weight.numel()) if trained else _CHUNK_BYTES
    if saves_memory and not trained:
        limit = min(limit, max(_CHUNK_BYTES // 4, _FEW_ROWS * row_bytes))
    chunks = math.ceil(rows * row_bytes / limit)
    return round_up(math.ceil(rows / chunks), _ROW_MULTIPLE)


def _operands(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias as the matmul takes them."""
    as_it_is = weight.dtype == dtype and len(weight) % 8 == 0
    rows = len(weight) if as_it_is else round_up(len(weight), _ALIGNMENT)
    return _padded(weight, rows, dtype), None if bias is None else _padded(bias, rows, dtype)


def _padded(weight: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    """The tensor in `dtype`, with zero rows added up to `rows`."""
    if rows == len(weight):
        return weight.to(dtype)
    padded = weight.new_empty((rows, *weight.shape[1:]), dtype=dtype)
    padded[: len(weight)].copy_(weight)
    padded[len(weight) :].zero_()
    return padded


class _LinearCrossEntropy(torch.autograd.Function):
    """The node for logits in one piece. Its backward pass can run only once, since it overwrites them."""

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

        matrix, padded_bias = _operands(weight, bias, options.dtype)
        logits = functional.linear(hidden, matrix, padded_bias)
        losses, lse = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
        kernel.forward(logits, targets, losses, lse, options)
        ctx.save_for_backward(hidden, matrix, logits, targets, lse)
        ctx.layer, ctx.options, ctx.gradients = (weight, bias), options, gradients
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        from stepbench.fast.kernels import cross_entropy as kernel

        hidden, matrix, logits, targets, lse = ctx.saved_tensors
        kernel.backward(logits, targets, grad_loss.contiguous(), lse, ctx.options)
        torch.autograd.graph.increment_version(logits)  # so that a second backward pass is refused
        needed, classes = ctx.needs_input_grad, ctx.options.classes
        found = [logits @ matrix if needed[0] else None, *[None] * 5]
        if ctx.gradients is None:
            found[1] = (logits.T @ hidden)[:classes] if needed[1] else None
            found[2] = logits.sum(0)[:classes] if needed[2] else None
        elif needed[1] or needed[2]:
            weight, bias = ctx.layer
            weights, biases = [weight] if needed[1] else [], [bias] if needed[2] else []
            ctx.gradients.add([WgradInputs(weights, biases, hidden, logits)])
        return tuple(found)


class _ChunkedLinearCrossEntropy(torch.autograd.Function):
    """The node for logits in chunks. Its backward pass can run only once, since it scales in place.

    The forward pass computes the gradients as if every row's loss had the gradient `unit`. The true one is a
    factor for each row of `hidden`'s gradient. For the layer's own gradients it must be the same in all rows,
    as it is for a sum. Otherwise the backward pass computes the chunks again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        options: Options,
        chunk: int,
        needed: Sequence[bool],
        summed: bool,
    ) -> Tensor:
        ctx.options, ctx.chunk, ctx.recomputes = options, chunk, not summed and any(needed[1:])
        ctx.unit = _LARGEST_GRADIENT / abs(options.scale * (options.cap or 1))
        units = hidden.new_full(targets.shape, ctx.unit, dtype=torch.float32)
        now = [False] * 3 if ctx.recomputes else needed
        losses, found = _in_chunks(hidden, weight, bias, targets, options, chunk, units, now)
        ctx.save_for_backward(targets, *((hidden, weight, bias) if ctx.recomputes else found))
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        (targets, *saved), options = ctx.saved_tensors, ctx.options
        if ctx.recomputes:
            hidden, weight, bias = saved
            arguments = (options, ctx.chunk, grad_loss.contiguous(), ctx.needs_input_grad[:3])
            _, (grad_hidden, *own, _) = _in_chunks(hidden, weight, bias, targets, *arguments)
        else:
            grad_hidden, *own, largest = saved
            factors = grad_loss / ctx.unit
            labelled = targets != options.ignore_index  # the mean over no labels has an infinite gradient
            if largest is not None:
                overflows = ((largest * factors).half().isinf() & labelled).any()
                factors = torch.where(overflows, math.inf, factors)
            if grad_hidden is not None:
                grad_hidden.mul_(torch.where(labelled, factors, 0)[:, None])
            for gradient in own:
                if gradient is not None:
                    gradient.mul_(torch.where(labelled.any(), factors[0], 0))
        if options.dtype == torch.float16:  # a GradScaler must see the overflows that it sees in eager mode
            own = [None if gradient is None else gradient.half() for gradient in own]
        own = [None if gradient is None else gradient[: options.classes] for gradient in own]
        return grad_hidden, *own, *[None] * 5


def _in_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    options: Options,
    chunk: int,
    grad_loss: Tensor,
    needed: Sequence[bool],
) -> tuple[Tensor, list[Tensor | None]]:
    """Each row's loss, and the `needed` gradients of `hidden`, the padded weight and the padded bias in fp32.

    After those comes, in fp16 only, the largest magnitude in each row of the logits' gradient.
    """
    from stepbench.fast.kernels import cross_entropy as kernel

    matrix, padded_bias = _operands(weight, bias, options.dtype)
    losses, lse = torch.empty_like(grad_loss), torch.empty_like(grad_loss)
    grad_hidden = grad_loss.new_empty(hidden.shape) if needed[0] else None
    grad_weight = grad_loss.new_empty(matrix.shape) if needed[1] else None
    grad_bias = grad_loss.new_zeros(len(matrix)) if needed[2] else None
    largest = torch.empty_like(grad_loss) if any(needed) and options.dtype == torch.float16 else None
    for start in range(0, len(hidden), chunk):
        rows = slice(start, start + chunk)
        logits = functional.linear(hidden[rows], matrix, padded_bias)
        kernel.forward(logits, targets[rows], losses[rows], lse[rows], options)
        if any(needed):
            kernel.backward(logits, targets[rows], grad_loss[rows], lse[rows], options)
        if grad_hidden is not None:
            multiply_in_fp32(logits, matrix, grad_hidden[rows])
        if grad_weight is not None:
            multiply_in_fp32(logits.T, hidden[rows], grad_weight, add=start > 0)
        if grad_bias is not None:
            grad_bias += logits.sum(0, dtype=torch.float32)
        if largest is not None:
            largest[rows] = torch.linalg.vector_norm(logits, math.inf, dim=1)
        del logits  # before the next chunk's are allocated
    return losses, [grad_hidden, grad_weight, grad_bias, largest]
