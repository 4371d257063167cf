"""FlashAttention with boolean masks and dropout, in one launch for each direction.

For each batch and head, with D the dropout mask divided by 1 - dropout_p:

    S = scale * Q @ K.T, and -inf where masked      P = softmax(S)      O = (P * D) @ V

    dV = (P * D).T @ dO      dP = (dO @ V.T) * D      delta = rowsum(O * dO)
    dS = P * (dP - delta)    dQ = scale * dS @ K      dK = scale * dS.T @ Q

S and P are never stored. The forward pass goes over tiles of 64 keys with an online softmax: `m_i` is each
query's largest score so far, and `l_i` is its sum of exp(S - m_i). It saves lse = m_i + log(l_i), from which
the backward pass recomputes P = exp(S - lse). The code does this in base 2, since exp2 is faster.

    Q, K, V, O and gradients   bf16 or fp16   [batch, heads, tokens, head dim]
    lse, delta                 fp32           [batch, heads, queries]
    allowed, kept              int64          [batch, heads, tiles of keys, queries]

`allowed` is the attention mask and `kept` is the dropout mask. Each word has one bit for each key of a tile,
and either may be None. Tensors are passed as a pointer and their strides, without the last, which is 1.
Scores, softmax and sums are fp32, as in SDPA's kernels.

With `tiles`, the batch is one row of packed sequences, and that table says what each block works on (see
`tile_table`). A sequence's start then serves as its batch index, with a token's stride as the batch stride.

EVEN says that all tiles are full, so loads need no bounds check. BY_KEY says that a block works on one tile
of keys, and has its scores transposed to [key, query].
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepbench.fast.kernels.arguments import KEYS_PER_WORD, MAX_SEQ_LEN

_TILE = tl.constexpr(KEYS_PER_WORD)
_MAX_TILES = tl.constexpr(MAX_SEQ_LEN // KEYS_PER_WORD)
_HALF_TILE = tl.constexpr(KEYS_PER_WORD // 2)  # queries at a time, while a block also holds dK and dV
_LOG2_E = tl.constexpr(math.log2(math.e))
_RATE_BITS = tl.constexpr(16)
_DROPOUT_BLOCK = tl.constexpr(256)  # 32-bit halves of mask words that one block fills
# These let three blocks fit on an SM, or two if the head dim is above 64.
_FORWARD = {"num_stages": 3}
_BACKWARD, _BACKWARD_OF_WIDE_HEADS = {"num_stages": 3, "maxnreg": 168}, {"num_stages": 2}


class Shape(NamedTuple):
    """The sizes that the kernels need."""

    heads: int
    group: int  # query heads for each head of keys
    queries: int
    keys: int


@triton.jit
def _attention_dropout(kept, seed, tiles, halves, threshold, CAUSAL: tl.constexpr):
    """Fill `kept`. A bit is set if its own 16-bit random number is below `threshold`.

    The comparison is bit-sliced: each 32-bit random word supplies one binary digit for 32 keys at once.
    """
    line, first = tl.program_id(0), tl.program_id(1) * _DROPOUT_BLOCK
    if not CAUSAL or first + _DROPOUT_BLOCK > line % tiles * 2 * _TILE:
        at, key = first + tl.arange(0, _DROPOUT_BLOCK), tl.load(seed)
        below, zero = tl.zeros((_DROPOUT_BLOCK,), tl.uint32), tl.zeros((_DROPOUT_BLOCK,), tl.uint32)
        for call in tl.static_range(_RATE_BITS // 4):
            digits = tl.philox(key, at.to(tl.uint32), zero + line.to(tl.uint32), zero + call, zero)
            for place in tl.static_range(4):
                ones = (-((threshold >> (4 * call + place)) & 1)).to(tl.uint32)
                below = (below & digits[place]) | (ones & (below | digits[place]))
        tl.store(kept + line.to(tl.int64) * halves + at, below.to(tl.int32, bitcast=True), at < halves)


@triton.jit
def _locate(tiles, shape, tile_id, tile_count, BY_KEY: tl.constexpr):
    """This block's batch index and head, the first token of its tile, and its sequence's shape.

    Low ids start first, so they get the tiles with most work under a causal mask: late queries, early keys.
    """
    if tiles is None:
        batch, head = tl.program_id(0) // shape.heads, tl.program_id(0) % shape.heads
        first = (tile_id if BY_KEY else tile_count - 1 - tile_id) * _TILE
    else:
        entry, head = tiles + 4 * tile_id, tl.program_id(0)
        batch, length, first = tl.load(entry), tl.load(entry + 1), tl.load(entry + (3 if BY_KEY else 2))
        shape = Shape(shape.heads, shape.group, length, length)
    return batch, head, first, shape


@triton.jit
def _start(tensor, batch, head):
    """The address of one head's data."""
    return tensor[0] + batch.to(tl.int64) * tensor[1] + head.to(tl.int64) * tensor[2]


