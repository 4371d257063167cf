"""Counting the samples and tokens of a step, from its loader's batches and its model's inputs."""

import functools
import inspect
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stepbench.compat.function_mode import DisableTorchFunction
from stepbench.compat.modules import uncompiled

_IDS, _MASK = "input_ids", "attention_mask"
_TOKEN_DTYPES = (torch.int64, torch.int32)
_MAX_DEPTH = 3


@dataclass(slots=True)
class CallInputs:
    """What one outermost call of a model was given."""

    callee: int
    shapes: dict[str, list[int]]
    rows: int | None = None  # if the first dimension is sure to be the batch
    positions: int | None = None  # of the token ids
    # How many of them the mask keeps. From a GPU, it arrives once the call's first kernels have run.
    real: Tensor | None = None


@dataclass(slots=True)
class Work:
    """The sums of one step."""

    loaded: int = 0  # samples, as loaders gave them
    rows: int = 0  # the same, as the model got them
    positions: int = 0
    tokens: int = 0
    has_mask: bool = False
    shapes: dict[str, list[int]] | None = None  # of the first call
    # Only the first callee counts. Others may see the same samples again, as a second network does.
    _callee: int | None = None

    def add_call(self, inputs: CallInputs) -> None:
        """Add a training call, once the GPU has reached its end."""
        if self._callee is None:
            self._callee, self.shapes = inputs.callee, inputs.shapes
        if inputs.callee == self._callee:
            self.rows += inputs.rows or 0
            self.positions += inputs.positions or 0
            self.tokens += (inputs.positions or 0) if inputs.real is None else int(inputs.real)
            self.has_mask |= inputs.real is not None

    def fields(self) -> dict[str, Any]:
        """The fields of a `StepReport`."""
        positions = self.positions if self.has_mask else None
        counts = {"loaded": self.loaded, "rows": self.rows, "tokens": self.tokens, "positions": positions}
        return {**counts, "shapes": self.shapes}


class InputReader:
    """Describes the inputs of models' calls, without waiting for the GPU."""

    def __init__(self) -> None:
        self._embeds = weakref.WeakKeyDictionary[nn.Module, bool]()

    def read(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CallInputs | None:
        """None if the call has no tensor among its arguments."""
        model = _unwrapped(module)
        with DisableTorchFunction():
            if not (named := _tensors_by_name(model, args, kwargs)):
                return None
            inputs = CallInputs(id(model), {name: list(tensor.shape) for name, tensor in named.items()})
            first = named[_IDS] if _IDS in named else next(iter(named.values()))
            if first.ndim == 2 and first.dtype in _TOKEN_DTYPES and self._has_embedding(model):
                inputs.positions = first.numel()
                if (mask := named.get(_MASK)) is not None and mask.shape == first.shape:
                    inputs.real = mask.count_nonzero().to("cpu", non_blocking=mask.is_cuda)
                is_packed = _MASK not in named and "position_ids" in named
                inputs.rows = len(first) if _IDS in named and not is_packed else None
            elif first.ndim >= 4 or (first.ndim == 2 and not isinstance(model, nn.RNNCellBase)):
                inputs.rows = len(first)  # with three dimensions, the first may be the sequence
        return inputs

    def _has_embedding(self, model: nn.Module) -> bool:
        if model not in self._embeds:
            self._embeds[model] = any(isinstance(part, nn.Embedding) for part in model.modules())
        return self._embeds[model]


def batch_size_of(loader: Any) -> int | None:
    """The samples in a full batch of a DataLoader, or None if its dataset makes the batches."""
    size = getattr(loader, "batch_size", None) or getattr(
        getattr(loader, "batch_sampler", None), "batch_size", None
    )
    return size if isinstance(size, int) else None


def samples_in(batch: object, full_size: int | None) -> int:
    """The samples in a loader's batch. A collator may have joined them into one row, or into one graph."""
    with DisableTorchFunction():
        rows = _first_rows(batch, _MAX_DEPTH)
    return rows if full_size is None or 1 < rows <= full_size else full_size


def _first_rows(value: object, depth: int) -> int:
    """The first dimension of the first tensor that has one, or 0."""
    if isinstance(value, Tensor):
        return value.shape[0] if value.ndim and not value.is_nested else 0
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    return next(filter(None, (_first_rows(item, depth - 1) for item in items)), 0) if depth else 0


def _unwrapped(module: nn.Module) -> nn.Module:
    inner = module.module if isinstance(module, nn.parallel.DistributedDataParallel) else uncompiled(module)
    return module if inner is module else _unwrapped(inner)


def _tensors_by_name(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
    """The call's plain tensors. A batch that is passed as one dict counts as its items."""
    names = _parameter_names(type(model))  # type: ignore[arg-type]
    given = {names[at] if at < len(names) else str(at): value for at, value in enumerate(args)} | {**kwargs}
    found: dict[str, Any] = {}
    for name, value in given.items():
        found |= (
            {str(key): item for key, item in value.items()} if isinstance(value, Mapping) else {name: value}
        )
    return {name: t for name, t in found.items() if type(t) is Tensor and t.ndim and not t.is_nested}


@functools.lru_cache(maxsize=256)
def _parameter_names(cls: Any) -> list[str]:
    try:
        parameters = list(inspect.signature(cls.forward).parameters.values())[1:]
    except (AttributeError, TypeError, ValueError):  # as for TorchScript
        return []
    return [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
