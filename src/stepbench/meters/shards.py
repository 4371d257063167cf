"""Tensors of which each rank holds a part. Any other tensor passes through unchanged."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeGuard

import torch

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_sharded(tensor: torch.Tensor) -> "TypeGuard[DTensor]":
    return hasattr(tensor, "device_mesh")  # its class is slow to import


def own_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local().detach() if is_sharded(tensor) else tensor


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Every rank must ask for it."""
    tensor = tensor.detach()
    return tensor.full_tensor() if is_sharded(tensor) else tensor


@contextlib.contextmanager
def editing(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The whole tensor, to change in place and in the same way on every rank."""
    entries = whole(tensor)
    yield entries
    if is_sharded(tensor):
        from torch.distributed.tensor import distribute_tensor

        parts = distribute_tensor(entries, tensor.device_mesh, tensor.placements, src_data_rank=None)
        own_part(tensor).copy_(parts.to_local())
