"""Attention in one launch each way. Scores, softmax and sums are fp32, as in SDPA's kernels.

A tensor is [batch, head, position, width], and comes with its first three strides. `allowed` has a bit for
each score that the mask allows, and `kept` for each that dropout keeps. Those two are [batch, head, tile of
keys, query], with a tile's keys in one word.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepbench.fast.attention import KEYS_IN_A_WORD, LONGEST

_TILE = tl.constexpr(KEYS_IN_A_WORD)
_MOST_TILES = tl.constexpr(LONGEST // KEYS_IN_A_WORD)
_HALF_TILE = tl.constexpr(KEYS_IN_A_WORD // 2)  # of queries, beside the sums of a tile's keys and values
_LOG2_E = tl.constexpr(math.log2(math.e))
_RATE_BITS = tl.constexpr(16)
_DRAWN = tl.constexpr(256)  # half words, by one block
_WARPS, _STAGES = 4, 3
_BACKWARD_REGISTERS = 168  # so that three blocks fit on a multiprocessor


class Shape(NamedTuple):
    heads: int
    group: int  # query heads for each head of keys
    queries: int
    keys: int


@triton.jit
def _attention_dropout(kept, seed, tiles, halves, threshold, CAUSAL: tl.constexpr):
    """Each bit is set if a random number of its own is below `threshold`. 32 are compared at once."""
    line, first = tl.program_id(0), tl.program_id(1) * _DRAWN
    if not CAUSAL or first + _DRAWN > line % tiles * 2 * _TILE:
        at, key = first + tl.arange(0, _DRAWN), tl.load(seed)
        below, zero = tl.zeros((_DRAWN,), tl.uint32), tl.zeros((_DRAWN,), tl.uint32)
        for call in tl.static_range(_RATE_BITS // 4):
            digits = tl.philox(key, at.to(tl.uint32), zero + line.to(tl.uint32), zero + call, zero)
            for place in tl.static_range(4):
                ones = (-((threshold >> (4 * call + place)) & 1)).to(tl.uint32)
                below = (below & digits[place]) | (ones & (below | digits[place]))
        tl.store(kept + line.to(tl.int64) * halves + at, below.to(tl.int32, bitcast=True), at < halves)


@triton.jit
def _start(tensor, batch, head):
    return tensor[0] + batch.to(tl.int64) * tensor[1] + head.to(tl.int64) * tensor[2]


@triton.jit
def _addresses(tensor, batch, head, positions, WIDTH: tl.constexpr):
    return _start(tensor, batch, head) + (positions[:, None] * tensor[3] + tl.arange(0, WIDTH)[None, :])


@triton.jit
def _load(addresses, inside, WHOLE: tl.constexpr):
    return tl.load(addresses) if WHOLE else tl.load(addresses, inside, 0)


@triton.jit
def _tile(tensor, batch, head, positions, length, WIDTH: tl.constexpr, WHOLE: tl.constexpr):
    return _load(_addresses(tensor, batch, head, positions, WIDTH), positions[:, None] < length, WHOLE)


@triton.jit
def _store(tensor, batch, head, positions, length, tile):
    tl.store(_addresses(tensor, batch, head, positions, tile.shape[1]), tile, positions[:, None] < length)


@triton.jit
def _bits(words, batch, head, first_key, rows, shape, WHOLE: tl.constexpr, BY_KEY: tl.constexpr):
    """[query, key], or [key, query]."""
    line = _start(words, batch, head) + first_key // _TILE * words[3]
    found = _load(line + rows, rows < shape.queries, WHOLE)
    bits = tl.full((_TILE,), 1, tl.int64) << tl.arange(0, _TILE).to(tl.int64)
    return (found[None, :] & bits[:, None] if BY_KEY else found[:, None] & bits[None, :]) != 0


@triton.jit
def _span(allowed, batch, head, first, shape, CAUSAL: tl.constexpr, BY_KEY: tl.constexpr):
    """The keys that the tile of queries at `first` sees, or the queries that see that tile of keys."""
    if BY_KEY:
        low, high = first if CAUSAL else 0, tl.where(first < shape.keys, shape.queries, 0)
    else:
        low, high = 0, tl.minimum(shape.keys, first + _TILE) if CAUSAL else shape.keys
    if allowed is not None:
        starts = tl.arange(0, _MOST_TILES) * _TILE
        keys, rows = (first, starts[:, None]) if BY_KEY else (starts[:, None], first)
        rows += tl.arange(0, _TILE)[None, :]
        words = _start(allowed, batch, head) + (keys // _TILE * allowed[3] + rows)
        seen = tl.max((tl.load(words, (keys < shape.keys) & (rows < shape.queries), 0) != 0).to(tl.int32), 1)
        low = tl.maximum(low, tl.min(tl.where(seen != 0, starts, _MOST_TILES * _TILE)))
        high = tl.minimum(high, tl.max(seen * (starts + _TILE)))
    return tl.multiple_of(tl.cast(low, tl.int32), _TILE), high


@triton.jit
def _scores(
    q, k, allowed, batch, head, first_key, rows, shape,
    CAUSAL: tl.constexpr, WHOLE: tl.constexpr, BY_KEY: tl.constexpr,
):  # fmt: skip
    columns = first_key + tl.arange(0, _TILE)
    if BY_KEY:
        scores, queries, keys = tl.dot(k, q.T), rows[None, :], columns[:, None]
    else:
        scores, queries, keys = tl.dot(q, k.T), rows[:, None], columns[None, :]
    if CAUSAL:
        scores = tl.where(keys <= queries, scores, float("-inf"))
    if allowed is not None:
        visible = _bits(allowed, batch, head, first_key, rows, shape, WHOLE, BY_KEY)
        scores = tl.where(visible, scores, float("-inf"))
    elif not (WHOLE or BY_KEY):
        scores = tl.where(keys < shape.keys, scores, float("-inf"))
    return scores


@triton.jit
def _attention_forward(
    query, key, value, out, allowed, kept, log_sums, shape, scale, boost,
    WIDTH: tl.constexpr, CAUSAL: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    pair, first = tl.program_id(0), (tl.num_programs(1) - 1 - tl.program_id(1)) * _TILE  # the longest first
    batch, head, rows = pair // shape.heads, pair % shape.heads, first + tl.arange(0, _TILE)
    q = _tile(query, batch, head, rows, shape.queries, WIDTH, WHOLE)
    top, total = tl.full((_TILE,), -1e30, tl.float32), tl.zeros((_TILE,), tl.float32)
    weighted = tl.zeros((_TILE, WIDTH), tl.float32)
    low, high = _span(allowed, batch, head, first, shape, CAUSAL, False)
    for start in range(low, high, _TILE):
        columns = start + tl.arange(0, _TILE)
        k = _tile(key, batch, head // shape.group, columns, shape.keys, WIDTH, WHOLE)
        v = _tile(value, batch, head // shape.group, columns, shape.keys, WIDTH, WHOLE)
        scores = _scores(q, k, allowed, batch, head, start, rows, shape, CAUSAL, WHOLE, False)
        higher = tl.maximum(top, tl.max(scores, 1) * (scale * _LOG2_E))
        weights, shrink = tl.exp2(scores * (scale * _LOG2_E) - higher[:, None]), tl.exp2(top - higher)
        top, total = higher, total * shrink + tl.sum(weights, 1)
        if kept is not None:
            weights = tl.where(_bits(kept, batch, head, start, rows, shape, WHOLE, False), weights, 0.0)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * shrink[:, None])
    total = tl.where(total == 0, 1.0, total)  # a query that sees no key
    _store(out, batch, head, rows, shape.queries, weighted * (boost / total)[:, None])
    tl.store(log_sums + pair.to(tl.int64) * shape.queries + rows, top + tl.log2(total), rows < shape.queries)


@triton.jit
def _attention_backward(
    query, key, value, upstream, query_gradient, key_gradient, value_gradient,
    allowed, kept, log_sums, dots, shape, scale, boost,
    WIDTH: tl.constexpr, CAUSAL: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    """Blocks take turns between a tile of keys and one of queries, so that none adds to another's sums."""
    pair, turn = tl.program_id(0), tl.program_id(1)
    batch, head = pair // shape.heads, pair % shape.heads
    log_sums, dots = log_sums + pair.to(tl.int64) * shape.queries, dots + pair.to(tl.int64) * shape.queries
    if turn % 2 == 0:
        first = turn // 2 * _TILE
        columns = first + tl.arange(0, _TILE)
        k = _tile(key, batch, head // shape.group, columns, shape.keys, WIDTH, WHOLE)
        v = _tile(value, batch, head // shape.group, columns, shape.keys, WIDTH, WHOLE)
        dk, dv = tl.zeros((_TILE, WIDTH), tl.float32), tl.zeros((_TILE, WIDTH), tl.float32)
        low, high = _span(allowed, batch, head, first, shape, CAUSAL, True)
        for start in range(low, high, _HALF_TILE):
            rows = start + tl.arange(0, _HALF_TILE)
            q = _tile(query, batch, head, rows, shape.queries, WIDTH, WHOLE)
            do = _tile(upstream, batch, head, rows, shape.queries, WIDTH, WHOLE)
            log_sum = _load(log_sums + rows, rows < shape.queries, WHOLE)[None, :]
            dot = _load(dots + rows, rows < shape.queries, WHOLE)[None, :]
            scores = _scores(q, k, allowed, batch, head, first, rows, shape, CAUSAL, WHOLE, True)
            weights = tl.exp2(scores * (scale * _LOG2_E) - log_sum)
            used, pull = weights, tl.dot(v, do.T)
            if kept is not None:
                keeps = _bits(kept, batch, head, first, rows, shape, WHOLE, True)
                used, pull = tl.where(keeps, weights, 0.0), tl.where(keeps, pull, 0.0) * boost
            dv = tl.dot(used.to(do.dtype), do, dv)
            dk = tl.dot((weights * (pull - dot)).to(q.dtype), q, dk)
        _store(key_gradient, batch, head, columns, shape.keys, dk * scale)
        _store(value_gradient, batch, head, columns, shape.keys, dv * boost)
    else:
        _query_gradient(
            query, key, value, upstream, query_gradient, allowed, kept, log_sums, dots, shape, scale, boost,
            WIDTH, CAUSAL, WHOLE,
        )  # fmt: skip


@triton.jit
def _query_gradient(
    query, key, value, upstream, query_gradient, allowed, kept, log_sums, dots, shape, scale, boost,
    WIDTH: tl.constexpr, CAUSAL: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    pair, first = tl.program_id(0), (tl.num_programs(1) - 1 - tl.program_id(1)) // 2 * _TILE
    batch, head, rows = pair // shape.heads, pair % shape.heads, first + tl.arange(0, _TILE)
    q = _tile(query, batch, head, rows, shape.queries, WIDTH, WHOLE)
    do = _tile(upstream, batch, head, rows, shape.queries, WIDTH, WHOLE)
    log_sum = _load(log_sums + rows, rows < shape.queries, WHOLE)[:, None]
    dot = _load(dots + rows, rows < shape.queries, WHOLE)[:, None]
    dq = tl.zeros((_TILE, WIDTH), tl.float32)
    low, high = _span(allowed, batch, head, first, shape, CAUSAL, False)
    for start in range(low, high, _TILE):
        columns = start + tl.arange(0, _TILE)
        k = _tile(key, batch, head // shape.group, columns, shape.keys, WIDTH, WHOLE)
        v = _tile(value, batch, head // shape.group, columns, shape.keys, WIDTH, WHOLE)
        scores = _scores(q, k, allowed, batch, head, start, rows, shape, CAUSAL, WHOLE, False)
        weights, pull = tl.exp2(scores * (scale * _LOG2_E) - log_sum), tl.dot(do, v.T)
        if kept is not None:
            pull = tl.where(_bits(kept, batch, head, start, rows, shape, WHOLE, False), pull, 0.0) * boost
        dq = tl.dot((weights * (pull - dot)).to(k.dtype), k, dq)
    _store(query_gradient, batch, head, rows, shape.queries, dq * scale)


def draw(kept: Tensor, seed: Tensor, causal: bool, rate: float) -> None:
    """Causal attention leaves the words unset that lie wholly in the future."""
    halves, steps = kept.view(torch.int32), 2**_RATE_BITS.value
    threshold = min(round((1 - rate) * steps), steps - 1)
    grid = math.prod(kept.shape[:3]), triton.cdiv(halves.shape[3], _DRAWN.value)
    _attention_dropout[grid](halves, seed, *halves.shape[2:], threshold, causal)


def launch(
    tensors: Sequence[Tensor | None], sums: Sequence[Tensor], causal: bool, scale: float, rate: float
) -> None:
    """The kernels' first arguments, in their order. With `dots` among the sums, it is the backward pass."""
    query, key = tensors[:2]
    assert query is not None and key is not None
    batch, heads, queries, width = query.shape
    shape = Shape(heads, heads // key.shape[1], queries, key.shape[2])
    # With unequal lengths, the backward pass has tiles beyond the shorter one.
    whole = queries == shape.keys and queries % _TILE.value == 0
    strided = [None if tensor is None else (tensor, *tensor.stride()[:3]) for tensor in tensors]
    kernel, blocks, registers = _attention_forward, triton.cdiv(queries, _TILE.value), None
    if len(sums) > 1:
        blocks = 2 * triton.cdiv(max(queries, shape.keys), _TILE.value)
        kernel, registers = _attention_backward, _BACKWARD_REGISTERS
    arguments = (*strided, *sums, shape, scale, 1 / (1 - rate), width, causal, whole)
    kernel[batch * heads, blocks](*arguments, num_warps=_WARPS, num_stages=_STAGES, maxnreg=registers)
