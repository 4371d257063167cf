"""Which kernels PyTorch launches for an operator without matmuls, and the work that each does.

The rules follow ATen's CUDA source. An operator without a rule is taken to be elementwise if its operands
broadcast to its result, a reduction if its result is the smaller, and else a kernel of the type `gather`.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from stepbench.base.numbers import round_up
from stepbench.simulator.time.records import Operand, OpRecord

_CHUNKS, _CHUNK = 320, 65536  # the most chunks in a launch of a foreach kernel, and the elements in each
_TENSORS = (110, 64, 48, 36, 30)  # the most tensors in one, by the number of lists
_WARP_SOFTMAX_BYTES = 8192  # up to this size, a row is read once and stays in registers
_SORT_LAUNCHES = 6
_WARP = 32
_MANY_ROWS = 2**16  # beyond these, layer norm's backward pass splits the rows among its blocks too
_TRANSCENDENTAL = ("gelu", "silu", "sigmoid", "tanh", "erf", "softplus", "mish", "elu", "sin", "cos", "exp")


class Launch(NamedTuple):
    """The work of a kernel, or of `calls` kernels that share it."""

    kernel: str  # a key of `kernels` in coefficients/memory_bound.json
    elements: float
    nbytes: float  # read and written
    calls: int = 1
    blocks: int = 0  # its rows or channels, if each has a cost of its own, such as a block of threads
    threads: int = 0  # what such a block takes of an SM's 2,048, if they may be too few to fill the GPU


def launches(op: OpRecord) -> list[Launch]:
    """Return the operator's kernels."""
    return list(_rule(op.name)(op))


@functools.cache
def _rule(name: str) -> Callable[[OpRecord], Iterator[Launch]]:
    if name.startswith(("_foreach_", "_fused_", "_amp_foreach_")):
        return _multi_tensor
    if name.startswith("bitsandbytes::optimizer_update_8bit"):
        return _one_kernel("8-bit-optimizer")
    if "::" in name:  # a library's own kernel, which is written to stream its operands
        return _one_kernel("vectorized")
    return _RULES.get(name.removesuffix("_"), _by_shapes)


def _largest(operands: Sequence[Operand]) -> int:
    return max((operand.numel for operand in operands), default=0)


def _one_kernel(kernel: str) -> Callable[[OpRecord], Iterator[Launch]]:
    """Return the rule for a kernel of this type, which visits each element of its largest operand."""

    def rule(op: OpRecord) -> Iterator[Launch]:
        yield Launch(kernel, _largest((*op.reads, *op.writes)), op.nbytes)

    return rule


def _by_shapes(op: OpRecord) -> Iterator[Launch]:
    if not op.writes:  # the host reads a value
        yield Launch("vectorized", 0, 0)
    elif all(_broadcasts(operand.shape, op.writes[0].shape) for operand in op.reads):
        yield _elementwise(op.name, op.reads, op.writes[0])
    elif len(op.reads) == 1 and op.writes[0].numel < op.reads[0].numel:
        yield from _reduction(op)
    else:
        yield Launch("gather", _largest((*op.reads, *op.writes)), op.nbytes)


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1], strict=False))


@functools.cache
def _layout(shape: tuple[int, ...], stride: tuple[int, ...]) -> tuple[tuple[int, int, int], ...]:
    """Return (stride, size, dimension from the end) for each dimension longer than 1, the innermost first."""
    dims = enumerate(zip(stride[::-1], shape[::-1], strict=True))
    return tuple(sorted((step, size, dim) for dim, (step, size) in dims if size > 1))


def _is_dense(operand: Operand) -> bool:
    """Whether the elements fill a range of memory, in any order of the dimensions."""
    layout = _layout(operand.shape, operand.stride)
    return all(
        step == math.prod(size for _, size, _ in layout[:at]) for at, (step, _, _) in enumerate(layout)
    )


def _is_contiguous(operand: Operand) -> bool:
    return _layout(operand.shape, operand.stride) == _layout(operand.shape, operand.contiguous().stride)


