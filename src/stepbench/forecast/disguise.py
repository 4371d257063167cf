"""Making the simulator's CPU tensors pass for CUDA tensors.

PyTorch's own code is still told of a CPU, since it would go on to call the driver. Other code sees the GPU.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from types import FrameType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.utils._device
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import DefaultDeviceType

from stepbench.core.gpus import GPUS, USUAL, Target, datasheet
from stepbench.forecast import values
from stepbench.forecast.simulator import Simulator

GPU, _CPU = torch.device("cuda", 0), torch.device("cpu")

_Tensor: Any = torch.Tensor
_SEES_GPU = tuple(values.TORCH_FOLDER + name for name in ("amp/", "cuda/amp/"))
_ANSWERS = {
    _Tensor.device.__get__: GPU,
    _Tensor.is_cuda.__get__: True,
    _Tensor.is_cpu.__get__: False,
    _Tensor.get_device: 0,
}
# These read memory without an operator.
_READERS = {
    getattr(_Tensor, name)
    for name in ("tolist", "numpy", "__array__", "__repr__", "__dlpack__", "__reduce_ex__", "apply_")
}


def _sees_gpu(frame: FrameType) -> bool:
    name = frame.f_code.co_filename
    return not name.startswith(values.TORCH_FOLDER) or name.startswith(_SEES_GPU)


class _Disguise(TorchFunctionMode):
    def __init__(self, simulator: Simulator) -> None:
        super().__init__()
        self._simulator = simulator

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        simulator, kwargs = self._simulator, kwargs or {}
        first = (
            args[0][0]
            if args and isinstance(args[0], list | tuple) and args[0]
            else args[0]
            if args
            else None
        )
        first = first if isinstance(first, torch.Tensor) else None
        if func in _ANSWERS:
            spoofed = _sees_gpu(sys._getframe(1)) and simulator.on_gpu(args[0])
            return _ANSWERS[func] if spoofed else func(*args)
        if func in _READERS and not simulator.is_known(args[0]):
            raise values.unknown_values()
        if func is _Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        if func is _Tensor.pin_memory:
            return args[0]
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}

        device = self._device(func, args, kwargs)
        if device is None or device.type not in ("cpu", "cuda"):
            with self._placing(None, first is None or simulator.on_gpu(first)):
                return func(*args, **kwargs)
        func, args, kwargs = _on_the_cpu(func, args, kwargs)
        on_gpu = device.type == "cuda"
        # In PyTorch's own code a named CPU is most likely some tensor's device.
        if device is not _CPU and not on_gpu and not _sees_gpu(sys._getframe(1)):
            on_gpu = first is None or simulator.on_gpu(first)
        with self._placing(on_gpu, on_gpu):
            result = func(*args, **kwargs)
            stayed = isinstance(result, torch.Tensor) and simulator.on_gpu(result) != on_gpu
            return result.clone() if stayed else result

    def _device(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.device | None:
        """Where the call is to put its result, if it says."""
        if func is torch._C._nn._parse_to or func is torch.device:
            return None
        if func is _Tensor.cuda or func is _Tensor.cpu:
            return GPU if func is _Tensor.cuda else _CPU
        named = kwargs.get("device")
        if func in (_Tensor.to, _Tensor.type_as) and len(args) > 1 and not isinstance(args[1], torch.dtype):
            named = named or args[1]
        if isinstance(named, torch.Tensor):
            return GPU if self._simulator.on_gpu(named) else named.device
        if named is not None:
            return GPU if isinstance(named, int) else torch.device(str(named))
        if func in torch.utils._device._device_constructors():
            keeps = func in (torch.as_tensor, torch.asarray) and isinstance(args[0], torch.Tensor)
            return torch.utils._device.CURRENT_DEVICE or (None if keeps else _CPU)
        return None

    @contextlib.contextmanager
    def _placing(self, destination: bool | None, among_gpu_tensors: bool) -> Iterator[None]:
        simulator = self._simulator
        before = simulator.destination, simulator.among_gpu_tensors
        simulator.destination, simulator.among_gpu_tensors = destination, among_gpu_tensors
        try:
            yield
        finally:
            simulator.destination, simulator.among_gpu_tensors = before


def _on_the_cpu(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    if func is _Tensor.cuda or func is _Tensor.cpu:
        return _Tensor.cpu, args[:1], {}
    if func in (_Tensor.to, _Tensor.type_as) and kwargs.get("device") is None:
        return func, args if isinstance(args[1], torch.Tensor) else (args[0], _CPU, *args[2:]), kwargs
    return func, args, {**kwargs, "device": _CPU}


def _cuda_module(target: Target) -> dict[str, Any]:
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
        "get_device_capability": target.capability,
        "get_device_name": target.name,
        "get_device_properties": properties,
        "is_bf16_supported": major >= 8,
        "is_current_stream_capturing": False,
        **dict.fromkeys(("synchronize", "empty_cache", "set_device", "reset_peak_memory_stats")),
    }
    return {
        **{name: lambda *args, answer=answer, **kwargs: answer for name, answer in answers.items()},
        "is_available": lambda: _sees_gpu(sys._getframe(1)),
        "device_count": lambda: int(_sees_gpu(sys._getframe(1))),
    }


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
def disguised(simulator: Simulator, target: Target) -> Iterator[None]:
    mode, run_backward = _Disguise(simulator), torch.autograd.graph._engine_run_backward

    def backward(*args: Any, **kwargs: Any) -> Any:
        with mode:  # `backward()` has switched it off, and checkpoints run the model's code again
            return run_backward(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **_cuda_module(target)))
        stack.enter_context(mock.patch.object(torch.autograd, "_engine_run_backward", backward))
        stack.enter_context(mock.patch.object(DefaultDeviceType, "_default_device_type", "cuda"))
        for name, module in list(sys.modules.items()):
            for check in _OPTIMIZER_CHECKS.keys() & vars(module) if name.startswith("torch.optim.") else ():
                stack.enter_context(mock.patch.object(module, check, _OPTIMIZER_CHECKS[check]))
        stack.enter_context(mode)
        yield
