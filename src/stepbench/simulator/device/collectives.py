"""Simulate collectives and FSDP2's copy operators. They allocate nothing, but show what a buffer is for."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from stepbench.compat.dispatch import schema_of
from stepbench.compat.fake_cuda import finished_work
from stepbench.results.row import BUCKETS, GATHERED
from stepbench.simulator.device.fake_tensors import tensors_of

# For each operator, the kind of memory that an argument is, by the argument's position or name.
_KINDS: dict[str, dict[int | str, str]] = {
    "c10d::allreduce_": {0: BUCKETS},
    "fsdp::all_gather_copy_in": {1: GATHERED},
    "fsdp::chunk_cat": {0: "gradients", "out": BUCKETS},
}


def is_collective(func: Any) -> bool:
    return func.namespace in ("c10d", "fsdp")


def kinds(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[tuple[torch.Tensor, str]]:
    """Yield the arguments whose kind of memory the operator reveals, each with that kind."""
    for place, kind in _KINDS.get(func.name(), {}).items():
        for tensor in tensors_of(args[place] if isinstance(place, int) else kwargs[place]):
            yield tensor, kind


def written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Return the tensors that the operator writes to. Its schema does not say."""
    if func.name() == "fsdp::all_gather_copy_in":
        return [args[1]]
    return tensors_of(kwargs.get("out", args[0]))


def read(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Return the tensors that the operator reads. One that works in place reads what it writes."""
    results = written(func, args, kwargs)
    return [tensor for tensor in tensors_of(args) if not any(tensor is own for own in results)] or results


def result(func: Any, args: Sequence[Any]) -> Any:
    """Return what the operator would return, without running it."""
    if func.name() == "fsdp::all_gather_copy_in":
        _, gathered, _, shard_numel, rank = args
        return gathered.narrow(0, shard_numel * rank, shard_numel), gathered
    if func.namespace == "fsdp" or not schema_of(func).returns:
        return None
    # The fake process group's own Work has no result, and DDP waits for one.
    work = finished_work(tensors_of(args[0]))
    return (args[0], work) if len(schema_of(func).returns) == 2 else work
