"""Copies within a compiled graph, in forms that Inductor makes quicker kernels of than it would by itself."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepbench.fast import inductor


def cast_together(weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """In one launch, and without gradients.

    Only for a graph's inputs: Inductor can let one part of a foreach kernel read what another part writes.
    """
    targets = [weight.new_empty(weight.shape, dtype=dtype) for weight in weights]
    return torch.ops.aten._foreach_copy(targets, [weight.detach() for weight in weights])  # type: ignore[no-any-return]


def split(whole: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
    """Each part's gradient is written straight into its place.

    The `cat` that autograd would use computes every part's formula for every entry, under masks.
    """
    inductor.lower_as_concatenation(torch.ops.stepbench.join.default)
    return _Split.apply(whole, widths)  # type: ignore[no-any-return]


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
        return torch.split(whole, widths, -1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _join(list(gradients)), None


def _cat(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, -1).contiguous()


_join = torch.library.custom_op("stepbench::join", _cat, mutates_args=())
_join.register_fake(_cat)
