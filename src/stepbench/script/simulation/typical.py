"""Sample a loader's own batches, and choose a few whose mean is the sample's.

A step's time follows its mean batch, with the padding that the loader's sampler and collator give it. Four
random batches would miss that mean by 10% or more, so they are chosen:

1. Draw random batches until their mean sizes are known to 0.5%, or the time is up.
2. Sort them by their elements into four equal parts. A small batch may be bound by launches, and a large one
   by the GPU, so each part gives one batch.
3. Exchange one batch at a time for another of its part, while that brings their mean sizes nearer to the
   sample's.
"""

import contextlib
import copy
import dataclasses
import itertools
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from stepbench.script.simulation.scan import ITERATE, measuring_loader
from stepbench.script.simulation.sizes import Size, fields_of, size_of

COUNT = 4
_STANDARD_ERROR = 0.005
_FEWEST_RAGGED = 128  # batches, before their standard error is trusted
_MOST_BATCHES, _MOST_KEPT_ELEMENTS = 8192, 2**26
_FEWEST_KEPT, _FIRST = 16, 64
_SAME = 0.005  # sizes within this share count as equal
_EXCHANGES = 8
# How much a miss counts. The rows give the samples in a step, and pairs of tokens only a part of its time.
_WEIGHTS = {"rows": 10, "pairs": 0.5}

Sizes = Counter[tuple[str, str]]  # by field and measure


@dataclasses.dataclass
class Typical:
    """What a sample of a loader's batches showed."""

    batches: list[Any]  # of the COUNT typical ones, those that differ from the largest
    first: list[Any]  # the first that were drawn
    sampled: int
    error: float  # how far their mean sizes may be from the loader's, as a share
    load_s: float | None  # from one batch to the next on this machine, with the loader's workers
    is_cut_short: bool  # whether the time was up, so that more would give a better sample


def _sizes(batch: Any) -> Sizes:
    """Measure what a batch's time and its samples and real tokens follow from."""
    sizes, fields = Sizes(), list(fields_of(batch))
    is_text = size_of(batch, reads_values=False).is_text
    for name, field in fields:
        if isinstance(field, str):  # the script will pad them to the longest
            sizes[name, "elements"] += len(field) if is_text else 0
            sizes[name, "longest"] = max(sizes[name, "longest"], len(field) if is_text else 0)
            continue
        sizes[name, "elements"] += math.prod(field.shape)
        sizes[name, "rows"] += math.prod(field.shape[:1])
        if isinstance(field, torch.Tensor) and field.ndim == 2 and not field.is_floating_point():
            sizes[name, "pairs"] += field.numel() * field.shape[1]
            sizes[name, "filled"] += int((field > 0).sum())
            if field.numel() and field.max() > 1:  # token ids, whose padding is a run of any one id
                sizes[name, "changes"] += int((field[:, 1:] != field[:, :-1]).sum())
    return sizes


class _Measure:
    """The sample's collator. It runs in the loader's workers, and times each from one batch to its next."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate, self._since = collate, math.nan

    def __call__(self, fetched: Any) -> tuple[Any, Sizes, float]:
        batch = self._collate(fetched)
        seconds, sizes = time.perf_counter() - self._since, _sizes(batch)
        self._since = time.perf_counter()
        return batch, sizes, seconds


def _random_indices(loader: Any, deadline: float) -> list[Any] | None:
    """Return the sampler's batches in a random order, from as many epochs as fill the sample."""
    if isinstance(loader.dataset, data.IterableDataset):
        return None
    sampler, found = loader.sampler if loader.batch_sampler is None else loader.batch_sampler, list[Any]()
    while len(found) < _MOST_BATCHES:
        epoch: list[Any] = []
        for indices in sampler:
            epoch.append(copy.copy(indices))
            if time.monotonic() > deadline and len(epoch) >= _FEWEST_RAGGED:
                break
        is_repeat = epoch == found and bool(found)
        found += [] if is_repeat else epoch
        if is_repeat or not epoch or time.monotonic() > deadline:
            break
    return random.Random(0).sample(found, min(len(found), _MOST_BATCHES))


def _keys(measured: list[Sizes]) -> list[tuple[str, str]]:
    return list(dict.fromkeys(key for sizes in measured for key in +sizes))


