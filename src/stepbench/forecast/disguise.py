"""Making the simulator's CPU tensors pass for CUDA tensors, and following them between host and GPU."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.utils._device
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from stepbench.forecast import values
from stepbench.forecast.simulator import Simulator
from stepbench.forecast.stand_ins import sees_gpu

GPU, _CPU = torch.device("cuda", 0), torch.device("cpu")

_Tensor: Any = torch.Tensor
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


def _first_tensor(args: Any) -> torch.Tensor | None:
    while isinstance(args, list | tuple) and args:
        args = args[0]
    return args if isinstance(args, torch.Tensor) else None


class _Disguise(TorchFunctionMode):
    def __init__(self, simulator: Simulator) -> None:
        super().__init__()
        self._simulator = simulator

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        simulator, kwargs = self._simulator, kwargs or {}
        first = _first_tensor(args)
        if func in _ANSWERS:
            spoofed = sees_gpu(sys._getframe(1)) and simulator.on_gpu(args[0])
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
        if device is not _CPU and not on_gpu and not sees_gpu(sys._getframe(1)):
            on_gpu = first is None or simulator.on_gpu(first)
        with self._placing(on_gpu, on_gpu):
            result = func(*args, **kwargs)
            stayed = isinstance(result, torch.Tensor) and simulator.on_gpu(result) != on_gpu
            return result.clone() if stayed and not is_lazy(result) else result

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


@contextlib.contextmanager
def disguised(simulator: Simulator) -> Iterator[None]:
    mode = _Disguise(simulator)
    push_hooks = torch._C._autograd._push_saved_tensors_default_hooks

    def seen(function: Callable[..., Any]) -> Callable[..., Any]:
        """For the user's code that PyTorch calls from within a function, where the mode is off."""

        def call(*args: Any, **kwargs: Any) -> Any:
            is_on = mode in torch.overrides._get_current_function_mode_stack()
            with contextlib.nullcontext() if is_on else mode:
                return function(*args, **kwargs)

        return call

    with (
        mock.patch.object(
            torch.autograd, "_engine_run_backward", seen(torch.autograd.graph._engine_run_backward)
        ),
        mock.patch.object(
            torch._C._autograd,
            "_push_saved_tensors_default_hooks",
            lambda pack, unpack: push_hooks(seen(pack), seen(unpack)),
        ),
        mode,
    ):
        yield
