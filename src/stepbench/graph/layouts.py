"""The strides that a kernel really gives its results.

A fake kernel may guess them wrongly where a tensor is not contiguous. The graph's views would then fail, its
random draws would land on other entries than in eager, and a fused update would pair the wrong entries.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from stepbench.graph import operators
from stepbench.graph.program import Op, signature

aten = torch.ops.aten

_ALWAYS_CONTIGUOUS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
_MOST_BYTES = {"cpu": 2**28, "cuda": 2**32}  # tracing must work for a step that does not fit


def strides(tensor: Tensor) -> list[int]:
    """Those that matter."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def dense_strides(tensor: Tensor) -> list[int]:
    return strides(torch.empty_like(tensor, device="meta"))


def span(tensor: Tensor) -> int:
    """The entries of memory from its first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def laid_out_like(example: Tensor) -> tuple[Tensor, Tensor]:
    """A real tensor, and its memory to fill."""
    flat = torch.empty(span(example), dtype=example.dtype, device=example.device)
    return flat.as_strided(example.shape, example.stride()), flat


class Layouts:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._real: dict[object, list[tuple[torch.Size, tuple[int, ...]]] | None] = {}
        self.all_confirmed = True

    def correct(self, op: Op, results: Sequence[Tensor]) -> None:
        """Restride the fake results in place."""
        if not self._is_in_doubt(op, results):
            return
        if (key := signature(op)) not in self._real:
            self._real[key] = self._probe(op, results)
        real = self._real[key]
        if real is None or len(real) != len(results):
            self.all_confirmed = False
            return
        for fake, (shape, stride) in zip(results, real, strict=True):
            if shape == fake.shape and stride != fake.stride():
                with fake.fake_mode:  # type: ignore[attr-defined]
                    if span(fake) == span(torch.empty_strided(shape, stride, device="meta")):
                        fake.as_strided_(shape, stride)

    @staticmethod
    def _is_in_doubt(op: Op, results: Sequence[Tensor]) -> bool:
        func = op.func
        if func.namespace != "aten" or func.is_view or func._schema.is_mutable:
            return False
        if func.overloadpacket in _ALWAYS_CONTIGUOUS:
            return False
        tensors = [*results, *(value.example for value in op.inputs)]
        has_choice = any(one.is_floating_point() and len(strides(one)) > 1 for one in results)
        return has_choice and not all(one.is_contiguous() for one in tensors)

    def _probe(self, op: Op, results: Sequence[Tensor]) -> list[tuple[torch.Size, tuple[int, ...]]] | None:
        examples = [value.example for value in op.inputs]
        if sum(span(one) * one.itemsize for one in (*examples, *results)) > _MOST_BYTES[self._device.type]:
            return None
        generators = [operators.generator_of(one) for one in (torch.device("cpu"), self._device)]
        states = [generator.get_state() for generator in generators]
        try:
            args, kwargs = op.filled(list(map(_harmless, examples)))
            with torch.enable_grad():
                real = tree_leaves(op.func(*args, **kwargs))
        except (RuntimeError, IndexError, ValueError):
            return None
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
        return [(one.shape, one.stride()) for one in real if isinstance(one, Tensor)]


def _harmless(example: Tensor) -> Any:
    """Valid as an index, or as a probability."""
    tensor, flat = laid_out_like(example)
    flat.fill_(0.5 if example.is_floating_point() else 0)
    return tensor