def _table(measured: list[Sizes]) -> np.ndarray:
    """Return the sizes as [batches, measures], each as a multiple of its mean."""
    keys = _keys(measured)
    table = np.array([[sizes[key] for key in keys] or [1] for sizes in measured], float)
    return table / table.mean(0)  # type: ignore[no-any-return]


def _standard_error(measured: list[Sizes]) -> float:
    """That of the least certain mean. Pairs of tokens are left out, since they take only part of the time."""
    linear = [Sizes({key: n for key, n in sizes.items() if key[1] != "pairs"}) for sizes in measured]
    return float(_table(linear).std(0).max() / math.sqrt(len(measured)))


def _draws(loader: Any, indices: list[Any] | None, deadline: float) -> Iterator[tuple[Any, Sizes, float]]:
    """Yield batches with their sizes and seconds, until their mean is known or the time is up."""
    measured, due = list[Sizes](), 2 * (loader.num_workers + COUNT)
    batches = ITERATE(measuring_loader(loader, indices, _Measure(loader.collate_fn)))
    for drawn in itertools.islice(batches, _MOST_BATCHES):
        yield drawn
        measured.append(drawn[1])
        if time.monotonic() > deadline and len(measured) >= COUNT:
            return
        if len(measured) >= due:
            error, due = _standard_error(measured), max(_FEWEST_RAGGED, due * 3 // 2)
            is_dense = not error and all(measure in ("elements", "rows") for _, measure in drawn[1])
            # A stream's first batches are no random sample, so it is read on.
            is_known = error < _STANDARD_ERROR and (indices is not None or error < _STANDARD_ERROR / 10)
            if is_dense or (is_known and len(measured) >= _FEWEST_RAGGED):
                return


def _choose(table: np.ndarray, elements: list[int]) -> list[int]:
    """Return the rows of the table, one of each part, whose mean is nearest to 0."""
    order = np.repeat(np.argsort(elements, kind="stable"), COUNT if len(table) < _FEWEST_KEPT else 1)
    parts = np.array_split(order, COUNT)
    chosen = [int(part[np.square(table[part] - table[part].mean(0)).sum(1).argmin()]) for part in parts]
    for at in list(reversed(range(COUNT))) * _EXCHANGES:
        others = table[chosen].sum(0) - table[chosen[at]]
        misses = np.square((others + table[parts[at]]) / COUNT).sum(1)
        chosen[at] = int(parts[at][misses.argmin()])
    return chosen


def _is_like(sizes: Sizes, other: Sizes) -> bool:
    return all(math.isclose(sizes[key], other[key], rel_tol=_SAME) for key in sizes | other)


def sample(loader: Any, largest: Any, seconds: float) -> Typical | None:
    """Sample the loader for up to `seconds`. Return None if it gives nothing, as a used-up stream does."""
    began = time.monotonic()
    indices = _random_indices(loader, began + seconds / 4)
    kept, measured, load_s, room = list[tuple[Size, Any]](), list[Sizes](), [], _MOST_KEPT_ELEMENTS
    for batch, sizes, interval in _draws(loader, indices, began + seconds):
        measured.append(sizes)
        load_s += [] if math.isnan(interval) else [interval]
        if room > 0 or len(kept) < _FEWEST_KEPT:
            # A worker's batch holds file descriptors open.
            kept.append((size_of(batch, False), copy.deepcopy(batch) if loader.num_workers else batch))
            room -= kept[-1][0].elements
    if not measured:
        return None
    is_cut_short, table = time.monotonic() > began + seconds, _table(measured)
    weights = [_WEIGHTS.get(measure, 1) for _, measure in _keys(measured)] or [1]
    chosen = _choose((table[: len(kept)] - 1) * weights, [size.elements for size, _ in kept])
    is_whole = indices is not None and len(measured) == len(indices) < _MOST_BATCHES
    with contextlib.suppress(TypeError):
        is_whole |= indices is None and len(measured) == len(loader)
    miss = float(np.median(np.abs(table[chosen].mean(0) - 1)))
    of_largest = _sizes(largest)
    return Typical(
        batches=[kept[at][1] for at in chosen if not _is_like(measured[at], of_largest)],
        first=[batch for _, batch in kept[:_FIRST]],
        sampled=len(measured),
        error=math.hypot(miss, 0 if is_whole else _standard_error(measured)),
        load_s=sum(load_s) / len(load_s) / max(loader.num_workers, 1) if load_s else None,
        is_cut_short=is_cut_short,
    )
