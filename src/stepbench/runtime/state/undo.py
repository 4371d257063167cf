"""Undoing the effects of a pass, after a warm-up or a failure."""

import contextlib
import random
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from stepbench.runtime.state.python_state import PythonState


def host_random_state() -> object:
    """The state of Python's and NumPy's global generators, in a form that can be compared."""
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


class Snapshot:
    """Saves the values of some tensors and the state of every global RNG, for `restore`.

    With `state`, it also restores those Python values, and the storage of tensors whose `.data` was replaced.
    """

    def __init__(self, tensors: Iterable[Tensor], device: torch.device, state: PythonState | None) -> None:
        self._device, self._state = device, state
        self._values = {tensor: tensor.detach().clone() for tensor in tensors if not tensor.is_sparse}
        self._memory = {tensor: tensor.data for tensor in state.tensors} if state else {}
        self._python, self._numpy, self._cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def restore(self) -> None:
        if self._state:
            self._state.restore()
        for tensor, memory in self._memory.items():
            if tensor.data_ptr() != memory.data_ptr():
                tensor.data = memory
        put_back(self._values)
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._gpu is not None:
            torch.cuda.set_rng_state(self._gpu, self._device)

    @contextlib.contextmanager
    def generator_rewound(self) -> Iterator[None]:
        """Put the device's generator into the saved state, for the context only."""
        on_gpu = self._gpu is not None
        with torch.random.fork_rng([self._device] if on_gpu else []):
            if self._gpu is None:
                torch.set_rng_state(self._cpu)
            else:
                torch.cuda.set_rng_state(self._gpu, self._device)
            yield


def put_back(values: dict[Tensor, Tensor]) -> None:
    """Give each tensor its saved value again."""
    for tensor, value in values.items():
        if tensor.shape != value.shape:  # quantisation observers resize their buffers
            tensor.data = value.clone()
        elif not torch.equal(tensor, value):
            tensor.data.copy_(value)
