"""Other ranks that are not there: PyTorch's fake process group, and what DDP and FSDP2 need beside it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the backend
from torch._C._distributed_c10d import HashStore
from torch.distributed import device_mesh
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._python_dispatch import _disable_current_modes

from stepbench.core.results import BUCKETS, GATHERED
from stepbench.forecast.simulator import Simulator

_Function = Callable[..., Any]


@contextlib.contextmanager
def first_of(size: int, simulator: Simulator) -> Iterator[dist.ProcessGroup | None]:
    """Within it, this process is rank 0, which has the largest shards."""
    changes: list[tuple[object, str, Callable[[_Function, Simulator], _Function]]] = [
        (device_mesh, "init_device_mesh", _on_the_cpu),
        (ShardingPropagator, "_propagate_tensor_meta_non_cached", _unseen),
        (torch.UntypedStorage, "resize_", _resizing),
        (torch.UntypedStorage, "size", _resized),
        (dist, "Reducer", _making_buckets),
        (dist, "_broadcast_coalesced", _sending),
        # For undoing DDP's rehearsal. The simulator draws with the CPU's generator.
        (torch.cuda, "get_rng_state", _skipped),
        (torch.cuda, "set_rng_state", _skipped),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, wrap in changes:
            stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name), simulator)))
        dist.init_process_group("fake", store=HashStore(), rank=0, world_size=size)
        stack.callback(dist.destroy_process_group)
        yield dist.group.WORLD


def _on_the_cpu(make: _Function, simulator: Simulator) -> _Function:
    """FSDP2 takes the same steps there, and changes between streams in the same places."""
    return lambda device_type, *args, **kwargs: make("cpu", *args, **kwargs)


def _unseen(propagate: _Function, simulator: Simulator) -> _Function:
    """DTensor finds a result's shape with fake tensors of the whole size."""

    def unseen(*args: Any) -> Any:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return propagate(*args)

    return unseen


def _resizing(resize: _Function, simulator: Simulator) -> _Function:
    """FSDP2 frees gathered weights by emptying their storages, which no operator shows."""

    def resizing(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        if size > storage.nbytes():
            resize(storage, size)
        with simulator.taking(GATHERED):
            simulator.resize(storage, size)
        return storage

    return resizing


def _resized(size: _Function, simulator: Simulator) -> _Function:
    return lambda storage: 0 if simulator.is_emptied(storage) else size(storage)


def _making_buckets(reducer: _Function, simulator: Simulator) -> _Function:
    """They take memory even in a step that never sends them."""

    def make(*args: Any, **kwargs: Any) -> Any:
        with simulator.taking(BUCKETS):
            return reducer(*args, **kwargs)

    return make


def _sending(broadcast: _Function, simulator: Simulator) -> _Function:
    """Rank 0 gets its own buffers back, although they travel in one tensor with unknown ones."""

    def send(group: dist.ProcessGroup, tensors: list[torch.Tensor], *args: Any) -> None:
        with simulator.keeping_values(tensors), simulator.taking(BUCKETS):
            broadcast(group, tensors, *args)

    return send


def _skipped(function: _Function, simulator: Simulator) -> _Function:
    return lambda *args: None
