"""The simulator for a whole training script, which goes on where it reads a value that is unknown.

A script logs its loss, tests it for NaN and computes metrics, so refusing such reads would refuse every
script. Instead it gets the values of a healthy run:

    a float, such as a loss or a norm   1
    a count                             1
    an index                            0
    isnan, isinf, any, equal            false
    all                                 true
    a mask that selects elements        all true, which gives the largest result
    a whole tensor, as by `numpy()`     ones if it is floating-point, and otherwise zeros

A guess matters only if it steers the model, so those within a module's call are noted. The script's data on
the host is always real, whatever its size.
"""

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import numpy as np
import torch

from stepbench.compat.dispatch import has_mask
from stepbench.compat.pytree import tree_map_only
from stepbench.introspection.source_lines import quoted_caller
from stepbench.simulator.device.fake_tensors import Layout, tensors_of
from stepbench.simulator.device.simulator import Simulator, traits_of
from stepbench.simulator.device.values import Knowledge

aten = torch.ops.aten
_ONE = frozenset({"all", "sum", "count_nonzero"})
_FINDS_NON_FINITE = frozenset({"isnan", "isinf", "isposinf", "isneginf"})
_MAX_FILLED = 2**24  # elements. A larger guess is zeros, whose pages take no RAM
_MAKES_PARAMETERS = frozenset({"__init__", "_apply"})


class GuessingSimulator(Simulator):
    """A `Simulator` that guesses unknown values, and keeps all data on the host real."""

    guesses = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.branched_at: str | None = None  # the first line of a model that tested a guess
        self.counted_at: str | None = None  # the first that read an integer or a size from one
        self.masked_at: str | None = None  # the first that selected by an unknown mask
        self.routed_at: str | None = None  # the first that relied on an evenly spread top-k
        self.simulated_operators = 0  # those that could not have run without the simulator

    def readable(self, tensor: torch.Tensor) -> torch.Tensor:
        with self.paused():
            guess = _filled(tensor.shape, tensor.dtype, tensor.is_floating_point())
        self._note_read(tensor)
        return guess

    def is_known(self, tensor: torch.Tensor) -> bool:
        known = self._info(tensor).values
        if self.in_model and known is Knowledge.ASSUMED:
            self.routed_at = self.routed_at or quoted_caller()
        elif self.in_model and known is Knowledge.RANDOM and not tensor.ndim and not self.on_gpu(tensor):
            self.random_read_at = self.random_read_at or quoted_caller()
        elif known is Knowledge.GUESSED:
            self._note_read(tensor)
        return known is not Knowledge.UNKNOWN

    def _note_read(self, tensor: torch.Tensor) -> None:
        if self.in_model and tensor.dtype == torch.bool:
            self.branched_at = self.branched_at or quoted_caller()
        elif self.in_model and not tensor.is_floating_point():
            self.counted_at = self.counted_at or quoted_caller()

    def _is_worth_computing(self, output: Layout, on_gpu: bool, is_buffer: bool) -> bool:
        return super()._is_worth_computing(output, on_gpu, is_buffer) or not (on_gpu or _builds_module())

    def _track(self, tensor: torch.Tensor, known: Knowledge, on_gpu: bool) -> None:
        super()._track(tensor, known, on_gpu)
        if not on_gpu:  # a large data set must not use up the room for real masks and ids
            info = self._info(tensor)
            self._real_bytes, info.real_bytes = self._real_bytes - info.real_bytes, 0

    def _result(
        self,
        func: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        inputs: Any,
        known: Knowledge,
        on_gpu: bool,
    ) -> tuple[Any, Knowledge]:
        traits = traits_of(func)
        self.simulated_operators += on_gpu or known is Knowledge.UNKNOWN
        if known is not Knowledge.UNKNOWN:
            return super()._result(func, args, kwargs, inputs, known, on_gpu)
        if func is aten.equal.default:
            return False, known
        selects = func is aten.index.Tensor or func is aten.masked_select.default
        if selects and (func is not aten.index.Tensor or has_mask(args[1])):
            args = (args[0], tree_map_only(torch.Tensor, self._full_mask, args[1]))
            inputs = tensors_of(args)
        elif (traits.needs_values and not selects) or (
            not traits.written and all(tensor.numel() == 1 for tensor in inputs)
        ):
            args, kwargs = tree_map_only(torch.Tensor, self._guessed, (args, kwargs))
            inputs = tensors_of([args, *kwargs.values()])
            return super()._result(func, args, kwargs, inputs, Knowledge.GUESSED, on_gpu)
        result, known = super()._result(func, args, kwargs, inputs, known, on_gpu)
        most = _MAX_FILLED if traits.name in _FINDS_NON_FINITE else 1
        for tensor in tensors_of(result):
            if 0 < tensor.numel() <= most and not hasattr(tensor.untyped_storage(), "stepbench"):
                tensor.set_(_zeros(tensor.untyped_storage().nbytes()), 0, tensor.shape, tensor.stride())
                tensor.fill_(tensor.is_floating_point() or traits.name in _ONE)
                self._track(tensor, Knowledge.GUESSED, on_gpu)
        return result, known

    def _guessed(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor or, if its values are unknown, a real one that takes no GPU memory."""
        if self._info(tensor).values is not Knowledge.UNKNOWN:
            return tensor
        if tensor.dtype == torch.bool and tensor.numel() > 1:
            return self._full_mask(tensor)
        guess = _filled(tensor.shape, tensor.dtype, tensor.is_floating_point())
        self._info(guess).values = Knowledge.GUESSED
        return guess

    def _full_mask(self, index: torch.Tensor) -> torch.Tensor:
        if not has_mask([index]) or self._info(index).values is not Knowledge.UNKNOWN:
            return index
        if self.in_model:
            self.masked_at = self.masked_at or quoted_caller()
        return torch.ones((), dtype=index.dtype).expand(index.shape)


def _zeros(nbytes: int) -> torch.UntypedStorage:
    """Return real memory that takes no RAM until it is written."""
    return torch.from_numpy(np.zeros(nbytes or 16, np.uint8)).untyped_storage()


def _filled(shape: torch.Size, dtype: torch.dtype, with_ones: bool) -> torch.Tensor:
    tensor = (
        torch.empty(0, dtype=dtype).set_(_zeros(shape.numel() * dtype.itemsize))[: shape.numel()].view(shape)
    )
    return tensor.fill_(1) if with_ones and shape.numel() <= _MAX_FILLED else tensor


def _builds_module() -> bool:
    """Whether a module is being constructed or converted, so that a large new tensor is a parameter."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        is_candidate = frame.f_code.co_name in _MAKES_PARAMETERS
        if is_candidate and isinstance(frame.f_locals.get("self"), torch.nn.Module):
            return True
        frame = frame.f_back
    return False
