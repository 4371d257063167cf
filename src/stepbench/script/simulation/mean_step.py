"""Work out a script's mean step from a few of its updates, or say why those cannot stand for the rest.

Memory needs the largest batch, and time needs the typical ones (see `typical`). So once the largest has
settled, the script gets each typical batch once. A pass is known to have had one by its differing from the
largest's, however far ahead the script fetches. With n passes in an update, and p passes for each batch:

    step = sum over the typical passes of n / (p * COUNT) * pass
           + what is left of n * the mean pass on the largest batch
           + the mean of what an update runs before and after its passes

Something is left of n where a typical batch is like the largest. If all are, no further update has to run.
"""

import dataclasses
import math
import re
import statistics
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from stepbench.script.simulation.feed import Feed
from stepbench.script.simulation.typical import COUNT
from stepbench.script.simulation.updates import Pass, Segment, Stack, Update
from stepbench.simulator.device.guessing import GuessingSimulator
from stepbench.simulator.time.records import Phase
from stepbench.spec.sample_count import SampleCount

_MOST_BATCHES_PER_PASS = 1.6  # above 1, since a script may fetch ahead
_MOST_CALLS_WITHOUT_GRADIENTS = 4  # from one line, for each pass
_IDLE_UPDATES = 8
_MOST_STEADY = 8  # updates whose operators are kept
_TESTS_HEALTH = re.compile(r"isnan|isinf|isfinite|`assert ")  # the guess is then what a healthy run gets


class Step(NamedTuple):
    """The mean update."""

    phases: list[Phase]
    samples: float
    tokens: float
    padding: float | None
    error: float  # how far its batches may be from the mean ones, as a share


