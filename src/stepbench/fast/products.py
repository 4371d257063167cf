"""The kernels that turn a linear layer's input and output gradient into its weights' gradients."""

import torch
from torch import Tensor

_MOST_IN_A_LAUNCH = 8
_MOST_ROWS_PER_COLUMN = 8  # our kernel shares out the columns, so taller matrices leave the GPU idle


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
