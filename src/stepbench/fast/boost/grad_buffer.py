"""One reused buffer for the `.grad` tensors that a graph's replay hands to a script.

A small model's step waits for the CPU, which then spends much of its time on hundreds of gradients: it
allocates each, takes each one's norm to clip, and frees each. In one buffer they are allocated once, and
their norm is one kernel. The buffer is reused only if the script holds none of the earlier gradients.
"""

import itertools
import operator
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from stepbench.base.numbers import round_up
from stepbench.compat.tensors import count_references, count_storage_references
from stepbench.fast.accumulation import add_to_grads
from stepbench.fast.ops import tables
from stepbench.fast.ops.gradients import GradsByParam

_MAX_BYTES = 2**30  # it outlives `zero_grad`, and with more gradients the CPU is not the limit
_ALIGNMENT = 64  # in elements
_grad_of = operator.attrgetter("grad")


class GradBuffer:
    """Adds a graph's gradients to `.grad`, and clips them while they are the buffer's."""

    def __init__(self) -> None:
        self._is_given_up = False
        self.release()

    def release(self) -> None:
        """Let go of the memory. Gradients that are in use stay valid."""
        self._params: list[Tensor] = []
        self._layouts: list[object] = []
        self._grads: list[Tensor] = []  # they share the storage of `_flat`, but are no views of it
        self._addresses: list[int] = []
        self._unshared: tuple[int, ...] = ()  # the `_references` of gradients that nothing else holds
        self._flat = torch.empty(0, device="cpu")
        self._order: list[int] = []  # of the gradients, as the script last passed them to be clipped

    def add(self, gradients: GradsByParam) -> None:
        """Add gradients that are valid only until the next replay."""
        params, values = list(gradients), list(gradients.values())
        current = list(map(_grad_of, params))
        if params and _are_same(params, self._params) and _are_same(current, self._grads):
            torch._foreach_add_(self._grads, values)
        elif all(map(operator.is_, current, itertools.repeat(None))) and self._prepare(params):
            torch._foreach_copy_(self._grads, values)
            for param, grad in zip(params, self._grads, strict=True):
                param.grad = grad
        else:
            add_to_grads(gradients, borrowed=True)

    def clip(self, params: Sequence[Tensor], max_norm: float) -> Tensor | None:
        """Do as `clip_grad_norm_` does. None, with nothing done, unless the gradients are the buffer's."""
        grads = [grad for grad in map(_grad_of, params) if grad is not None]
        if not grads or len(grads) != len(self._grads):
            return None
        if not _are_same(grads, list(map(self._grads.__getitem__, self._order))):
            positions = {id(grad): at for at, grad in enumerate(self._grads)}
            if positions.keys() != set(map(id, grads)):
                return None
            self._order = [positions[id(grad)] for grad in grads]
        if self._addresses != list(map(Tensor.data_ptr, self._grads)):  # as after `grad.data = ...`
            return None
        norm: Tensor = torch.linalg.vector_norm(self._flat)
        # Not `_flat` itself: a factor of NaN would stay in the zeros between the gradients.
        torch._foreach_mul_(self._grads, (max_norm / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def _prepare(self, params: list[Tensor]) -> bool:
        """Whether there is now a free buffer for these parameters."""
        if self._grads and self._references() != self._unshared:
            # The script may keep a gradient in every step, and each would keep a whole buffer alive.
            self._is_given_up = True
            self.release()
        if self._grads and _are_same(params, self._params) and self._layouts == tables.layouts(params):
            return True
        self.release()
        if self._is_given_up or len({(param.dtype, param.device) for param in params}) != 1:
            return False
        starts = [0, *itertools.accumulate(round_up(param.numel(), _ALIGNMENT) for param in params)]
        if starts[-1] * params[0].itemsize > _MAX_BYTES or not all(map(tables.is_usual, params)):
            return False
        self._params, self._layouts = params, tables.layouts(params)
        self._flat = params[0].new_zeros(starts[-1])
        self._grads = [
            param.new_empty(0).set_(self._flat.untyped_storage(), start, param.shape, param.stride())
            for param, start in zip(params, starts, strict=False)
        ]
        self._addresses = list(map(Tensor.data_ptr, self._grads))
        self._unshared = self._references()
        return True

    def _references(self) -> tuple[int, ...]:
        """The references to the gradients from Python and C++, those to the storage, and how many moved."""
        counts = (sum(map(count, self._grads)) for count in (sys.getrefcount, count_references))
        moved = sum(map(operator.ne, map(Tensor.data_ptr, self._grads), self._addresses))
        return *counts, count_storage_references(self._flat), moved


def _are_same(some: Sequence[object], others: Sequence[object]) -> bool:
    return len(some) == len(others) and all(map(operator.is_, some, others))
