"""Copies on the CPU of batch tensors that are on the GPU. Reading a copy does not wait for the GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stepbench.compat.tensors import version
from stepbench.fast.recording.deferral import Deferred
from stepbench.fast.recording.tape import Input

_MAX_BYTES = 2**20  # of a tensor that is copied. It holds the ids of 128k tokens


class HostCopies:
    """The copies of the next few batches."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies: dict[Tensor, tuple[int, Tensor]] = {}  # each with the version that it is a copy of

    def clear(self) -> None:
        self._copies = {}

    def has(self, tensor: Tensor) -> bool:
        return tensor in self._copies

    def uploading(self) -> TorchFunctionMode:
        """A context in which `tensor.to(device)` keeps a copy of a small tensor, and does not wait."""
        return _Uploads(self._device, self._upload)

    def _upload(self, tensor: Tensor) -> Tensor:
        copy = torch.empty_like(tensor, pin_memory=self._device.type == "cuda").copy_(tensor)
        uploaded = copy.to(self._device, non_blocking=True, copy=True)
        if tensor.ndim == 2:
            self._copies[uploaded] = version(uploaded), copy
        return uploaded

    def swap_in(self, tape: Deferred, per_token: dict[str, Tensor]) -> tuple[list[Input], dict[str, Tensor]]:
        """The tape's inputs and the batch's tensors, with a copy for each that nothing has written to."""
        written = {tape.inputs[at].tensor for at in tape.calls[-1].written}
        batch = {given.tensor for given in tape.inputs if given.in_batch} - written
        copies = {t: copy for t, (seen, copy) in self._copies.items() if t in batch and version(t) == seen}
        inputs = [Input(copies[i.tensor], True, True) if i.tensor in copies else i for i in tape.inputs]
        return inputs, {key: copies.get(tensor, tensor) for key, tensor in per_token.items()}


class _Uploads(TorchFunctionMode):
    """Calls `upload` in place of `tensor.to(device)`, for a small and plain CPU tensor."""

    def __init__(self, device: torch.device, upload: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._device, self._upload = device, upload

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.to and kwargs.keys() <= {"device", "non_blocking"}:
            tensor, targets = args[0], [*args[1:], *filter(None, [kwargs.get("device")])]
            if len(targets) == 1 and self._is_own(targets[0]) and _is_small_and_plain(tensor):
                return self._upload(tensor)
        return func(*args, **kwargs)

    def _is_own(self, target: object) -> bool:
        if target == torch.device("cuda"):
            return self._device == torch.device("cuda", torch.cuda.current_device())
        return target == self._device


def _is_small_and_plain(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return is_plain and tensor.is_cpu and not tensor.requires_grad and tensor.nbytes <= _MAX_BYTES
