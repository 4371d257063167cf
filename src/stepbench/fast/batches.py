"""What two batches must have in common for one graph to serve both."""

import dataclasses
import enum
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from stepbench.core.errors import UnsupportedError
from stepbench.fast import attention

_CONSTANTS = (type(None), bool, int, float, str, bytes, enum.Enum, torch.dtype, torch.device)


def signature(batch: Any) -> Hashable:
    """The structure, the shapes and types of the tensors, and all other values."""
    leaves, structure = tree_flatten(batch)
    return str(structure), tuple(map(_of_leaf, leaves))


def _of_leaf(leaf: Any) -> tuple[object, object]:
    if isinstance(leaf, Tensor):
        if leaf.requires_grad or leaf.layout != torch.strided or leaf.is_nested or type(leaf) is not Tensor:
            raise UnsupportedError("the batch holds a tensor that needs a gradient, or is not a plain one")
        return leaf.shape, leaf.dtype
    if isinstance(leaf, _CONSTANTS):
        return type(leaf), leaf
    if isinstance(leaf, Mapping) and hasattr(leaf, "update"):
        return type(leaf), signature(dict(leaf))
    if dataclasses.is_dataclass(leaf):
        return type(leaf), signature([getattr(leaf, entry.name) for entry in dataclasses.fields(leaf)])
    raise UnsupportedError(f"the batch holds a {type(leaf).__name__}, which a graph cannot be given")


def load(static: Tensor, given: Tensor) -> None:
    """Without waiting for the GPU. The caller may refill a CPU tensor at once, so that is copied first."""
    if static.is_cuda and given.is_cpu:
        given = torch.empty_like(given, pin_memory=True).copy_(given)
    static.copy_(given, non_blocking=True)


def backend_switches() -> Hashable:
    """Those that choose kernels, which a graph has baked in."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    precision = (cuda.matmul.fp32_precision, cudnn.conv.fp32_precision)  # type: ignore[attr-defined]
    return attention.switches(), precision, torch.are_deterministic_algorithms_enabled()
