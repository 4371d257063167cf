"""Give the script a loader's largest batches in place of its own, and end passes that show nothing new.

Until the first update, and again at the end, the script gets the largest batch. In between it gets each other
candidate twice in a row. So each one meets the optimizer's state, the gradients of an earlier micro-batch,
and the outputs that the script keeps from the batch before. After that it gets a few typical batches, for the
time.
"""

import contextlib
import copy
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from stepbench.script.simulation.scan import ITERATE, Scan, scan
from stepbench.script.simulation.typical import Typical, sample
from stepbench.script.timeline.work import batch_size_of
from stepbench.simulator.device.guessing import GuessingSimulator

_SETTLING = 4  # evaluation batches after the candidates, which show whether results pile up on the GPU
_NOTABLE_SHARE = 0.001  # of the peak
_SAMPLE_SHARE = 0.25  # of the scan's time, that the sample of typical batches may take on top


@dataclasses.dataclass
class Progress:
    """How far the script has come. The session writes it, and the loaders read it."""

    has_model: bool = False  # until then, loaders give their own batches
    updates: int = 0
    training_calls: int = 0  # calls of a model with gradients on
    inference_calls: int = 0
    ends_epochs: bool = False  # training passes end after one batch, to reach what follows them
    has_cut_epoch: bool = False
    has_peak: bool = False  # the memory is known, so that the script runs on only to be timed


class Feed:
    """The scan of one loader, and what the script has got of it."""

    def __init__(self, loader: Any, seconds: float, simulator: GuessingSimulator, progress: Progress) -> None:
        self.loader, self.seconds, self.simulator, self.progress = loader, seconds, simulator, progress
        self.is_used = self.trains = self.evaluates = False
        self.unsimulated_bytes = 0  # what evaluation would have kept of the batches that it did not get
        self._steady_batches = 0  # given since the first update
        self.latest: Progress | None = None  # as of the latest batch
        self.to_give: list[Any] = []  # typical batches, in place of the largest

    @functools.cached_property
    def scan(self) -> Scan:
        with self.simulator.op_trace.paused():
            return scan(self.loader, self.seconds, self.simulator)

    @functools.cached_property
    def typical(self) -> Typical | None:
        """None if the data is on the GPU, or cannot be read again."""
        if not (self.scan.is_real and self.scan.batches):
            return None
        with self.simulator.paused():
            return sample(self.loader, self.scan.batches[0].content, _SAMPLE_SHARE * self.seconds)

    @property
    def only_evaluates(self) -> bool:
        return self.evaluates and not self.trains

    @property
    def largest(self) -> int:
        """The elements of its largest batch."""
        return max((batch.size.elements for batch in self.scan.batches), default=0)

    @property
    def is_covered(self) -> bool:
        """Whether the script has got every candidate since its first update, and has used them."""
        others = len(self.scan.batches) - 1
        return not others or self._steady_batches > 2 * others + 1  # a framework may fetch one ahead

    @property
    def _fullest(self) -> int:
        """The index of the largest candidate among those with the most rows."""
        sizes = [batch.size for batch in self.scan.batches]
        return max(range(len(sizes)), key=lambda index: (sizes[index].rows, sizes[index].rank))

    def length(self) -> float:
        with contextlib.suppress(TypeError):
            return len(self.loader)
        return self.scan.count if self.scan.is_complete else float("inf")

    def _batch(self, index: int) -> Any:
        batches = self.scan.batches
        with self.simulator.op_trace.paused():
            return copy.deepcopy(batches[index if index < len(batches) else 0].content)

    def one_pass(self) -> Iterator[Any]:
        progress, given = self.progress, 0
        if not progress.has_model:  # as when the script computes the data's mean
            for batch in ITERATE(self.loader):
                yield batch
                given += 1
                if progress.has_model:
                    break
            else:
                return
        if latest := self.latest:  # the script may take one batch of each pass, with `next(iter(loader))`
            is_trained_on = progress.training_calls > latest.training_calls
            self.trains |= is_trained_on and progress.inference_calls == latest.inference_calls
        length = self.length() if self.scan.batches else 0
        training_before, inference_before = progress.training_calls, progress.inference_calls
        kept: list[int] = []  # the live bytes before each batch of an evaluation
        started, in_order = time.monotonic(), 0
        while given < length or (self.to_give and progress.has_peak):
            if progress.training_calls > training_before:
                self.trains = True
                if progress.ends_epochs:
                    progress.has_cut_epoch = True
                    return
            elif progress.inference_calls > inference_before:
                self.evaluates, inference_before = True, progress.inference_calls
                kept.append(self.simulator.alloc_trace.live_bytes)
                if self._has_evaluated_enough(kept, length - given, time.monotonic() - started):
                    length = given + 1
            if self.trains:
                self._steady_batches += progress.updates > 0
                index = (self._steady_batches + 1) // 2
            elif in_order < len(self.scan.batches):
                index, in_order = in_order, in_order + 1
            else:  # results pile up by the row, and the largest batch may be a short last one
                index = self._fullest if kept and given + 1 < length else 0
            given, self.latest = given + 1, dataclasses.replace(progress)
            # What the script keeps of an epoch's last batch is there while it evaluates.
            is_typical = self.to_give and (given < length or progress.has_peak)
            yield self.to_give.pop() if is_typical else self._batch(index)
        self.trains |= progress.training_calls > training_before
        self.evaluates |= (
            progress.training_calls == training_before and progress.inference_calls > inference_before
        )

    def _has_evaluated_enough(self, kept: list[int], left: float, seconds: float) -> bool:
        """A pass goes on while its results pile up on the GPU, as Trainer's logits do, and time remains."""
        if len(kept) < len(self.scan.batches) + _SETTLING:
            return False
        recent = kept[len(self.scan.batches) + 1 :]
        half = len(recent) // 2
        growth = (max(recent[half:]) - max(recent[:half])) / (len(recent) - half)
        to_come = growth * (self.scan.count if left == float("inf") else left)
        if to_come <= _NOTABLE_SHARE * self.simulator.alloc_trace.peak_bytes:
            return True
        if seconds > self.seconds:
            self.unsimulated_bytes = max(self.unsimulated_bytes, round(to_come))
        return seconds > self.seconds


class Batches:
    """The iterator of one pass, which has a length as a DataLoader's iterator has."""

    def __init__(self, feed: Feed, on_batch: Callable[[Feed, Any], None]) -> None:
        self._feed, self._batches, self._on_batch = feed, feed.one_pass(), on_batch

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        self._on_batch(self._feed, batch := next(self._batches))
        return batch

    def __len__(self) -> int:
        return len(self._feed.loader)


def rows_of(loader: Any) -> int:
    """Return the loader's batch size, or 1 if its dataset makes the batches."""
    return batch_size_of(loader) or 1
