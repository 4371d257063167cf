"""Attention for tokens that are packed into one row, for the technique `unpad`.

A block gets a `PackedMask` in place of its attention mask, and hands it on to `scaled_dot_product_attention`
(SDPA), which `packed_sdpa` replaces. Query, key and value are then [1, heads, tokens, head dim].

There are two ways to compute it. FlashAttention takes the offsets of the sequences and a window, and does no
work for padding. Where it cannot run, as on a CPU, in fp32 or for an irregular mask, the tokens are put back
into their padded rows for this one operator, and SDPA runs with the model's own mask. In a compiled block,
the technique `attend` may replace the call of FlashAttention by our own kernels.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stepbench.base.numbers import round_up
from stepbench.compat.flash import varlen_flash_attention

_SDPA = functional.scaled_dot_product_attention
_HEAD_DIM_MULTIPLE = 8  # that FlashAttention needs
_TOLERANCE = 3e-2  # relative, for 16-bit kernels. A wrong mask gives errors near 1

Window = tuple[int | None, int | None]  # how many keys a query sees to its left and right. None is all


class Sequences(NamedTuple):
    """The mask as FlashAttention takes it."""

    offsets: Tensor  # int32 [sequences + 1]
    tiles: Tensor  # the same sequences, as our own kernels take them
    longest: Tensor  # its size bounds the sequences' lengths. An int would be compiled in as a constant
    window: Window


class PaddedRows(NamedTuple):
    """The model's own mask, and where the packed tokens belong in it."""

    mask: Tensor  # bool [rows, 1, length, length]
    positions: Tensor  # [tokens], among the rows * length


PackedMask = Sequences | PaddedRows


def packed_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """SDPA that also takes a `PackedMask`."""
    if not isinstance(attn_mask, (Sequences, PaddedRows)):  # Dynamo cannot trace a union of types
        return _SDPA(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    dtype = compute_dtype(query)
    query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
    if isinstance(attn_mask, Sequences):
        offsets, tiles, longest, window = attn_mask
        return flash(query, key, value, offsets, tiles, longest.shape[0], window, scale, dropout_p)
    qkv = [tensor[0].transpose(0, 1) for tensor in (query, key, value)]
    return _in_padded_rows(qkv, attn_mask, dropout_p, scale).transpose(0, 1)[None]


def compute_dtype(query: Tensor) -> torch.dtype:
    """The dtype in which SDPA would run."""
    is_cast = torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64
    return torch.get_autocast_dtype(query.device.type) if is_cast else query.dtype


def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    tiles: Tensor,
    longest: int,
    window: Window,
    scale: float,
    dropout_p: float,
) -> Tensor:
    """Run FlashAttention. Zeros pad the head dims to a size that it takes, and change no dot product.

    It does not use `tiles`. They are for `attend`, which may replace this call by our own kernels.
    """
    qkv = [tensor[0].transpose(0, 1) for tensor in (query, key, value)]
    value_dim = qkv[2].shape[-1]
    width = round_up(max(qkv[0].shape[-1], value_dim), _HEAD_DIM_MULTIPLE)
    query, key, value = (
        t.contiguous() if t.shape[-1] == width else functional.pad(t, (0, width - t.shape[-1])) for t in qkv
    )
    out = varlen_flash_attention(query, key, value, offsets, longest, dropout_p, scale, window)
    return (out if value_dim == width else out[..., :value_dim]).transpose(0, 1)[None]


torch.compiler.allow_in_graph(flash)  # so that it is one node, which `attend` can find


def _in_padded_rows(qkv: list[Tensor], mask: PaddedRows, dropout_p: float, scale: float) -> Tensor:
    rows, length, heads = mask.mask.shape[0], mask.mask.shape[-1], qkv[0].shape[1]

    def padded(tensor: Tensor) -> Tensor:
        whole = tensor.new_zeros(rows * length, *tensor.shape[1:]).index_copy(0, mask.positions, tensor)
        if tensor.shape[1] != heads:  # with a mask, SDPA has only its math kernel for grouped queries
            whole = whole.repeat_interleave(heads // tensor.shape[1], 1)
        return whole.view(rows, length, *whole.shape[1:]).transpose(1, 2)

    out = _SDPA(padded(qkv[0]), padded(qkv[1]), padded(qkv[2]), mask.mask, dropout_p, scale=scale)
    return out.transpose(1, 2).flatten(0, 1).index_select(0, mask.positions)


def mask_of(sequence_ids: Tensor, window: Window) -> Tensor:
    """The boolean [tokens, tokens] mask of attention within each sequence and within the window."""
    positions = torch.arange(len(sequence_ids), device=sequence_ids.device)
    queries, (left, right) = positions[:, None], window
    mask = sequence_ids[:, None] == sequence_ids
    mask = mask if left is None else mask & (positions >= queries - left)
    return mask if right is None else mask & (positions <= queries + right)


class AttentionCall(NamedTuple):
    """What decides whether FlashAttention can run a call of SDPA."""

    dtype: torch.dtype
    heads: tuple[tuple[int, int], ...]  # the number of heads and the head dim, of query, key and value
    dropout_p: float


def flash_agrees_with_sdpa(call: AttentionCall, window: Window, device: torch.device) -> bool:
    """Whether FlashAttention runs such a call on this device, with SDPA's result and gradients.

    What it supports depends on the GPU and on the release of torch, so it is tried on a few tokens.
    """
    lengths = torch.tensor([9, 0, 1, 14, 0], device=device)
    tokens = int(lengths.sum())
    window = (window[0] and 3, window[1] and 2)  # narrow enough to matter
    offsets = functional.pad(lengths.cumsum(0), (1, 0)).int()
    mask = mask_of(torch.repeat_interleave(lengths), window)[None, None]
    qkv = [torch.randn(1, n, tokens, dim, device=device).to(call.dtype) for n, dim in call.heads]
    grad = torch.randn(1, call.heads[0][0], tokens, call.heads[2][1], device=device)

    def run(mask: PackedMask, dtype: torch.dtype, dropout_p: float = 0.0) -> list[Tensor]:
        query, key, value = inputs = [tensor.to(dtype).detach().requires_grad_() for tensor in qkv]
        out = packed_sdpa(query, key, value, mask, dropout_p)
        return [out.detach(), *torch.autograd.grad(out, inputs, grad.to(dtype))]

    sequences = Sequences(offsets, offsets[:0], lengths.new_empty(tokens), window)
    with torch.enable_grad(), torch.autocast(device.type, enabled=False):
        try:
            run(sequences, call.dtype, call.dropout_p)
            found = run(sequences, call.dtype)
        except RuntimeError:
            return False
        expected = run(PaddedRows(mask, torch.arange(tokens, device=device)), torch.float32)
    return all((a - b).norm() <= _TOLERANCE * b.norm() for a, b in zip(found, expected, strict=True))
