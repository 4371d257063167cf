"""The column sums of several matrices in one launch: a block's bias gradients.

torch's kernel takes a launch and a memset for each, at a fraction of the memory's rate.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

_ROWS, _COLUMNS, _WARPS = 256, 32, 8


@triton.jit
def _sum_columns(matrix, sums, rows, width, first, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    columns = first + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    start = 0
    while start < rows:
        lines = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        inside = (lines < rows) & (columns < width)[None, :]
        total += tl.load(matrix + lines * width + columns[None, :], inside, 0.0).to(tl.float32)
        start += ROWS
    # Through the matrix's type, so that a sum overflows where a loss scaler expects it to.
    tl.store(sums + columns, tl.sum(total, 0).to(matrix.dtype.element_ty), columns < width)


@triton.jit
def _column_sums(
    matrices, sums, rows, widths, COUNT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    tile = tl.program_id(0)
    for at in tl.static_range(COUNT):
        tiles = tl.cdiv(widths[at], COLUMNS)
        if (tile >= 0) & (tile < tiles):
            _sum_columns(matrices[at], sums[at], rows[at], widths[at], tile * COLUMNS, ROWS, COLUMNS)
        tile -= tiles


def launch(matrices: Sequence[Tensor], sums: Sequence[Tensor]) -> None:
    """The matrices are contiguous."""
    rows, widths = zip(*(matrix.shape for matrix in matrices), strict=True)
    tiles = sum(triton.cdiv(width, _COLUMNS) for width in widths)
    arguments = (tuple(matrices), tuple(sums), rows, widths)
    _column_sums[(tiles,)](*arguments, len(matrices), _ROWS, _COLUMNS, num_warps=_WARPS)
