"""Random weights that are the same in every precision, but for rounding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_FILLS = (torch.ops.aten.normal_, torch.ops.aten.uniform_)


class DrawInFp32(TorchDispatchMode):
    """Fills a 16-bit tensor through an fp32 copy of it: their own random streams can differ."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func.overloadpacket in _FILLS and args[0].dtype in (torch.bfloat16, torch.float16):
            wide = torch.empty_like(args[0], dtype=torch.float32)
            return args[0].copy_(func(wide, *args[1:], **(kwargs or {})))
        return func(*args, **(kwargs or {}))
