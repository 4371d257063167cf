"""Counting the samples and tokens of a step, from its loader's batches and its model's inputs."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from stepbench.compat.function_mode import DisableTorchFunction, in_functorch_transform
from stepbench.compat.modules import uncompiled

_IDS, _MASK, _POSITIONS = "input_ids", "attention_mask", "position_ids"
_IGNORED_LABEL = -100
_TOKEN_DTYPES = (torch.int64, torch.int32)
_MAX_DEPTH = 3
_SHORTEST_PADDING = 4  # text seldom repeats one token so often


@dataclass(slots=True)
class CallInputs:
    """What one outermost call of a model was given."""

    callee: int
    shapes: dict[str, list[int]]
    elements: int  # of the token ids, or else of the first tensor
    rows: int | None = None  # if the first dimension is sure to be the batch
    ids: tuple[int, int] | None = None  # the shape of the token ids
    # Gives each example's real length, or None. From a GPU, its tensors arrive with the call's first kernels.
    lengths: Callable[[], Any] | None = None
    is_packed: bool = False


@dataclass(slots=True)
class Work:
    """The sums of one step. `StepReport` describes them."""

    loaded: int = 0
    rows: int = 0
    positions: int = 0
    tokens: int = 0
    pairs: int = 0
    elements: int = 0
    calls: int = 0
    has_mask: bool = False
    is_packed: bool = False  # a loader's sample may then hold several examples, and those are what counts
    shapes: dict[str, list[int]] | None = None
    # Only the first callee counts. Others may see the same samples again, as a second network does.
    _callee: int | None = None

    def add_call(self, inputs: CallInputs) -> None:
        """Add a training call, once the GPU has reached its end."""
        self.calls += 1
        if self._callee is None:
            self._callee, self.shapes = inputs.callee, inputs.shapes
        if inputs.callee != self._callee:
            return
        self.elements += inputs.elements
        self.positions += inputs.elements if inputs.ids else 0
        if inputs.lengths and (lengths := inputs.lengths()) is not None:
            self.has_mask = True
            self.rows += len(lengths)
            self.is_packed |= inputs.is_packed and len(lengths) > (inputs.rows or 0)
            self.tokens += int(lengths.sum())
            self.pairs += int(lengths @ lengths)
        else:
            self.rows += inputs.rows or 0
            if inputs.ids:
                self.tokens += inputs.elements
                self.pairs += inputs.elements * inputs.ids[1]

    def fields(self) -> dict[str, Any]:
        """The fields of a `StepReport`."""
        return {
            "loaded": 0 if self.is_packed else self.loaded,
            "rows": self.rows,
            "tokens": self.tokens,
            "positions": self.positions if self.has_mask else None,
            "pairs": self.pairs,
            "elements": self.elements,
            "calls": self.calls,
            "shapes": self.shapes,
        }


class _Traits(NamedTuple):
    embeds: bool
    is_batch_first: bool  # no layer takes the sequence as its first dimension


class InputReader:
    """Describes the inputs of models' calls, without waiting for the GPU."""

    def __init__(self) -> None:
        self._traits: dict[int, tuple[weakref.ref[nn.Module], _Traits]] = {}  # a module may be unhashable

    def read(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CallInputs | None:
        """None if the call has no tensor among its arguments."""
        model = _unwrapped(module)
        with DisableTorchFunction():
            if not (named := _tensors_by_name(model, args, kwargs)):
                return None
            first, traits = named.get(_IDS, next(iter(named.values()))), self._traits_of(model)
            shapes = {name: list(tensor.shape) for name, tensor in named.items()}
            inputs = CallInputs(id(model), shapes, first.numel())
            if first.ndim == 2 and first.dtype in _TOKEN_DTYPES and traits.embeds:
                inputs.ids = first.shape[0], first.shape[1]
                alike = {name: t for name, t in named.items() if t.shape == first.shape and _is_readable(t)}
                inputs.lengths = _lengths(alike) if _MASK in alike or _MASK not in named else None
                inputs.is_packed = _MASK not in named
                is_batch_first = _IDS in named or traits.is_batch_first
                if not inputs.lengths and is_batch_first and _is_readable(first):
                    inputs.lengths = functools.partial(_lengths_by_runs, _on_host(first))
            if _IDS in named or first.ndim >= 4 or (first.ndim >= 2 and traits.is_batch_first):
                inputs.rows = len(first)
        return inputs

    def _traits_of(self, model: nn.Module) -> _Traits:
        key, known = id(model), self._traits
        if key not in known:
            parts = list(model.modules())
            embeds = any(isinstance(part, nn.Embedding) for part in parts)
            sequence_first = any(getattr(part, "batch_first", None) is False for part in parts)
            traits = _Traits(embeds, not (sequence_first or isinstance(model, nn.RNNCellBase)))
            known[key] = weakref.ref(model, lambda _: known.pop(key, None)), traits
        return known[key][1]


def _is_readable(tensor: Tensor) -> bool:
    """Whether its values can reach NumPy without a wait. Those within `vmap` cannot."""
    is_plain = tensor.layout == torch.strided and not (tensor.requires_grad or in_functorch_transform())
    return is_plain and (tensor.is_cpu or tensor.is_cuda)


def _lengths(named: Mapping[str, Tensor]) -> Callable[[], Any] | None:
    """Start copying what shows the examples' lengths to the host. Returns the function that reads them."""
    if _MASK in named:
        mask = _on_host(named[_MASK])
        return lambda: np.count_nonzero(mask, axis=1)
    if _POSITIONS in named:
        positions, labels = _on_host(named[_POSITIONS]), named.get("labels")
        return functools.partial(_packed_lengths, positions, None if labels is None else _on_host(labels))
    return None


def _lengths_by_runs(ids: Any) -> Any | None:
    """The rows' lengths without the run of one id that pads them, or None if no row has such a run.

    A model may get its mask under any name and in any form, or none at all.
    """
    for rows in (ids[:, ::-1], ids) if ids.size else ():  # padded on the right, or on the left
        runs = (rows != rows[:, :1]).argmax(axis=1)  # 0 for a row that has one id throughout
        if runs.max() >= _SHORTEST_PADDING:
            return rows.shape[1] - runs * (rows[:, 0] == rows[runs.argmax(), 0])
    return None


def _on_host(tensor: Tensor) -> Any:
    """A copy as an array, which has its values once the GPU gets there."""
    whole = tensor.bool() if tensor.is_floating_point() else tensor
    return whole.to("cpu", non_blocking=True, copy=True).numpy()


def _packed_lengths(positions: Any, labels: Any | None) -> Any:
    """The lengths of the examples in rows whose positions start again with each.

    What follows a row's last example with a label is padding, as with TRL's `pad_to_multiple_of`.
    """
    lengths = []
    for at, row in enumerate(positions):
        bounds = np.append(np.flatnonzero(np.append(True, row[1:] == 0)), len(row))
        if labels is not None and len(labeled := np.flatnonzero(labels[at] != _IGNORED_LABEL)):
            bounds = bounds[: np.searchsorted(bounds, labeled[-1], side="right") + 1]
        lengths.append(np.diff(bounds))
    return np.concatenate(lengths) if lengths else np.zeros(0, int)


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
    given = {names[at] if at < len(names) else str(at): value for at, value in enumerate(args)}
    found: dict[str, Any] = {}
    for name, value in (*given.items(), *kwargs.items()):
        if type(value) is Tensor:
            found[name] = value
        elif isinstance(value, Mapping):
            found |= {str(key): item for key, item in value.items()}
    return {name: t for name, t in found.items() if type(t) is Tensor and t.ndim and not t.is_nested}


@functools.lru_cache(maxsize=256)
def _parameter_names(cls: Any) -> list[str]:
    try:
        parameters = list(inspect.signature(cls.forward).parameters.values())[1:]
    except (AttributeError, TypeError, ValueError):  # as for TorchScript
        return []
    return [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