@triton.jit
def _addresses(tensor, batch, head, tokens, HEAD_DIM: tl.constexpr):
    return _start(tensor, batch, head) + (tokens[:, None] * tensor[3] + tl.arange(0, HEAD_DIM)[None, :])


@triton.jit
def _load(addresses, inside, EVEN: tl.constexpr):
    return tl.load(addresses) if EVEN else tl.load(addresses, inside, 0)


@triton.jit
def _tile(tensor, batch, head, tokens, length, HEAD_DIM: tl.constexpr, EVEN: tl.constexpr):
    """Load these tokens of one head as [tokens, HEAD_DIM], with zeros beyond `length`."""
    return _load(_addresses(tensor, batch, head, tokens, HEAD_DIM), tokens[:, None] < length, EVEN)


@triton.jit
def _store(tensor, batch, head, tokens, length, tile):
    tl.store(_addresses(tensor, batch, head, tokens, tile.shape[1]), tile, tokens[:, None] < length)


@triton.jit
def _bits(words, batch, head, first_key, rows, shape, EVEN: tl.constexpr, BY_KEY: tl.constexpr):
    """Unpack one tile of a mask into booleans: [query, key], or [key, query] with BY_KEY."""
    line = _start(words, batch, head) + first_key // _TILE * words[3]
    found = _load(line + rows, rows < shape.queries, EVEN)
    bits = tl.full((_TILE,), 1, tl.int64) << tl.arange(0, _TILE).to(tl.int64)
    return (found[None, :] & bits[:, None] if BY_KEY else found[:, None] & bits[None, :]) != 0