def _elementwise(name: str, reads: Sequence[Operand], result: Operand) -> Launch:
    """Choose TensorIterator's kernel. It vectorizes only if all operands have one dense layout and dtype."""
    layout = _layout(result.shape, result.stride)
    layouts = [_layout(operand.shape, operand.stride) for operand in reads]
    dtypes = {operand.dtype for operand in (*reads, result)} - {torch.bool}
    is_copy = name in ("_to_copy", "copy_")
    # Of the casts, only those from fp32 to 16 bits have a kernel of their own.
    casts = len(dtypes) > 1 and not (
        is_copy and (reads[0].dtype, result.dtype.itemsize) == (torch.float32, 2)
    )
    innermost = layout[0][2] if layout else None
    if any(dim == innermost and step > 2 for other in layouts for step, _, dim in other):
        kernel = "transposing"
    elif not (_is_dense(result) and all(other == layout for other in layouts)):
        kernel = "strided-casting" if casts else "strided"
    elif casts:
        kernel = "casting"
    else:
        kernel = "transcendental" if name.removesuffix("_backward") in _TRANSCENDENTAL else "vectorized"
    return Launch(kernel, result.numel, sum(operand.nbytes for operand in (*reads, result)))


def _reduction(op: OpRecord) -> Iterator[Launch]:
    source, dims = op.reads[0], op.arguments.get("dim")
    reduced = {
        dim % len(source.shape) for dim in ((dims,) if isinstance(dims, int) else dims or ()) if source.shape
    }
    layout = _layout(source.shape, source.stride)
    along_rows = not reduced or not layout or len(source.shape) - 1 - layout[0][2] in reduced
    if along_rows:
        yield Launch("row-reduction", source.numel, op.nbytes, blocks=op.writes[0].numel)
    else:
        rows = source.numel // max(op.writes[0].numel, 1)
        yield Launch("column-reduction", source.numel, op.nbytes, blocks=rows)


