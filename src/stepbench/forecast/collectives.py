"""The operators with which ranks communicate. They take no memory, and show what buffers are for."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from stepbench.core.results import BUCKETS, GATHERED
from stepbench.forecast.phantoms import tensors_of

# By operator: the argument, and its kind.
_KINDS: dict[str, dict[int | str, str]] = {
    "c10d::allreduce_": {0: BUCKETS},
    "fsdp::all_gather_copy_in": {1: GATHERED},
    "fsdp::chunk_cat": {0: "gradients", "out": BUCKETS},
}


def is_collective(func: Any) -> bool:
    return func.namespace in ("c10d", "fsdp")


def kinds(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[tuple[torch.Tensor, str]]:
    for place, kind in _KINDS.get(func.name(), {}).items():
        for tensor in tensors_of(args[place] if isinstance(place, int) else kwargs[place]):
            yield tensor, kind


def written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Their schemas do not say."""
    if func.name() == "fsdp::all_gather_copy_in":
        return [args[1]]
    return tensors_of(kwargs.get("out", args[0]))


def result(func: Any, args: Sequence[Any]) -> Any:
    if func.name() == "fsdp::all_gather_copy_in":
        _, gathered, _, own_entries, rank = args
        return gathered.narrow(0, own_entries * rank, own_entries), gathered
    if func.namespace == "fsdp" or not func._schema.returns:
        return None
    # The fake group's own work has no result, and DDP waits for one.
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(tensors_of(args[0]))
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return (args[0], work) if len(func._schema.returns) == 2 else work