@triton.jit
def _span(allowed, batch, head, first, shape, CAUSAL: tl.constexpr, BY_KEY: tl.constexpr):
    """The range of keys that the tile of queries at `first` can see. Tiles outside it are skipped.

    With BY_KEY, it is the range of queries that can see the tile of keys at `first`.
    """
    if BY_KEY:
        low, high = first if CAUSAL else 0, tl.where(first < shape.keys, shape.queries, 0)
    else:
        low, high = 0, tl.minimum(shape.keys, first + _TILE) if CAUSAL else shape.keys
    if allowed is not None:
        starts = tl.arange(0, _MAX_TILES) * _TILE
        keys, rows = (first, starts[:, None]) if BY_KEY else (starts[:, None], first)
        rows += tl.arange(0, _TILE)[None, :]
        words = _start(allowed, batch, head) + (keys // _TILE * allowed[3] + rows)
        seen = tl.max((tl.load(words, (keys < shape.keys) & (rows < shape.queries), 0) != 0).to(tl.int32), 1)
        low = tl.maximum(low, tl.min(tl.where(seen != 0, starts, _MAX_TILES * _TILE)))
        high = tl.minimum(high, tl.max(seen * (starts + _TILE)))
    return tl.multiple_of(tl.cast(low, tl.int32), _TILE), high


@triton.jit
def _scores(
    q, k, allowed, batch, head, first_key, rows, shape,
    CAUSAL: tl.constexpr, EVEN: tl.constexpr, BY_KEY: tl.constexpr,
):  # fmt: skip
    """One tile of Q @ K.T, not yet scaled, with -inf where a key is masked."""
    columns = first_key + tl.arange(0, _TILE)
    if BY_KEY:
        scores, queries, keys = tl.dot(k, q.T), rows[None, :], columns[:, None]
    else:
        scores, queries, keys = tl.dot(q, k.T), rows[:, None], columns[None, :]
    if CAUSAL:
        scores = tl.where(keys <= queries, scores, float("-inf"))
    if allowed is not None:
        visible = _bits(allowed, batch, head, first_key, rows, shape, EVEN, BY_KEY)
        scores = tl.where(visible, scores, float("-inf"))
    elif not (EVEN or BY_KEY):
        scores = tl.where(keys < shape.keys, scores, float("-inf"))
    return scores


@triton.jit
def _attention_forward(
    query, key, value, out, allowed, kept, lse, tiles, sizes, scale, dropout_scale,
    HEAD_DIM: tl.constexpr, CAUSAL: tl.constexpr, EVEN: tl.constexpr,
):  # fmt: skip
    """Each block computes O and lse for one tile of queries of one head."""
    batch, head, first, shape = _locate(tiles, sizes, tl.program_id(1), tl.num_programs(1), False)
    rows = first + tl.arange(0, _TILE)
    q = _tile(query, batch, head, rows, shape.queries, HEAD_DIM, EVEN)
    m_i, l_i = tl.full((_TILE,), -1e30, tl.float32), tl.zeros((_TILE,), tl.float32)
    acc = tl.zeros((_TILE, HEAD_DIM), tl.float32)
    low, high = _span(allowed, batch, head, first, shape, CAUSAL, False)
    for start in range(low, high, _TILE):
        columns = start + tl.arange(0, _TILE)
        k = _tile(key, batch, head // shape.group, columns, shape.keys, HEAD_DIM, EVEN)
        v = _tile(value, batch, head // shape.group, columns, shape.keys, HEAD_DIM, EVEN)
        scores = _scores(q, k, allowed, batch, head, start, rows, shape, CAUSAL, EVEN, False)
        m_new = tl.maximum(m_i, tl.max(scores, 1) * (scale * _LOG2_E))
        p, alpha = tl.exp2(scores * (scale * _LOG2_E) - m_new[:, None]), tl.exp2(m_i - m_new)
        m_i, l_i = m_new, l_i * alpha + tl.sum(p, 1)
        if kept is not None:
            p = tl.where(_bits(kept, batch, head, start, rows, shape, EVEN, False), p, 0.0)
        acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None])
    l_i = tl.where(l_i == 0, 1.0, l_i)  # a query that sees no key
    _store(out, batch, head, rows, shape.queries, acc * (dropout_scale / l_i)[:, None])
    tl.store(_start(lse, batch, head) + rows, m_i + tl.log2(l_i), rows < shape.queries)


@triton.jit
def _attention_backward(
    query, key, value, grad_out, grad_q, grad_k, grad_v,
    allowed, kept, lse, delta, tiles, sizes, scale, dropout_scale,
    HEAD_DIM: tl.constexpr, CAUSAL: tl.constexpr, EVEN: tl.constexpr,
):  # fmt: skip
    """Even blocks compute dK and dV for a tile of keys, and odd blocks compute dQ for a tile of queries.

    So no two blocks write to the same output, and no atomics are needed.
    """
    if tl.program_id(1) % 2 == 0:
        batch, head, first, shape = _locate(tiles, sizes, tl.program_id(1) // 2, 0, True)
        columns = first + tl.arange(0, _TILE)
        k = _tile(key, batch, head // shape.group, columns, shape.keys, HEAD_DIM, EVEN)
        v = _tile(value, batch, head // shape.group, columns, shape.keys, HEAD_DIM, EVEN)
        dk, dv = tl.zeros((_TILE, HEAD_DIM), tl.float32), tl.zeros((_TILE, HEAD_DIM), tl.float32)
        low, high = _span(allowed, batch, head, first, shape, CAUSAL, True)
        for start in range(low, high, _HALF_TILE):
            rows = start + tl.arange(0, _HALF_TILE)
            q = _tile(query, batch, head, rows, shape.queries, HEAD_DIM, EVEN)
            do = _tile(grad_out, batch, head, rows, shape.queries, HEAD_DIM, EVEN)
            lse_i = _load(_start(lse, batch, head) + rows, rows < shape.queries, EVEN)[None, :]
            delta_i = _load(_start(delta, batch, head) + rows, rows < shape.queries, EVEN)[None, :]
            scores = _scores(q, k, allowed, batch, head, first, rows, shape, CAUSAL, EVEN, True)
            p = tl.exp2(scores * (scale * _LOG2_E) - lse_i)
            p_kept, dp = p, tl.dot(v, do.T)
            if kept is not None:
                keeps = _bits(kept, batch, head, first, rows, shape, EVEN, True)
                p_kept, dp = tl.where(keeps, p, 0.0), tl.where(keeps, dp, 0.0) * dropout_scale
            dv = tl.dot(p_kept.to(do.dtype), do, dv)
            dk = tl.dot((p * (dp - delta_i)).to(q.dtype), q, dk)
        _store(grad_k, batch, head, columns, shape.keys, dk * scale)
        _store(grad_v, batch, head, columns, shape.keys, dv * dropout_scale)
    else:
        _query_gradient(
            query, key, value, grad_out, grad_q, allowed, kept, lse, delta, tiles, sizes,
            scale, dropout_scale, HEAD_DIM, CAUSAL, EVEN,
        )  # fmt: skip


@triton.jit
def _query_gradient(
    query, key, value, grad_out, grad_q, allowed, kept, lse, delta, tiles, sizes, scale, dropout_scale,
    HEAD_DIM: tl.constexpr, CAUSAL: tl.constexpr, EVEN: tl.constexpr,
):  # fmt: skip
    """Compute dQ for one tile of queries."""
    batch, head, first, shape = _locate(tiles, sizes, tl.program_id(1) // 2, tl.num_programs(1) // 2, False)
    rows = first + tl.arange(0, _TILE)
    q = _tile(query, batch, head, rows, shape.queries, HEAD_DIM, EVEN)
    do = _tile(grad_out, batch, head, rows, shape.queries, HEAD_DIM, EVEN)
    lse_i = _load(_start(lse, batch, head) + rows, rows < shape.queries, EVEN)[:, None]
    delta_i = _load(_start(delta, batch, head) + rows, rows < shape.queries, EVEN)[:, None]
    dq = tl.zeros((_TILE, HEAD_DIM), tl.float32)
    low, high = _span(allowed, batch, head, first, shape, CAUSAL, False)
    for start in range(low, high, _TILE):
        columns = start + tl.arange(0, _TILE)
        k = _tile(key, batch, head // shape.group, columns, shape.keys, HEAD_DIM, EVEN)
        v = _tile(value, batch, head // shape.group, columns, shape.keys, HEAD_DIM, EVEN)
        scores = _scores(q, k, allowed, batch, head, start, rows, shape, CAUSAL, EVEN, False)
        p, dp = tl.exp2(scores * (scale * _LOG2_E) - lse_i), tl.dot(do, v.T)
        if kept is not None:
            dp = tl.where(_bits(kept, batch, head, start, rows, shape, EVEN, False), dp, 0.0) * dropout_scale
        dq = tl.dot((p * (dp - delta_i)).to(k.dtype), k, dq)
    _store(grad_q, batch, head, rows, shape.queries, dq * scale)


def sample_dropout(kept: Tensor, seed: Tensor, causal: bool, dropout_p: float) -> None:
    """Fill `kept` with a dropout mask. Words that a causal mask hides entirely may be left unset."""
    halves, steps = kept.view(torch.int32), 2**_RATE_BITS.value
    threshold = min(round((1 - dropout_p) * steps), steps - 1)
    grid = math.prod(kept.shape[:3]), triton.cdiv(halves.shape[3], _DROPOUT_BLOCK.value)
    _attention_dropout[grid](halves, seed, *halves.shape[2:], threshold, causal)


def launch(
    tensors: Sequence[Tensor | None],
    sums: Sequence[Tensor],
    tiles: Tensor | None,
    causal: bool,
    scale: float,
    dropout_p: float,
) -> None:
    """Run the forward kernel if `sums` is [lse], or the backward kernel if it is [lse, delta].

    `tensors` are that kernel's arguments before `lse`, in their order.
    """
    query, key = tensors[:2]
    assert query is not None and key is not None
    batch, heads, queries, head_dim = query.shape
    shape = Shape(heads, heads // key.shape[1], queries, key.shape[2])
    # With unequal lengths, the backward pass has tiles beyond the shorter one.
    even = tiles is None and queries == shape.keys and queries % _TILE.value == 0
    is_backward, length = len(sums) > 1, max(queries, shape.keys)

    def with_strides(tensor: Tensor) -> tuple[object, ...]:
        batch_stride, *others = tensor.stride()[:-1]
        if tiles is not None:  # a token's stride. The masks and the sums have their queries last
            batch_stride = tensor.stride(2) if tensor.dtype == query.dtype else 1
        return tensor, batch_stride, *others

    tile_count = triton.cdiv(length if is_backward else queries, _TILE.value) if tiles is None else len(tiles)
    kernel, options = _attention_forward, _FORWARD
    if is_backward:
        kernel, options = _attention_backward, _BACKWARD_OF_WIDE_HEADS if head_dim > 64 else _BACKWARD
    strided = [None if tensor is None else with_strides(tensor) for tensor in (*tensors, *sums)]
    arguments = (*strided, tiles, shape, scale, 1 / (1 - dropout_p), head_dim, causal, even)
    kernel[batch * heads, tile_count * len(sums)](*arguments, **options)
