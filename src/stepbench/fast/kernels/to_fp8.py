"""Cast a matrix to FP8 and write it in two layouts, in one pass.

    plain [rows, columns] = fp8(matrix / scale)        transposed [columns, rows rounded up] = plain.T

FP8 tensor cores need both operands contiguous along the summed dimension, so a matrix that is in two matmuls
is needed in both layouts. Each thread block casts one tile, and transposes it through shared memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS, _COLUMNS, _WARPS = 64, 128, 4


@triton.jit(do_not_specialize=["rows"])
def _to_fp8(
    matrix, scale, plain, transposed, rows, columns, padded_rows,
    row_stride, column_stride, plain_stride, transposed_stride,
    LARGEST: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    tiles_in_a_row = tl.cdiv(columns, COLUMNS)
    row = (tl.program_id(0) // tiles_in_a_row * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    column = (tl.program_id(0) % tiles_in_a_row * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    tile = tl.load(matrix + row[:, None] * row_stride + column[None, :] * column_stride, inside, 0.0)
    tile = tl.minimum(tl.maximum(tile.to(tl.float32) * (1 / tl.load(scale)), -LARGEST), LARGEST)
    if plain is not None:
        tl.store(
            plain + row[:, None] * plain_stride + column[None, :], tile.to(plain.dtype.element_ty), inside
        )
    if transposed is not None:
        targets = transposed + column[:, None] * transposed_stride + row[None, :]
        with_padding = (column < columns)[:, None] & (row < padded_rows)[None, :]
        tl.store(targets, tl.trans(tile.to(transposed.dtype.element_ty)), with_padding)


def launch(matrix: Tensor, scale: Tensor, plain: Tensor | None, transposed: Tensor | None) -> None:
    """Fill the outputs that are given. Their rows are contiguous, and `transposed` is padded with zeros."""
    if matrix.itemsize > 2 and plain is not None and transposed is not None:
        # From fp32, Triton 3.6's code for both outputs at once gets every fourth row of the transpose wrong.
        launch(matrix, scale, plain, None)
        plain = None
    outputs = plain, transposed
    dtype = next(output.dtype for output in outputs if output is not None)
    padded_rows = len(matrix) if transposed is None else transposed.shape[1]
    grid = (triton.cdiv(padded_rows, _ROWS) * triton.cdiv(matrix.shape[1], _COLUMNS),)
    strides = (*matrix.stride(), *(0 if output is None else output.stride(0) for output in outputs))
    constants = (torch.finfo(dtype).max, _ROWS, _COLUMNS)
    _to_fp8[grid](matrix, scale, *outputs, *matrix.shape, padded_rows, *strides, *constants, num_warps=_WARPS)
