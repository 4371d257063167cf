"""Turn 4-bit codes into the values that they stand for.

    out[i] = table[code i] * scales[i // block size]        a byte's high half is the earlier code

Each thread reads eight codes as one word, looks them up in the L1 cache, and stores the results at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_WORDS, _WARPS = 512, 4


@triton.jit
def _dequantize(packed, scales, table, out, words, WORDS_TO_A_SCALE: tl.constexpr, WORDS: tl.constexpr):
    word, place = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS), tl.arange(0, 8)
    inside = word < words
    codes = (tl.load(packed + word, inside, 0)[:, None] >> ((place ^ 1) * 4)[None, :]) & 15
    values = tl.load(table + codes) * tl.load(scales + word // WORDS_TO_A_SCALE, inside, 0.0)[:, None]
    tl.store(out + word[:, None] * 8 + place[None, :], values.to(out.dtype.element_ty), inside[:, None])


def supports(packed: Tensor, scales: Tensor, out: Tensor) -> bool:
    """Whether the codes are whole words, and all three tensors are dense."""
    is_in_words = not (out.numel() % 8 or packed.storage_offset() * packed.itemsize % 4)
    return is_in_words and all(tensor.is_contiguous() for tensor in (packed, scales, out))


def launch(packed: Tensor, scales: Tensor, table: Tensor, block_size: int, out: Tensor) -> None:
    """Fill `out`. The scales and the table's 16 values are in fp32."""
    words = packed.view(-1).view(torch.int32)
    grid = (triton.cdiv(len(words), _WORDS),)
    _dequantize[grid](words, scales, table, out, len(words), block_size // 8, _WORDS, num_warps=_WARPS)
