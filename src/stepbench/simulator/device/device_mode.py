"""The torch function mode that makes the simulator's CPU tensors look like CUDA tensors.

Every tensor is really on the CPU, so that no driver is needed. The simulator notes for each storage whether
it counts as being on the GPU, and this mode translates in both directions:

- A call that names a device, such as `x.cuda()` or `torch.zeros(n, device="cuda")`, runs on the CPU. The mode
  sets `Simulator.destination` so that the result is counted in the right place. A move between host and GPU
  becomes a clone.
- `x.device`, `x.is_cuda` and the like report CUDA for such a tensor, but only to code that
  `cuda_stubs.sees_gpu` accepts.
- Methods that read memory without an operator, such as `tolist()`, get `Simulator.readable` in place of a
  tensor whose values are unknown.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from stepbench.base.patches import patched
from stepbench.compat import fake_cuda
from stepbench.compat.function_mode import function_modes, whole_kwargs
from stepbench.compat.tensors import factory_functions
from stepbench.introspection.source_lines import TORCH_FOLDER
from stepbench.simulator.device import values
from stepbench.simulator.device.cuda_stubs import sees_gpu
from stepbench.simulator.device.simulator import Simulator

GPU, _CPU = torch.device("cuda", 0), torch.device("cpu")
_OPTIMIZERS = TORCH_FOLDER + "optim/"

_Tensor: Any = torch.Tensor
# What these getters return for a tensor on the simulated GPU.
_GPU_PROPERTIES = {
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


class _DeviceMode(TorchFunctionMode):
    """Runs CUDA calls on the CPU, and reports their results as CUDA tensors."""

    def __init__(self, simulator: Simulator) -> None:
        super().__init__()
        self._simulator = simulator

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        simulator, kwargs = self._simulator, whole_kwargs(func, args, kwargs)
        first = _first_tensor(args)
        if func in _GPU_PROPERTIES:
            reports_gpu = sees_gpu(sys._getframe(1)) and simulator.on_gpu(args[0])
            return _GPU_PROPERTIES[func] if reports_gpu else func(*args)
        if func is _Tensor.tolist:
            self._log_read(args[0])
        if func in _READERS and not simulator.is_known(args[0]):
            args = (simulator.readable(args[0]), *args[1:])
        reads_float = func is _Tensor.item and not simulator.guesses and args[0].is_floating_point()
        if reads_float and not simulator.is_known(args[0]):
            if values.is_harmless_read():
                return func(*args)
            self._log_read(args[0])
            return values.UnknownNumber()
        if func is _Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        if func is _Tensor.pin_memory:
            return args[0]
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}

        device = self._device(func, args, kwargs)
        blocks = not kwargs.get("non_blocking")
        if device is None or device.type not in ("cpu", "cuda"):
            with self._placing(None, first is None or simulator.on_gpu(first), blocks):
                return func(*args, **kwargs)
        caller, named = sys._getframe(1), kwargs.get("device")
        # An optimizer keeps its step counts on the host, with `device="cpu"`.
        is_count = isinstance(named, str) and caller.f_code.co_filename.startswith(_OPTIMIZERS)
        is_meant = device is _CPU or is_count or fake_cuda.is_from_device_block(caller, named)
        func, args, kwargs = _on_the_cpu(func, args, kwargs)
        on_gpu = device.type == "cuda"
        # PyTorch's own code sees every tensor on the CPU, so when it names the CPU it most likely means the
        # device of a tensor.
        if not (is_meant or on_gpu or sees_gpu(caller)):
            on_gpu, blocks = first is None or simulator.on_gpu(first), False
        with self._placing(on_gpu, on_gpu, blocks):
            result = func(*args, **kwargs)
            stayed = isinstance(result, torch.Tensor) and simulator.on_gpu(result) != on_gpu
            return result.clone() if stayed and not is_lazy(result) else result

    def _log_read(self, tensor: torch.Tensor) -> None:
        """Log that the host reads a tensor without an operator, and so waits for the GPU."""
        if self._simulator.on_gpu(tensor):
            self._simulator.op_trace.add("to_host", "transfer", {}, [tensor], [], syncs=True)

    def _device(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.device | None:
        """Return the device on which the call asks for its result, or None if it does not say."""
        if func is fake_cuda.PARSE_TO or func is torch.device:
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
        if func in factory_functions():
            keeps = func in (torch.as_tensor, torch.asarray) and isinstance(args[0], torch.Tensor)
            default = fake_cuda.default_device() or (None if keeps else _CPU)
            return _CPU if default == _CPU else default  # by identity, it then says that the host is meant
        return None

    @contextlib.contextmanager
    def _placing(self, destination: bool | None, among_gpu_tensors: bool, blocks: bool) -> Iterator[None]:
        """Tell the simulator where the results of the enclosed operators go, and if a copy there blocks."""
        simulator = self._simulator
        before = simulator.destination, simulator.among_gpu_tensors, simulator.copies_block
        simulator.destination, simulator.among_gpu_tensors = destination, among_gpu_tensors
        simulator.copies_block = blocks
        try:
            yield
        finally:
            simulator.destination, simulator.among_gpu_tensors, simulator.copies_block = before


def _on_the_cpu(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """Return the same call, with the CPU in place of the device that it names."""
    if func is _Tensor.cuda or func is _Tensor.cpu:
        return _Tensor.cpu, args[:1], {}
    if func in (_Tensor.to, _Tensor.type_as) and kwargs.get("device") is None:
        return func, args if isinstance(args[1], torch.Tensor) else (args[0], _CPU, *args[2:]), kwargs
    return func, args, {**kwargs, "device": _CPU}


@contextlib.contextmanager
def reporting_cuda(simulator: Simulator) -> Iterator[None]:
    """Enter the device mode, and keep it on in backward passes and in saved-tensor hooks."""
    mode = _DeviceMode(simulator)

    def with_mode(function: Callable[..., Any], name: str) -> Callable[..., Any]:
        """Wrap a function to turn the mode back on. PyTorch turns a mode off while it handles a call."""

        def call(*args: Any, **kwargs: Any) -> Any:
            simulator.op_trace.add_host_op(name)
            is_on = mode in function_modes()
            with contextlib.nullcontext() if is_on else mode:
                return function(*args, **kwargs)

        return call

    patches = [fake_cuda.wrapper_subclasses_on_cpu(), *fake_cuda.around_autograd_callbacks(with_mode)]
    with patched(patches), mode:
        yield
