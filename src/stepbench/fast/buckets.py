"""Packing gradients into flat buckets, so that one all-reduce serves many."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_ALIGNED = 16  # entries. CUDA's optimizer kernels are slower on a gradient that starts in between


def fill(weights: Iterable[Tensor], most_bytes: int) -> list[list[Tensor]]:
    """Runs of weights of one type, in the order of their last members. A larger weight is alone."""
    position = {weight: at for at, weight in enumerate(weights)}
    buckets: list[list[Tensor]] = []
    filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    for weight in position:
        bucket, size = filling.get(weight.dtype, ([], 0))
        if not bucket or size + weight.nbytes > most_bytes:
            bucket, size = [], 0
            buckets.append(bucket)
        bucket.append(weight)
        filling[weight.dtype] = bucket, size + weight.nbytes
    buckets.sort(key=lambda bucket: position[bucket[-1]])
    return [sorted(bucket, key=lambda weight: weight.numel() % _ALIGNED > 0) for bucket in buckets]


def strides_for(weight: Tensor) -> tuple[int, ...]:
    """Of its gradient. They follow the weight, since a gradient's own may differ between ranks."""
    return torch.empty_like(weight, device="meta").stride()


def flatten(gradient: Tensor, strides: Sequence[int]) -> Tensor:
    """In the order of those strides."""
    if not gradient.is_contiguous() or list(strides) != sorted(strides, reverse=True):
        gradient = gradient.permute(sorted(range(len(strides)), key=lambda dim: -strides[dim]))
    return gradient.reshape(-1)


def unpack(flat: Tensor, weights: Sequence[Tensor], strides: Sequence[Sequence[int]]) -> list[Tensor]:
    parts = flat.split([weight.numel() for weight in weights])
    return [part.as_strided(w.shape, own) for part, w, own in zip(parts, weights, strides, strict=True)]
