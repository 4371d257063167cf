"""Long sums without the 16-bit shortcuts that PyTorch takes, for the check.

They drop small terms the same way in every pass, so their error does not show as noise.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_CUBLAS_SWITCHES = [f"allow_{kind}_reduced_precision_reduction" for kind in ("bf16", "fp16")]


@contextlib.contextmanager
def in_products() -> Iterator[None]:
    """cuBLAS may split a long product and add the parts in 16 bits."""
    matmul = torch.backends.cuda.matmul
    before = [getattr(matmul, switch) for switch in _CUBLAS_SWITCHES]
    for switch in _CUBLAS_SWITCHES:
        setattr(matmul, switch, False)
    try:
        yield
    finally:
        for switch, allowed in zip(_CUBLAS_SWITCHES, before, strict=True):
            setattr(matmul, switch, allowed)


@contextlib.contextmanager
def in_products_and_norms() -> Iterator[None]:
    """On a CPU, uncompiled LayerNorm also sums its weights' gradients in their own type."""
    with in_products(), _WideLayerNorm():
        yield


class _WideLayerNorm(TorchDispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is not torch.ops.aten.native_layer_norm_backward.default or args[0].itemsize > 2:
            return func(*args, **(kwargs or {}))
        # Autograd casts each result back to its tensor's type.
        return func(*(arg.float() if isinstance(arg, torch.Tensor) else arg for arg in args))