def _multi_tensor(op: OpRecord) -> Iterator[Launch]:
    """Yield a foreach or fused optimizer's kernels, each of which takes chunks of many tensors."""
    lists = [value for value in op.arguments.values() if isinstance(value, tuple) and value]
    lists = [value for value in lists if isinstance(value[0], Operand) and _largest(value) > 1] or [op.reads]
    chunks = sum(-(-operand.numel // _CHUNK) for operand in lists[0])
    tensors = _TENSORS[min(len(lists), len(_TENSORS)) - 1]
    count = max(math.ceil(chunks / _CHUNKS), math.ceil(len(lists[0]) / tensors))
    is_optimizer = op.name.startswith("_fused_")
    unwritten = op.arguments.get("grads", ()) if is_optimizer and not op.arguments.get("grad_scale") else ()
    if op.name == "_foreach_copy_":
        unwritten = lists[0]  # or rather, unread
    nbytes = op.nbytes - sum(operand.nbytes for operand in unwritten)
    yield Launch("optimizer" if is_optimizer else "foreach", sum(o.numel for o in lists[0]), nbytes, count)


def _fill(result: Operand) -> Launch:
    return Launch("vectorized", result.numel, result.nbytes)


def _copy_into_zeros(op: OpRecord) -> Iterator[Launch]:
    yield _fill(op.writes[0])
    yield Launch("strided", op.reads[0].numel, 2 * op.reads[0].nbytes)


def _concatenation(op: OpRecord) -> Iterator[Launch]:
    kernel = "cat" if all(map(_is_contiguous, op.reads)) else "strided-cat"
    yield Launch(kernel, op.writes[0].numel, op.nbytes)


def _gather(op: OpRecord) -> Iterator[Launch]:
    """Yield a kernel that reads only as much of its source as it writes."""
    indices = sum(operand.nbytes for operand in op.reads[1:])
    by_rows = op.name in ("embedding", "index_select") or (op.name == "index" and _picks_rows(op))
    kernel, rows = ("row-gather", op.reads[-1].numel) if by_rows else ("gather", 0)
    yield Launch(kernel, op.writes[0].numel, 2 * op.writes[0].nbytes + indices, blocks=rows)


def _picks_rows(op: OpRecord) -> bool:
    """Whether its only index is one of the first of several dimensions."""
    return len(op.arguments["indices"]) == 1 and len(op.reads[0].shape) > 1


def _scatter(op: OpRecord) -> Iterator[Launch]:
    """Yield a kernel that changes a part of its first argument. To accumulate by index, it sorts first."""
    if not op.name.endswith("_") and op.node is None:  # autograd works in place
        yield Launch("vectorized", op.writes[0].numel, 2 * op.writes[0].nbytes)
    if is_sorted := op.arguments.get("accumulate"):
        yield Launch("gather", op.reads[1].numel, op.reads[1].nbytes, _SORT_LAUNCHES)
    elements = _largest(op.reads[1:])
    nbytes = 3 * elements * op.writes[0].dtype.itemsize
    yield Launch("sorted-scatter" if is_sorted else "scatter", elements, nbytes)


def _embedding_backward(op: OpRecord) -> Iterator[Launch]:
    gradient, indices = op.reads[:2]
    yield _fill(op.writes[0])
    yield Launch("gather", indices.numel, indices.nbytes, _SORT_LAUNCHES)
    yield Launch("embedding-backward", gradient.numel, 2 * gradient.nbytes)


def _softmax(op: OpRecord) -> Iterator[Launch]:
    """Yield a softmax or its gradient. A long row is read for its maximum, its sum and its result."""
    source = op.reads[0]
    row_bytes = source.shape[op.arguments["dim"]] * source.dtype.itemsize if source.shape else 0
    if op.name == "_softmax_backward_data":  # the gradient times the output is a kernel of its own
        yield Launch("vectorized", source.numel, 3 * source.nbytes)
    if row_bytes <= _WARP_SOFTMAX_BYTES and row_bytes <= 2048 * source.dtype.itemsize:
        rows = source.nbytes // max(row_bytes, 1)
        yield Launch("short-softmax", source.numel, op.nbytes, blocks=rows)
    elif op.name.endswith("backward_data"):
        yield Launch("short-softmax", source.numel, op.nbytes + source.nbytes)
    else:
        yield Launch("long-softmax", source.numel, op.nbytes + 2 * source.nbytes * (row_bytes > 2**17))
    if op.name == "_safe_softmax":  # it then zeroes the rows that are all masked
        yield Launch("vectorized", source.numel, source.nbytes + source.numel)
        yield Launch("row-reduction", source.numel, source.numel)
        yield Launch("strided", source.numel, 2 * source.nbytes)


def _rows(op: OpRecord) -> tuple[int, int]:
    """Return the rows and the columns of a layer norm."""
    columns = math.prod(op.arguments["normalized_shape"])
    return op.reads[0].numel // max(columns, 1), columns


def _made_contiguous(*operands: Operand) -> Iterator[Launch]:
    """Yield the copies that an operator starts with, if its kernels take no strides."""
    for operand in operands:
        if not _is_contiguous(operand):
            yield _elementwise("copy_", [operand], operand.contiguous())


def _layer_norm(op: OpRecord) -> Iterator[Launch]:
    yield from _made_contiguous(op.reads[0])
    yield Launch("layer-norm", op.reads[0].numel, op.nbytes, blocks=_rows(op)[0])


def _layer_norm_backward(op: OpRecord) -> Iterator[Launch]:
    """Yield the input's gradient, and the parameters', for which a block sums all rows of 32 columns."""
    gradient, (rows, columns) = op.reads[0], _rows(op)
    yield from _made_contiguous(*op.reads[:2])
    yield Launch("layer-norm-backward", gradient.numel, 3 * gradient.nbytes, blocks=rows)
    if not any(op.arguments["output_mask"][1:]):
        return
    if rows > _MANY_ROWS:
        yield Launch("column-reduction", 2 * gradient.numel, 2 * gradient.nbytes, 3)
    else:
        blocks = math.ceil(columns / _WARP)
        yield Launch("layer-norm-weights", gradient.numel, 2 * gradient.nbytes, 1, blocks, 2048)


def _two_pass_norm(op: OpRecord) -> Iterator[Launch]:
    """Yield a norm of images, or its gradient: one pass for the statistics, and one to apply them."""
    source, inputs = op.reads[0], 2 if op.name.endswith("_backward") else 1
    kernel = "group-norm" if "group" in op.name else "channels-last-norm"
    rows = math.prod(source.shape[:2]) if op.name == "native_group_norm_backward" else 0
    yield Launch(kernel, source.numel, inputs * source.nbytes, blocks=rows)
    yield Launch(kernel, source.numel, (inputs + 1) * source.nbytes)


def _batch_norm(op: OpRecord) -> Iterator[Launch]:
    """Yield batch norm or its gradient. With the channels first, one block of threads reads a whole channel.

    So few channels leave most of the GPU idle. cuDNN has the quicker kernels, but none for bf16.
    """
    source, is_backward = op.arguments["input"], op.name.endswith("_backward")
    (batch, channels), pixels = source.shape[:2], math.prod(source.shape[2:])
    applying = Launch("batch-norm-apply", source.numel, 2 * source.nbytes, blocks=batch * channels)
    if not op.arguments.get("training", op.arguments.get("train", True)):
        yield applying
    elif pixels == 1 or source.stride[1] == 1:
        yield from _two_pass_norm(op)
    else:
        is_native = source.dtype == torch.bfloat16
        kernel = "batch-norm" if is_native else "cudnn-batch-norm"
        kernel, passes = (f"{kernel}-backward", 5) if is_backward else (kernel, 1 if is_native else 3)
        padded = round_up(pixels, min(512, max(_WARP, 1 << (pixels - 1).bit_length())))
        yield Launch(kernel, batch * channels * padded, passes * source.nbytes, 1, channels, 512)
        if is_native and not is_backward:
            yield applying


def _pool(op: OpRecord) -> Iterator[Launch]:
    """Yield a kernel with a thread for each element of its result, which visits the windows that touch it."""
    window = op.arguments["kernel_size"]
    if op.name.endswith("_backward"):
        yield _fill(op.writes[0])
        kernel = "max-pool-backward" if op.name.startswith("max") else "mean-pool-backward"
        yield Launch(kernel, op.writes[0].numel, op.nbytes - op.arguments["self"].nbytes)
    else:
        yield Launch("pool", op.writes[0].numel * window[0] * window[-1], op.nbytes)


def _nll_loss(op: OpRecord) -> Iterator[Launch]:
    """Yield the loss or its gradient, for which one block of threads visits all the targets."""
    if op.name.endswith("backward"):
        yield _fill(op.writes[0])
    yield Launch("one-block", op.arguments["target"].numel, 0)


def _dropout(op: OpRecord) -> Iterator[Launch]:
    yield Launch("random", op.reads[0].numel, op.nbytes)


def _sort(op: OpRecord) -> Iterator[Launch]:
    yield Launch("sort", op.reads[0].numel, op.nbytes)


_RULES: dict[str, Callable[[OpRecord], Iterator[Launch]]] = {
    **dict.fromkeys(("slice_backward", "select_backward", "constant_pad_nd"), _copy_into_zeros),
    **dict.fromkeys(("cat", "stack"), _concatenation),
    **dict.fromkeys(("embedding", "index_select", "index", "gather"), _gather),
    **dict.fromkeys(("index_put", "_index_put_impl", "index_add", "index_copy"), _scatter),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), _scatter),
    **dict.fromkeys(("_softmax", "_log_softmax", "_safe_softmax"), _softmax),
    **dict.fromkeys(("_softmax_backward_data", "_log_softmax_backward_data"), _softmax),
    **dict.fromkeys(("native_batch_norm", "native_batch_norm_backward"), _batch_norm),
    **dict.fromkeys(("max_pool2d_with_indices", "max_pool2d_with_indices_backward"), _pool),
    **dict.fromkeys(("avg_pool2d", "avg_pool2d_backward"), _pool),
    **dict.fromkeys(("native_group_norm", "native_group_norm_backward"), _two_pass_norm),
    **dict.fromkeys(("nll_loss_forward", "nll_loss_backward"), _nll_loss),
    **dict.fromkeys(("sort", "topk"), _sort),
    "embedding_dense_backward": _embedding_backward,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "native_dropout": _dropout,
    "roll": _one_kernel("gather"),
}
