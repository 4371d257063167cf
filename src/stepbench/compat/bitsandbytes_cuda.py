"""The internals of bitsandbytes through which its CUDA backend is simulated, or given a kernel of ours."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from stepbench.base.patches import Patch

_Function = Callable[..., Any]
_BACKEND, _DEQUANTIZE = "bitsandbytes.backends.cuda.ops", "_dequantize_4bit_impl"
_simulated_backends: list[Any] = []


class _NoLaunches:
    """Stands in for the native library. Each of its functions does nothing."""

    def __getattr__(self, name: str) -> _Function:
        def launch(*args: Any) -> None:
            pass

        launch.__name__ = name
        return launch


def raw_stream_stub() -> Any:
    """Return a context with a stub for the function that the backend looks up as it is imported.

    A build of torch without CUDA lacks it.
    """
    return mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, create=True)


def load_cuda_kernels() -> dict[str, _Function]:
    """Return the backend's Python kernels by their operators' names. They allocate, and launch nothing.

    They come from a private copy of the module, since bitsandbytes imports it only where it sees a GPU, and
    caches the choices that it makes for that GPU.
    """
    kernels: dict[str, _Function] = {}

    def register(name: str, device: str) -> Callable[[_Function], _Function]:
        return functools.partial(kernels.setdefault, name)

    spec = importlib.util.find_spec(_BACKEND)
    assert spec and spec.loader
    backend: Any = importlib.util.module_from_spec(spec)
    with (
        mock.patch("bitsandbytes._ops.register_kernel", register),
        mock.patch("bitsandbytes.cextension.lib", _NoLaunches()),
        raw_stream_stub(),
    ):
        spec.loader.exec_module(backend)
    backend._cuda_device_of = torch.cuda.device  # on a host with several GPUs, it would call the driver
    _simulated_backends[:] = [backend]
    return kernels


def dequantize_patches(replacement: _Function) -> list[Patch]:
    """Return patches for the function that unpacks each 4-bit weight, if this release has it.

    `replacement` gets the original, and then the codes, their scales, the block size, the kind of codes, a
    dtype, and `out`.
    """
    return [
        (backend, _DEQUANTIZE, functools.partial(replacement, original))
        for backend in (sys.modules.get(_BACKEND), *_simulated_backends)
        if (original := getattr(backend, _DEQUANTIZE, None))
    ]


def paging_patches(allocate: Callable[[tuple[int, ...], torch.dtype], torch.Tensor]) -> Iterator[Patch]:
    """Yield patches under which a paged optimizer gets its unified memory from `allocate(shape, dtype)`."""
    functional = sys.modules["bitsandbytes.functional"]

    def get_paged(*shape: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        tensor: Any = allocate(shape, dtype)
        tensor.is_paged, tensor.page_deviceid = True, device.index
        return tensor  # type: ignore[no-any-return]

    yield functional, "get_paged", get_paged
    yield functional, "lib", _NoLaunches()
