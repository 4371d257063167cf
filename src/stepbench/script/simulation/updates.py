"""Record the operators of a script's updates, and the samples and tokens of each backward pass.

The operators are cut into segments at each call of a model, backward pass and optimizer step:

    segment   other     forward   backward   other    forward   backward   optimizer
    part of   the update, and its first pass | its second pass            | the update

A call without gradients may be a teacher's, which each step has, or an evaluation. A `state_dict()` may be
for a moving average, or for a checkpoint. So such a segment keeps the stack that it came from, and counts
only if every update has that stack.
"""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from stepbench.compat.pytree import tree_map_only
from stepbench.script.simulation import own_code
from stepbench.script.simulation.feed import Feed
from stepbench.script.timeline.work import InputReader, Work, batch_size_of, samples_in
from stepbench.simulator.context import SimulatedGpu
from stepbench.simulator.time.records import OpRecord, Phase

Stack = tuple[own_code.Line, ...]


@dataclasses.dataclass
class Segment:
    """The operators between two hooks."""

    name: str  # of its phase
    stack: Stack | None = None  # if it may be no part of the step
    feed: Feed | None = None  # that had given the latest batch
    ops: list[OpRecord] = dataclasses.field(default_factory=list)


class Pass(NamedTuple):
    """A backward pass, with all that ran since the pass or the update before it."""

    segments: list[Segment]
    work: Work
    trained: int  # the number of tensors that it gives gradients

    @property
    def kind(self) -> Hashable:
        """What tells passes apart even if their operators were not recorded."""
        return self.trained, str(self.work.shapes), self.work.calls

    @property
    def key(self) -> Hashable:
        """Passes with the same key take the same time."""
        flops = sum(op.flops for part in self.segments if part.name == "backward" for op in part.ops)
        return self.kind, self.work.tokens, flops


@dataclasses.dataclass
class Update:
    """An update's passes, and what ran before the first and after the last."""

    before: list[Segment] = dataclasses.field(default_factory=list)
    passes: list[Pass] = dataclasses.field(default_factory=list)
    after: list[Segment] = dataclasses.field(default_factory=list)
    batches: Counter[Feed] = dataclasses.field(default_factory=Counter)  # that were fetched
    samples: Counter[Feed] = dataclasses.field(default_factory=Counter)  # in those

    def segments(self) -> Iterator[Segment]:
        yield from self.before
        for one in self.passes:
            yield from one.segments
        yield from self.after


class Updates:
    """Gets the session's events, and gives an `Update` at the end of each."""

    def __init__(self, gpu: SimulatedGpu, phases: list[Phase]) -> None:
        """`phases` is the list of a running `op_trace.recording()`."""
        self._simulator, self._trace, self._phases = gpu.simulator, gpu.simulator.op_trace, phases
        self._compiler = gpu.compiler
        self._trace.is_recording = False
        self.records = False
        self.feed: Feed | None = None
        self._reader, self._work = InputReader(), Work()
        self._update, self._segments = Update(), [Segment("other")]

    def record(self, records: bool) -> None:
        """Say whether operators are kept from now on. The memory of compiled code needs them all."""
        self.records, self._trace.is_recording = records, records or self._compiler.may_compile

    def begin(self, name: str, may_be_occasional: bool = False) -> None:
        """End the running segment, and begin one of the phase `name`."""
        self._trace.end_phase(name)
        self._segments[-1].ops += self._phases.pop().ops
        stack = tuple(own_code.stack()) if may_be_occasional else None
        self._segments.append(Segment(name, stack, self.feed))
        is_timed = self.records and not (stack and self.feed and self.feed.only_evaluates)
        self._trace.is_recording = is_timed or self._compiler.may_compile

    def note_batch(self, feed: Feed, batch: Any) -> None:
        is_other_loader, self.feed = feed is not self.feed, feed
        self._update.batches[feed] += 1
        with self._simulator.paused():
            self._update.samples[feed] += samples_in(batch, batch_size_of(feed.loader))
        if is_other_loader:
            self.begin("other", may_be_occasional=not feed.trains)

    def note_training_call(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Begin a forward pass, and count its inputs as `watch` does."""
        self.begin("forward")
        with self._simulator.paused():
            args, kwargs = tree_map_only(torch.Tensor, self._readable, _plain((args, kwargs)))
            if inputs := self._reader.read(model, args, kwargs):
                self._work.add_call(inputs)

    def _readable(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor or, if its values are unknown, one that is seen to have none."""
        if type(tensor) is not torch.Tensor or tensor.is_nested or self._simulator.is_known(tensor):
            return tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    def note_state_dict(self) -> None:
        if self._segments[-1].name == "other":
            self.begin("other", may_be_occasional=True)

    def end_backward(self, trained: int) -> None:
        self.begin("other")
        *done, running = self._segments
        if not self._update.passes:
            first = next(at for at, part in enumerate(done) if part.name in ("forward", "backward"))
            self._update.before, done = done[:first], done[first:]
        self._update.passes.append(Pass(done, self._work, trained))
        self._segments, self._work = [running], Work()

    def end_step(self) -> None:
        """End an optimizer's step. Clipping and all else since the backward pass counts as part of it."""
        if self._segments[-1].name == "other":
            self._segments[-1].name = "optimizer"
            self.begin("other")

    def end_update(self) -> Update:
        """Return the update that has ended. A pass that has begun belongs to the next."""
        update, self._update = self._update, Update()
        if self._segments[-1].name == "other":
            update.after, self._segments = self._segments[:-1], self._segments[-1:]
        return update


def _plain(value: Any) -> Any:
    """Turn each mapping into a dict, since a tree's leaves do not include those of a `BatchEncoding`."""
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return {key: _plain(item) for key, item in value.items()} if isinstance(value, Mapping) else value
