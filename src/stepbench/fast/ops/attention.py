"""The custom operators for our attention kernels, with their autograd formula.

The backward passes of cuDNN and FlashAttention take three to seven launches, and generate dropout's random
numbers a second time. Ours takes one launch, and reuses the forward pass's dropout mask, saved as bits.
kernels/attention.py has the formulas and the shapes.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from stepbench.fast.kernels.arguments import KEYS_PER_WORD, MAX_ELEMENTS

_TOKEN_MAJOR = (0, 2, 1, 3)  # [batch, tokens, heads, head dim] in memory, as linear layers have it


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dtype: torch.dtype,
    causal: bool,
    scale: float,
    dropout_p: float,
    order: Sequence[int] = _TOKEN_MAJOR,
) -> Tensor:
    """`scaled_dot_product_attention` in `dtype`, with a boolean mask or none.

    `order` lists the output's dimensions from the outermost in memory to the innermost.
    """
    allowed = None if mask is None else _packed(mask, query.shape[2], key.shape[2])
    seed = torch.randint(2**62, (1,), device=query.device) if dropout_p else None
    qkv = (tensor.to(dtype) for tensor in (query, key, value))
    options = (order, causal, scale, dropout_p, None, key.shape[2])
    return _forward(*qkv, allowed, seed, *options)[0]  # type: ignore[no-any-return]


def attend_packed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tiles: Tensor,
    longest: int,
    causal: bool,
    scale: float,
    dropout_p: float,
) -> Tensor:
    """Attention within each of the sequences that are packed into one row. `tiles` is their `tile_table`."""
    seed = torch.randint(2**62, (1,), device=query.device) if dropout_p else None
    options = (_TOKEN_MAJOR, causal, scale, dropout_p, tiles, longest)
    return _forward(query, key, value, None, seed, *options)[0]  # type: ignore[no-any-return]


def tile_table(offsets: Sequence[int]) -> Tensor:
    """The kernels' work for packed sequences, as int32 [tiles, 4] on the CPU.

    A row has a sequence's start and length, and within it the first token of a tile of queries and of a tile
    of keys. The longest-running rows come first, and rows of zeros fill the table. So its size depends only
    on the numbers of tokens and sequences, as a CUDA graph needs.
    """
    rows = []
    for start, end in itertools.pairwise(offsets):
        firsts = range(0, end - start, KEYS_PER_WORD)
        rows += [(start, end - start, *pair) for pair in zip(firsts, reversed(firsts), strict=True)]
    rows.sort(key=lambda row: (row[2], row[1]), reverse=True)
    rows += [(0, 0, 0, 0)] * (offsets[-1] // KEYS_PER_WORD + len(offsets) - len(rows))
    return torch.from_numpy(np.array(rows, np.int32))


def _words_for(keys: int) -> int:
    return (keys + KEYS_PER_WORD - 1) // KEYS_PER_WORD


def _packed(mask: Tensor, queries: int, keys: int) -> Tensor:
    """The mask as bits in int64 words, [batch, heads, words, queries].

    Broadcast batches and heads stay so.
    """
    mask = mask[(None,) * (4 - mask.ndim)].expand(-1, -1, queries, keys)
    words = _words_for(keys)
    bits = functional.pad(mask, (0, words * KEYS_PER_WORD - keys)).unflatten(3, (words, KEYS_PER_WORD))
    return torch.sum(bits.transpose(2, 3).long() << torch.arange(KEYS_PER_WORD, device=mask.device), 4)


def _like(tensor: Tensor, heads: int, order: Sequence[int]) -> Tensor:
    """An empty tensor like this one, but with `heads` heads and this memory order."""
    shape = (tensor.shape[0], heads, *tensor.shape[2:])
    return torch.empty_permuted(shape, [*order], dtype=tensor.dtype, device=tensor.device)


def _readable(*tensors: Tensor) -> list[Tensor]:
    """The tensors, made contiguous where the kernels could not address them as they are."""
    return [
        t if t.stride(3) == 1 and t.shape[2] * t.stride(2) < MAX_ELEMENTS else t.contiguous() for t in tensors
    ]


def _for_each_head(words: Tensor | None, query: Tensor) -> Tensor | None:
    return None if words is None else words.contiguous().expand(*query.shape[:2], -1, -1)


def _new_outputs(query: Tensor, key: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Empty outputs for the forward operator: the result, its log-sum-exp, and the dropout mask."""
    _value, _allowed, seed, order, *_options, longest = arguments
    batch, heads, queries, _head_dim = query.shape
    lse = query.new_empty((batch, heads, queries), dtype=torch.float32)
    words = 0 if seed is None else _words_for(longest)
    kept = query.new_empty((batch, heads, words, queries), dtype=torch.int64)
    return _like(query, heads, order), lse, kept


def _new_gradients(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> list[Tensor]:
    """Empty gradients for query, key and value. With grouped queries, each query head gets its own."""
    return [_like(tensor, query.shape[1], _TOKEN_MAJOR) for tensor in (query, key, value)]


@torch.library.custom_op("stepbench::attend", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    allowed: Tensor | None,
    seed: Tensor | None,
    order: Sequence[int],
    causal: bool,
    scale: float,
    dropout_p: float,
    tiles: Tensor | None,
    longest: int,  # the most keys that a query can see
) -> tuple[Tensor, Tensor, Tensor]:
    from stepbench.fast.kernels import attention as kernel

    out, lse, kept = _new_outputs(query, key, value, allowed, seed, order, longest)
    if seed is not None:
        kernel.sample_dropout(kept, seed, causal and tiles is None, dropout_p)
    bits = (_for_each_head(allowed, query), kept if dropout_p else None)
    kernel.launch([*_readable(query, key, value), out, *bits], [lse], tiles, causal, scale, dropout_p)
    return out, lse, kept


@torch.library.custom_op("stepbench::attend_backward", mutates_args=())
def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    grad_out: Tensor,
    allowed: Tensor | None,
    kept: Tensor | None,
    tiles: Tensor | None,
    lse: Tensor,
    delta: Tensor,
    causal: bool,
    scale: float,
    dropout_p: float,
) -> list[Tensor]:
    from stepbench.fast.kernels import attention as kernel

    gradients = _new_gradients(query, key, value)
    bits = (_for_each_head(words, query) for words in (allowed, kept))
    tensors = [*_readable(query, key, value, grad_out), *gradients, *bits]
    kernel.launch(tensors, [lse.contiguous(), delta.contiguous()], tiles, causal, scale, dropout_p)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    query, key, value, allowed, seed, _order, *ctx.options, tiles, _longest = inputs
    out, lse, kept = output
    ctx.save_for_backward(query, key, value, out, allowed, None if seed is None else kept, tiles, lse)


def _differentiate(ctx: Any, grad_out: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    """The backward formula. It sums the key and value gradients of the query heads in each group."""
    query, key, value, out, *saved = ctx.saved_tensors
    delta = (out.float() * grad_out.float()).sum(-1).contiguous()
    for_query, *shared = _backward(query, key, value, grad_out, *saved, delta, *ctx.options)
    if (group := query.shape[1] // key.shape[1]) > 1:
        shared = [grad.unflatten(1, (-1, group)).sum(2) for grad in shared]
    return for_query, *shared, *[None] * 8


_forward.register_fake(_new_outputs)
_forward.register_autograd(_differentiate, setup_context=_save)
_backward.register_fake(_new_gradients)
