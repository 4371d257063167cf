"""--parallel and --world-size: data parallelism over several ranks."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from stepbench.axes import compile, precision
from stepbench.axes.base import Axis
from stepbench.core import parse
from stepbench.core.errors import UnsupportedError

if TYPE_CHECKING:
    import torch
    from torch import nn

    from stepbench.core.job import Context
    from stepbench.core.results import Variant

MOST_RANKS = 2**16


def _resolve(value: str, variant: Variant, context: Context) -> str:
    mode = variant["compile"]
    if value == "fsdp" and compile.needs_weights_in_place(mode):
        raise UnsupportedError(
            f"--compile {mode} needs weights that stay in place, and FSDP2 gathers them anew in each "
            "step. Use --compile blocks."
        )
    return value


def _resolve_size(value: int, variant: Variant, context: Context) -> int:
    if variant["parallel"] == "none":
        return 1
    room = context.facts.room
    if room is None:
        return value
    value = value if "world_size" in context.given else room.usual
    if value > room.most:
        raise UnsupportedError(f"there is no room for {value} rank{'s' * (value > 1)}: {room.limit}.")
    return value


AXIS = Axis(
    name="parallel",
    metavar="KIND",
    help="none (default), ddp (a replica on each rank), fsdp (FSDP2: a shard on each)",
    parse=parse.choice(("none", "ddp", "fsdp"), {"off": "none", "false": "none", "fsdp2": "fsdp"}),
    default="none",
    resolve=_resolve,
)

WORLD_SIZE = Axis(
    name="world_size",
    metavar="N",
    help="ranks for --parallel, each with its own batch (default: 1, or all of torchrun's)",
    parse=parse.integer(1, MOST_RANKS),
    default=1,
    resolve=_resolve_size,
    preserves=lambda one, other: frozenset(),  # the global batch differs
)


def has_ranks(variant: Variant) -> bool:
    return variant.get("parallel") not in (None, "none")


def rank_count(variant: Variant) -> int:
    return variant.get("world_size") or 1


def backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def replicate(root: nn.Module, find_unused: bool) -> nn.parallel.DistributedDataParallel:
    import torch

    return torch.nn.parallel.DistributedDataParallel(root, find_unused_parameters=find_unused)


def shard(
    root: nn.Module, blocks: Sequence[nn.Module], precision_name: str, device: torch.device, ranks: int
) -> dict[str, Any]:
    """Each block becomes a unit that is gathered and freed as one, and the root has the rest.

    Returns what was observed.
    """
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (ranks,))
    _, narrow = precision.dtypes(precision_name)
    # Without autocast each weight keeps its own type, so that LoRA's frozen ones stay narrow.
    policy = MixedPrecisionPolicy(narrow, torch.float32) if narrow else MixedPrecisionPolicy()
    for weight in root.parameters():
        if weight.ndim == 0:  # such as CLIP's temperature, which has no dimension to split
            weight.data = weight.data.reshape(1)

    # Their kernels want weights of the same type as the running statistics.
    wide = [one for one in root.modules() if narrow and _has_running_statistics(one)]
    for module in wide:
        fully_shard(module, mesh=mesh)
    units = _unshared(root, blocks)
    for module in (*units, root):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    observed: dict[str, Any] = {"sharded_blocks": len(units)}
    if narrow:
        observed["gathered_as"] = str(narrow).removeprefix("torch.")
    return observed | ({"norms_in_fp32": len(wide)} if wide else {})


def _has_running_statistics(module: nn.Module) -> bool:
    return bool(getattr(module, "affine", False) and getattr(module, "running_mean", None) is not None)


def _unshared(root: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """A weight can belong to one unit only, so a block that shares one is left to the root."""

    def holders(module: nn.Module) -> collections.Counter[torch.Tensor]:
        return collections.Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))

    in_all = holders(root)
    return [
        block
        for block in dict.fromkeys(blocks)
        if all(in_all[weight] == count for weight, count in holders(block).items())
    ]
