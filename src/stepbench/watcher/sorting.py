"""Which calls and batches were training, and which evaluation. docs/watch.md states the rules."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from stepbench.watcher.segments import Phase, Segment

_Habit = tuple[int, bool]  # a callee, and whether a training batch was in hand


class Sorter:
    """Gives segments their phase. It remembers the step before this one, and no more."""

    def __init__(self) -> None:
        self._modes: dict[int, bool | None] = {}  # of the callees that were trained
        self._loaders: set[int] = set()  # that fed training
        self._habits: set[_Habit] | None = None  # the calls without gradients
        self._new_modes: dict[int, bool | None] = {}
        self._new_loaders: set[int] = set()
        self._new_habits: set[_Habit] = set()
        self._read_before: set[int] = set()

    def end_step(self) -> None:
        self._modes, self._habits = self._new_modes, self._new_habits
        self._loaders = self._new_loaders or self._loaders
        self._new_modes, self._new_loaders, self._new_habits = {}, set(), set()

    def sort_before_backward(self, segments: Sequence[Segment]) -> None:
        if self._sort_the_usual(segments, most_calls=1):
            return
        calls = _calls_with_batches(segments)
        before_a_batch = self._sort_calls_with_gradients(segments, calls)
        in_forward = False
        for call, batch in calls.items():
            if not call.grad:
                call.phase = self._without_gradients(call, batch, call in before_a_batch, in_forward)
            elif call.phase == "forward":
                in_forward = True
                self._new_modes.update(dict.fromkeys(call.callees, call.training))
        self._sort_the_rest(segments)

    def sort_without_backward(self, segments: Sequence[Segment], with_gradients: Phase) -> None:
        if self._sort_the_usual(segments, most_calls=0):
            return
        for call in segments:
            if call.kind == "call":
                evaluates = not call.grad or self._left_train_mode(call)
                call.phase = "evaluation" if evaluates else with_gradients
        self._sort_the_rest(segments)

    def _sort_the_usual(self, segments: Sequence[Segment], most_calls: int) -> bool:
        """A shortcut for nearly every step: known loaders, and a lone call with gradients."""
        for segment in segments:
            if segment.kind == "call":
                if not (segment.grad and most_calls):
                    return False
                most_calls -= 1
            elif segment.kind == "data" and segment.source not in self._loaders:
                return False
        for segment in segments:
            if segment.kind == "call":
                segment.phase = "forward"
                self._new_modes.update(dict.fromkeys(segment.callees, segment.training))
            else:
                segment.phase = segment.kind
                if segment.kind == "data":
                    self._new_loaders.add(segment.source)
        return True

    def _left_train_mode(self, call: Segment) -> bool:
        return call.training is False and self._modes.get(call.source) is True

    def _sort_calls_with_gradients(
        self, segments: Sequence[Segment], calls: dict[Segment, Segment | None]
    ) -> set[Segment]:
        """Returns the calls after which a batch was fetched before training went on."""
        before_a_batch: set[Segment] = set()
        trained_later: set[int] = set()
        used_up: set[int] = set()
        batch_follows = False
        for segment in reversed(segments):
            if segment.kind == "data":
                batch_follows = True
                if segment.exhausted and segment.source not in self._loaders:
                    used_up.add(segment.source)
            if segment.kind != "call":
                continue
            if batch_follows:
                before_a_batch.add(segment)
            if not segment.grad:
                continue
            batch = calls[segment]
            if (self._left_train_mode(segment) and segment.source in trained_later) or (
                trained_later and batch and batch.source in used_up
            ):
                segment.phase = "evaluation"
            elif segment.training is None and trained_later and batch_follows and not batch:
                segment.phase = "other"  # a compiled helper, such as a moving average of the weights
            else:
                segment.phase, batch_follows = "forward", False
                trained_later |= segment.callees
        return before_a_batch

    def _without_gradients(
        self, call: Segment, batch: Segment | None, batch_follows: bool, in_forward: bool
    ) -> Phase:
        if self._left_train_mode(call):
            return "evaluation"
        if in_forward and not batch_follows:
            return "forward"
        in_hand = not batch_follows or bool(batch and not batch.exhausted and batch.source in self._loaders)
        self._new_habits.add((call.source, in_hand))
        if self._habits is not None and (call.source, in_hand) not in self._habits:
            return "evaluation"
        if in_hand:
            return "forward"
        return "evaluation" if batch or call.training is False else "other"  # such as a training metric

    def _sort_the_rest(self, segments: Sequence[Segment]) -> None:
        evaluated = self._evaluated_batches(segments)
        previous: Phase | None = None
        for segment in segments:
            if segment in evaluated or (segment.kind == "other" and previous == "evaluation"):
                segment.phase = "evaluation"
            elif segment.kind != "call":
                segment.phase = segment.kind
            if segment.phase == "data":
                self._new_loaders.add(segment.source)
            previous = segment.phase

    def _evaluated_batches(self, segments: Sequence[Segment]) -> set[Segment]:
        batches = [segment for segment in segments if segment.kind == "data"]
        if not batches:
            return set()
        read = {batch.source for batch in batches}
        # A loader that alone is read on from pass to pass feeds training, whatever is called first.
        goes_on = len(read) == 1 and read == self._read_before and not any(batch.opens for batch in batches)
        self._read_before = read
        training = read if goes_on else self._loaders
        events = [segment for segment in segments if segment.kind in ("data", "call")]
        fed = [
            place
            for place, (batch, call) in enumerate(itertools.pairwise(events))
            if batch.kind == "data" and call.phase == "evaluation"
        ]
        times = Counter(events[place].source for place in fed)
        own = {*times, *(batch.source for batch in batches if batch.exhausted and not batch.grad)} - training
        evaluated = {batch for batch in batches if batch.source in own}
        for source in times.keys() & training:
            if times[source] > 1:
                evaluated.update(_borrowed(source, events, {events[place] for place in fed}))
        return evaluated


def _borrowed(loader: int, events: Sequence[Segment], fed: set[Segment]) -> Iterator[Segment]:
    """The fetches of a training loader that served evaluation, with the start and end of that epoch."""
    own = [event for event in events if event.kind == "data" and event.source == loader]
    for before, fetch in itertools.pairwise(own):
        if fetch in fed or (before in fed and fetch.exhausted):
            yield fetch
        if before in fed or (before.opens and fetch in fed):
            yield before


def _calls_with_batches(segments: Sequence[Segment]) -> dict[Segment, Segment | None]:
    """Each call, with the latest fetch before it."""
    calls: dict[Segment, Segment | None] = {}
    batch = None
    for segment in segments:
        if segment.kind == "data":
            batch = segment
        elif segment.kind == "call":
            calls[segment] = batch
    return calls
