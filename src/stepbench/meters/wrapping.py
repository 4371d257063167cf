"""Whether a module is one of PyTorch's wrappers for several ranks."""

import sys

from torch import nn

_FSDP = "torch.distributed.fsdp"


def is_ddp(module: nn.Module) -> bool:
    composable = _is_instance(module, "torch.distributed._composable.replicate", "DDP")
    return composable or isinstance(module, nn.parallel.DistributedDataParallel)


def is_fsdp(module: nn.Module) -> bool:
    return is_first_fsdp(module) or _is_instance(module, _FSDP, "FSDPModule")


def is_first_fsdp(module: nn.Module) -> bool:
    return _is_instance(module, _FSDP, "FullyShardedDataParallel")


def _is_instance(module: nn.Module, package: str, name: str) -> bool:
    """A class that nobody has imported has no instances, and importing these takes a second."""
    return isinstance(module, getattr(sys.modules.get(package), name, ()))
