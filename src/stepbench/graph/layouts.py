"""The strides that a kernel really gives its results.

A fake kernel may guess them wrongly where a tensor is not contiguous. The graph's views would then fail, its
random draws would land on other entries than in eager, and a fused update would pair the wrong entries.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from stepbench.graph import operators
from stepbench.graph.program import Op, Path, signature, strides, tensors_by_path
from stepbench.workloads.trees import map_tensors

aten = torch.ops.aten

_ALWAYS_CONTIGUOUS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
_MOST_BYTES = {"cpu": 2**28, "cuda": 2**32}  # tracing must work for a step that does not fit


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


def blanks_like(tree: Any, device: torch.device) -> Any:
    return map_tensors(lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device), tree)


class Layouts:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._real: dict[object, Any] = {}
        self.all_confirmed = True

    def correct(self, op: Op, results: dict[Path, Tensor]) -> None:
        """Restride the fake results in place."""
        if not _is_in_doubt(op, results.values()):
            return
        found = self.real_result(op, results.values())
        self.all_confirmed &= found is not None
        for path, real in tensors_by_path(found).items():
            fake: Any = results.get(path, real)
            if (real.shape, span(real)) == (fake.shape, span(fake)) and real.stride() != fake.stride():
                with fake.fake_mode:
                    fake.as_strided_(real.shape, real.stride())

    def real_result(self, op: Op, results: Collection[Tensor] = ()) -> Any:
        """With meta tensors in it. None if the kernel cannot be asked."""
        if (key := signature(op)) not in self._real:
            self._real[key] = self._probe(op, results)
        return self._real[key]

    def _probe(self, op: Op, results: Collection[Tensor]) -> Any:
        examples = [value.example for value in op.inputs]
        if sum(span(one) * one.itemsize for one in (*examples, *results)) > _MOST_BYTES[self._device.type]:
            return None
        # Attention's seeds are on the host, whatever their fakes say, and are read there unchecked.
        if any(one.is_cuda and not one.dim() and not one.is_floating_point() for one in examples):
            return None
        # A recurrent layer's fake workspace is empty, and its backward kernel would crash on that.
        if any(one.dtype == torch.uint8 and not one.numel() for one in examples):
            return None
        generators = [operators.generator_of(one) for one in (torch.device("cpu"), self._device)]
        states = [generator.get_state() for generator in generators]
        try:
            args, kwargs = op.filled(list(map(_harmless, examples)))
            with torch.enable_grad():
                real = op.func(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError):
            return None
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
        return blanks_like(real, torch.device("meta"))


def is_plain(op: Op) -> bool:
    """One of torch's own, whose results are all new."""
    return bool(op.func.namespace == "aten" and not op.func.is_view and not op.func._schema.is_mutable)


def _is_in_doubt(op: Op, results: Collection[Tensor]) -> bool:
    if not is_plain(op) or op.func.overloadpacket in _ALWAYS_CONTIGUOUS:
        return False
    tensors = [*results, *(value.example for value in op.inputs)]
    has_choice = any(one.is_floating_point() and len(strides(one)) > 1 for one in results)
    return has_choice and not all(one.is_contiguous() for one in tensors)


def _harmless(example: Tensor) -> Tensor:
    """Valid as an index, or as a probability."""
    tensor, flat = laid_out_like(example)
    flat.fill_(0.5 if example.is_floating_point() else 0)
    return tensor