@dataclasses.dataclass
class MeanStep:
    """Collects the updates, and decides what the training loaders give and what is recorded."""

    seen: list[Update] = dataclasses.field(default_factory=list)  # until `is_done`
    steady: list[Update] = dataclasses.field(default_factory=list)  # had only the largest batches
    mixed: list[Update] = dataclasses.field(default_factory=list)  # came after those
    feeds: list[Feed] | None = None  # the training loaders, once they give their typical batches
    is_done: bool = False
    _guess: str | None = None  # how one has steered the training
    _changes_later: bool = False
    _fetched: int | None = None  # the batches so far, once the typical ones were all among them

    def add(self, update: Update, is_steady: bool) -> None:
        """Take an update that has ended. `is_steady` says that it had only the largest batches."""
        if self.is_done:
            self._check_later(update)
            return
        self.seen.append(update)
        if self.feeds is None:
            self.steady += [update] if is_steady and update.passes else []
            for earlier in self.steady[:-_MOST_STEADY]:
                self.steady.remove(earlier)
                for segment in earlier.segments():
                    segment.ops = []
            return
        self.mixed.append(update)
        if not self._batches(self.mixed[-_IDLE_UPDATES:]) and len(self.mixed) >= _IDLE_UPDATES:
            self.is_done = self._changes_later = True  # the script has gone on to other data
        elif not any(feed.to_give for feed in self.feeds):
            self._fetched = self._fetched or self._batches(self.seen)
            has_all = len(self._typical_passes()) >= self._expected_passes()
            self.is_done = has_all or _passes(self.seen) >= self._fetched * self._per_batch()

    def start(self, feeds: list[Feed], simulator: GuessingSimulator) -> None:
        """Have the training loaders give their typical batches, unless a guess has steered the training."""
        self.feeds, self._guess = feeds, _steering_guess(simulator)
        for feed in feeds if self.steady and not self._guess else ():
            feed.to_give = list(feed.typical.batches if feed.typical else ())
        self.is_done = not any(feed.to_give for feed in feeds)

    def is_largest(self, update: Update) -> bool:
        """Whether the update's last pass had the largest batch."""
        kinds = {one.kind for steady in self.steady for one in steady.passes}
        return not (self.mixed and update.passes) or update.passes[-1].kind in kinds

    def _check_later(self, update: Update) -> None:
        known = {one.kind for earlier in (*self.steady, *self.mixed) for one in earlier.passes}
        self._changes_later |= any(one.kind not in known for one in update.passes)

    def _passes_per_update(self) -> float:
        """An epoch's last update may have fewer passes than the others.

        One with typical batches may have more, since an epoch is extended until it has given them all.
        """
        if self.feeds:
            passes = [len(update.passes) for update in self.seen]
            return min(max(passes[1:]), max(passes[: len(passes) - len(self.mixed)]))
        return statistics.fmean(len(update.passes) for update in self.steady)

    def _per_batch(self) -> int:
        """The passes on each batch."""
        return max(1, round(_passes(self.seen) / (self._batches(self.seen) or math.inf)))

    def _batches(self, updates: list[Update]) -> int:
        """The batches that were fetched in these updates, from any one training loader."""
        return max((sum(update.batches[feed] for update in updates) for feed in self.feeds or ()), default=0)

    def batches_per_update(self) -> float:
        return self._passes_per_update() / self._per_batch()

    def _expected_passes(self) -> int:
        counts = [len(feed.typical.batches) for feed in self.feeds or () if feed.typical]
        return self._per_batch() * max(counts, default=0)

    def _typical_passes(self) -> list[Pass]:
        largest = {one.key for update in self.steady for one in update.passes}
        return [one for update in self.mixed for one in update.passes if one.key not in largest]

    def obstacles(self) -> Iterator[str]:
        """Yield the reasons why the recorded updates do not stand for the rest."""
        yield from filter(None, [self._guess])
        if not self.steady:
            yield "the script ended before its updates were steady. Let it train for longer."
            return
        for feed in self.feeds or ():
            if not feed.typical and feed.scan.varies:
                yield "the training data varies in size, and could not be read again for its typical batches."
        passes = [one for update in self.steady for one in update.passes]
        if not self.is_done:
            yield "the script ended before it had trained on its typical batches. Let it train for longer."
        elif len({str(one.work.shapes) for one in passes}) > len(
            {(one.trained, one.work.calls) for one in passes}
        ):
            cause = "although the loader's batch does not" if self.feeds else "and come from no DataLoader"
            yield f"the model's inputs vary in shape {cause}, so their mean is unknown."
        elif len(self._typical_passes()) > self._expected_passes():
            yield "the work on one batch differs from pass to pass."
        elif self.mixed and self._batches(self.seen[1:]) > _MOST_BATCHES_PER_PASS * _passes(self.seen[1:]):
            yield "each backward pass takes several batches of varying size."
        elif self._changes_later:
            yield "later updates have other inputs, or train other weights."
        stacks = Counter(part.stack for part in self.steady[-1].segments() if part.name == "forward")
        most = _MOST_CALLS_WITHOUT_GRADIENTS * len(self.steady[-1].passes)
        if any(stacks[stack] > most for stack in self._stacks_of_every_update()):
            yield "each update calls a model in a loop without gradients, as generation does."

    def _stacks_of_every_update(self) -> set[Stack]:
        def stacks(update: Update) -> set[Stack]:
            parts = (part for part in update.segments() if not (part.feed and part.feed.only_evaluates))
            return {part.stack for part in parts if part.stack}

        return set.intersection(*map(stacks, self.seen[1:]))

    def _weights(self) -> list[tuple[Update, float, list[tuple[Pass, float]]]]:
        """Return each update that counts, with its share of the mean, and how often each pass counts."""
        typical, count = self._typical_passes(), self._passes_per_update()
        each = count / (self._per_batch() * COUNT)
        left = max(count - each * len(typical), 0)
        steady_each = left / _passes(self.steady)
        found = [
            (update, left / count / len(self.steady), [(one, steady_each) for one in update.passes])
            for update in self.steady
            if left > 1e-9
        ]
        for update in self.mixed:
            if passes := [(one, each) for one in update.passes if any(one is other for other in typical)]:
                found.append((update, each * len(passes) / count, passes))
        return found

    def step(self) -> Step:
        """Return the mean update. Call it only if there are no obstacles."""
        usual, phases, sums = self._stacks_of_every_update(), list[Phase](), Counter[str]()

        def add(segments: list[Segment], repeats: float) -> None:
            counted = (part for part in segments if part.ops and (part.stack is None or part.stack in usual))
            phases.extend(Phase(part.name, part.ops, repeats) for part in counted)

        tokens = []
        for update, share, passes in self._weights():
            add(update.before, share)
            for one, repeats in _merged(passes):
                add(one.segments, repeats)
            add(update.after, share)
            for one, repeats in passes:
                work = one.work
                counts = {"rows": work.rows, "tokens": work.tokens, "positions": work.positions}
                sums.update({name: repeats * count for name, count in counts.items()})  # type: ignore[misc]
                sums["masks"] += work.has_mask
                tokens.append(work.tokens)
        errors = [feed.typical.error for feed in self.feeds or () if feed.typical]
        if not errors and sums["tokens"]:  # the batches that ran are all that is known
            errors.append(statistics.pstdev(tokens) / statistics.fmean(tokens) / math.sqrt(len(tokens)))
        padding = 1 - sums["tokens"] / sums["positions"] if sums["masks"] else None
        return Step(phases, self._samples(sums["rows"]), sums["tokens"], padding, max(errors, default=0))

    def _samples(self, rows: float) -> float:
        """Return the samples of a mean update that has so many rows."""
        count, all_rows = SampleCount(), 0
        updates = [update for update in self.seen[1:] if update.passes]
        for update in updates:
            own = sum(one.work.rows for one in update.passes)
            is_packed = any(one.work.is_packed for one in update.passes)
            count.add(0 if is_packed else sum(update.samples[feed] for feed in self.feeds or ()), own)
            all_rows += own
        return count.total() * (rows / all_rows if all_rows else 1 / len(updates))


def _steering_guess(simulator: GuessingSimulator) -> str | None:
    if line := simulator.counted_at or simulator.masked_at:
        return f"the work of {line} depends on the weights' values."
    if (line := simulator.branched_at) and not _TESTS_HEALTH.search(line):
        return f"{line} branches on the weights' values."
    return None


def _passes(updates: list[Update]) -> int:
    return sum(len(update.passes) for update in updates)


def _merged(passes: list[tuple[Pass, float]]) -> list[tuple[Pass, float]]:
    """Let one pass stand for those after it that are alike. An update's first adds to no gradients."""
    merged: dict[Hashable, tuple[Pass, float]] = {}
    for one, repeats in passes:
        key = one.key, sum(len(part.ops) for part in one.segments)
        first, before = merged.get(key, (one, 0.0))
        merged[key] = first, before + repeats
    return list(merged.values())
