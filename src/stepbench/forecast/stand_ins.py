"""What PyTorch's Python modules answer about a GPU that is not there."""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.utils.checkpoint import DefaultDeviceType

from stepbench.core.gpus import GPUS, USUAL, Target, datasheet
from stepbench.meters.source_lines import TORCH_FOLDER

_SEES_GPU = tuple(TORCH_FOLDER + name for name in ("amp/", "cuda/amp/", "autograd/graph.py"))
_Generator = torch.Generator


def sees_gpu(frame: FrameType) -> bool:
    """Most of PyTorch's own code is told of a CPU, since it would go on to call the driver."""
    name = frame.f_code.co_filename
    return not name.startswith(TORCH_FOLDER) or name.startswith(_SEES_GPU)


def _presence() -> dict[str, Any]:
    return {
        "is_available": lambda: sees_gpu(sys._getframe(1)),
        "device_count": lambda: int(sees_gpu(sys._getframe(1))),
        "synchronize": lambda device=None: None,
    }


def _cuda(target: Target) -> dict[str, Any]:
    major, minor = target.capability
    sheet = datasheet(target.name) or GPUS[USUAL]
    properties = SimpleNamespace(
        name=target.name,
        major=major,
        minor=minor,
        total_memory=target.memory_bytes or sheet.memory_bytes,
        # Their product is the bandwidth, by which transformers chooses how experts multiply.
        memory_bus_width=4096,
        memory_clock_rate=round(sheet.gb_per_s * 1e6 / 1024),
    )
    answers = {
        "current_device": 0,
        "device": contextlib.nullcontext(),
        "get_device_capability": target.capability,
        "get_device_name": target.name,
        "get_device_properties": properties,
        "is_bf16_supported": major >= 8,
        "is_current_stream_capturing": False,
        **dict.fromkeys(("memory_allocated", "memory_reserved"), 0),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), 0),
        **dict.fromkeys(("empty_cache", "set_device", "reset_peak_memory_stats")),
    }
    return {name: lambda *args, answer=answer, **kwargs: answer for name, answer in answers.items()}


def _accelerator(check_available: bool = False) -> torch.device | None:
    return torch.device("cuda") if sees_gpu(sys._getframe(1)) else None


class _MakesCpuGenerators(type):
    def __call__(cls, device: object = None) -> torch.Generator:
        return _Generator()

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Generator)


def _check_fused(weight: torch.Tensor, cuda_unsupported: bool = False) -> None:
    if cuda_unsupported or not weight.is_floating_point():
        raise RuntimeError("this optimizer has no fused kernel for such weights on CUDA.")


# So that optimizers default to foreach, and are capturable or fused where they are on CUDA.
_OPTIMIZER_CHECKS = {
    "_get_foreach_kernels_supported_devices": lambda: ["cpu"],
    "_get_capturable_supported_devices": lambda supports_xla=True: ["cpu"],
    "_device_dtype_check_for_fused": _check_fused,
}


@contextlib.contextmanager
def answering_for(target: Target) -> Iterator[None]:
    changes: list[tuple[object, dict[str, Any]]] = [
        (torch.cuda, _presence() | _cuda(target)),
        (torch.accelerator, _presence() | {"current_accelerator": _accelerator}),
        (torch, {"Generator": _MakesCpuGenerators("Generator", (), {})}),
        (DefaultDeviceType, {"_default_device_type": "cuda"}),
        (torch.distributions.Distribution, {"_validate_args": False}),  # it reads values, and changes no size
    ]
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.optim."):
            changes.append(
                (module, {key: _OPTIMIZER_CHECKS[key] for key in _OPTIMIZER_CHECKS.keys() & vars(module)})
            )
    with contextlib.ExitStack() as stack:
        for owner, attributes in changes:
            for name, value in attributes.items():
                stack.enter_context(mock.patch.object(owner, name, value))
        yield
