"""The running segment, and those that wait for what follows to show their phase."""

from stepbench.watcher.clock import Clock
from stepbench.watcher.segments import Segment
from stepbench.watcher.sorting import Sorter
from stepbench.watcher.steps import Steps

_MOST_UNSORTED = 2048  # a long evaluation must not pile up
_KEPT_UNSORTED = 256  # the next training pass may have begun among the latest
_COLLECT_EVERY = 64


class Timeline:
    def __init__(self, clock: Clock, steps: Steps, most_steps: int | None) -> None:
        self._clock, self._steps, self._most_steps = clock, steps, most_steps
        self._sorter = Sorter()
        self._unsorted: list[Segment] = []
        self._uncollected = 0
        self.running = Segment("unwatched")

    def begin(self, segment: Segment) -> None:
        self._clock.end(self.running)
        self._unsorted.append(self.running)
        self.running = segment
        if len(self._unsorted) > _MOST_UNSORTED:
            oldest, self._unsorted = self._unsorted[:-_KEPT_UNSORTED], self._unsorted[-_KEPT_UNSORTED:]
            self._sorter.sort_without_backward(oldest, "forward")
            self._steps.add(oldest)
        self._uncollected += 1
        if self._uncollected >= _COLLECT_EVERY:
            self._collect()

    def call(self, callee: int, grad: bool, training: bool | None) -> None:
        """A call's segment goes on after it returns, so that it takes in the loss."""
        running = self.running
        goes_on = running.kind == "call" and (running.grad, running.training) == (grad, training)
        if goes_on and (grad or running.source == callee):
            running.callees.add(callee)
        else:
            self.begin(Segment("call", callee, grad, training, {callee}))

    def end_backward(self, following: Segment) -> None:
        """Sorting waits until now, when a GPU has the most work queued."""
        self.begin(following)
        self._sorter.sort_before_backward(self._unsorted)
        self._hand_over()

    def end_update(self, optimizer: object, skipped: bool) -> None:
        """The update's last segment has just ended."""
        self._sorter.sort_without_backward(
            self._unsorted, "other" if self._steps.backward_passes else "forward"
        )
        self._hand_over()
        count = self._steps.count
        self._steps.update(optimizer, skipped, self._most_steps)
        if self._steps.count > count:
            self._sorter.end_step()
            self._collect()

    def finish(self) -> float:
        """Returns the evaluation that came after the last step."""
        self._sorter.sort_without_backward(self._unsorted, "other")
        self._hand_over()
        self._clock.collect(wait=True)
        return self._steps.finish()

    def _hand_over(self) -> None:
        self._steps.add(self._unsorted)
        self._unsorted = []

    def _collect(self) -> None:
        self._uncollected = 0
        self._clock.collect()
        self._steps.report_known()
