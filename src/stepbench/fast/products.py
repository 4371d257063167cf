"""The kernels that turn a linear layer's input and output gradient into its weights' gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

_MOST_IN_A_LAUNCH = 8
_MOST_ROWS_PER_COLUMN = 8  # our kernel shares out the columns, so taller matrices leave the GPU idle
MOST_FUSED_ROWS = 4096  # beyond, cuBLAS's quicker product outweighs the traffic that fusing saves
ACCESS_BYTES = 16  # our kernels load and store so many at once
_ALIGNED = ACCESS_BYTES // 2  # in entries of 16 bits
_MOST_ENTRIES = 2**31  # for offsets of 32 bits

Factors = tuple[Tensor, Tensor]  # of the gradient left.T @ right


def fusable_factors(weights: Sequence[Tensor], left: Tensor, right: Tensor) -> dict[Tensor, Factors]:
    """Each weight's share of a product, if the kernel with Adam in it can take them all. Otherwise none."""
    if left.dtype.itemsize != 2 or not 0 < len(left) <= MOST_FUSED_ROWS:
        return {}
    found, start = {}, 0
    for weight in weights:
        found[weight] = left[:, start : start + len(weight)], right
        start += len(weight)
        if not (_is_aligned(weight) and weight.is_contiguous() and all(map(_is_aligned, found[weight]))):
            return {}
    return found


def _is_aligned(matrix: Tensor) -> bool:
    numbers = (matrix.shape[1], matrix.stride(0), matrix.data_ptr() // matrix.itemsize)
    small = 0 < len(matrix) * matrix.stride(0) < _MOST_ENTRIES
    return small and matrix.stride(1) == 1 and not any(number % _ALIGNED for number in numbers)


def multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
    if out.dtype == left.dtype:
        torch.mm(left, right, out=out)
    elif out.is_cuda and (left.dtype, out.dtype) == (torch.bfloat16, torch.float32):
        torch.mm(left, right, out_dtype=out.dtype, out=out)  # not for fp16, whose overflows a scaler counts
    else:
        out.copy_(left @ right)


def sum_columns(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Each pair is a matrix, and the vector for its sums."""
    most_rows, ours = _MOST_ROWS_PER_COLUMN * sum(len(vector) for _, vector in pairs), []
    for matrix, vector in pairs:
        if 0 < len(matrix) <= most_rows and matrix.is_contiguous() and matrix.dtype != torch.float64:
            ours.append((matrix, vector))
        else:
            vector.copy_(matrix.sum(0))
    for start in range(0, len(ours), _MOST_IN_A_LAUNCH):
        from stepbench.fast.kernels import column_sums

        column_sums.launch(*zip(*ours[start : start + _MOST_IN_A_LAUNCH], strict=True))
