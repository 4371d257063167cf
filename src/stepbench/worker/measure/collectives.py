"""Record the collectives that operators on DTensors need, and run them again alone, to time them."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from stepbench.compat import dispatch
from stepbench.compat.dispatcher import functional_collective
from stepbench.compat.pytree import tree_map_only

_RESHARD = "_dtensor::shard_dim_alltoall"  # moves the shards to another dimension, on GPUs


class Collectives(dispatch.TorchDispatchMode):
    """The collectives that ran within it. A DTensor waits for each at once, so none overlaps with work."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Any, Any, Any]] = []
        self._buffers: dict[Hashable, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(cls, "device_mesh") for cls in types):
            return NotImplemented  # the DTensor then calls its operators on plain tensors, which come here
        if dispatch.is_functional_collective(func) or func.name() == _RESHARD:
            self._calls.append((func, tree_map_only(Tensor, self._buffer_like, args), kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _buffer_like(self, tensor: Tensor) -> Tensor:
        """Tensors of one size share a buffer, so that a deep model needs no more than a shallow one."""
        if (key := (tensor.shape, tensor.dtype)) not in self._buffers:
            self._buffers[key] = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        return self._buffers[key]

    def replay(self) -> None:
        """Run them in turn, on zeros. Every rank must call it."""
        for func, args, kwargs in self._calls:
            tree_map_only(Tensor, functional_collective("wait_tensor"), func(*args, **kwargs))
