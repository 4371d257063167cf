"""Adding sorted segments up to steps, and reporting each step once all its times are known."""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from stepbench.core.watch_protocol import DEFAULT_WARMUP, STEP_PHASES, StepKind, StepReport
from stepbench.watcher.segments import Segment

_MOST_UPDATES = 10_000  # in one step: a script may make new optimizers for ever


@dataclass(slots=True)
class _Stretch:
    """From one update to the next."""

    ms: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    unknown: int = 0  # segments whose time has yet to be read
    backward_passes: int = 0
    accumulated: int = 0
    compiled: bool = False
    skipped: bool = False


class Steps:
    """A step ends when all optimizers of the step before have updated, or before one updates twice."""

    def __init__(
        self,
        report: Callable[[StepReport], object],
        read_memory: Callable[[], tuple[Any, ...]],
        warmup: int | None,
        is_rank: bool,
    ) -> None:
        self._report, self._read_memory = report, read_memory
        self._warmup_left = DEFAULT_WARMUP if warmup is None else warmup
        self._leave_out_compiling = warmup is None
        self._stretch = _Stretch()
        self._updates: list[_Stretch] = []
        self._updated: set[weakref.ref[Any]] = set()  # weak, or a finished optimizer's state would live on
        self._expected: set[weakref.ref[Any]] = set()
        self._unknown: deque[tuple[Segment, _Stretch]] = deque()
        self._ended: deque[tuple[StepKind, list[_Stretch], tuple[Any, ...]]] = deque()
        # One rank may compile where another does not, and all must stop at the same step.
        self._counting = ("measured", "compiling") if is_rank else ("measured",)
        self.count = 0
        self.counted = 0  # towards --steps
        self.accumulation: int | None = None  # in the latest step, if it had one update

    @property
    def backward_passes(self) -> int:
        """Since the latest update."""
        return self._stretch.backward_passes

    def expect(self, optimizer: object) -> None:
        if not self.count:
            self._expected.add(weakref.ref(optimizer))

    def add(self, segments: Iterable[Segment]) -> None:
        stretch = self._stretch
        for segment in segments:
            stretch.unknown += 1
            if segment.kind == "backward":
                stretch.backward_passes += 1
                stretch.accumulated += segment.grad
            stretch.compiled |= segment.compiled and segment.phase != "evaluation"
            self._unknown.append((segment, stretch))

    def update(self, optimizer: object, skipped: bool, most: int | None) -> None:
        stretch, self._stretch = self._stretch, _Stretch()
        stretch.skipped = skipped
        updater = weakref.ref(optimizer)
        if updater in self._updated:
            self._end_step()
            if self.counted == most:
                return
        self._updates.append(stretch)
        self._updated.add(updater)
        complete = all(other() is None for other in self._expected - self._updated)
        if complete or len(self._updates) >= _MOST_UPDATES:
            self._end_step()

    def _end_step(self) -> None:
        updates, self._updates = self._updates, []
        self._expected, self._updated = self._updated, set()
        kind: StepKind = "measured"
        if any(update.skipped for update in updates):
            kind = "skipped"
        elif self._warmup_left:
            kind, self._warmup_left = "warmup", self._warmup_left - 1
        elif self._leave_out_compiling and any(update.compiled for update in updates):
            kind = "compiling"
        self.count += 1
        self.counted += kind in self._counting
        passes = [update.accumulated for update in updates if update.accumulated]
        self.accumulation = passes[0] if len(passes) == 1 else None
        self._ended.append((kind, updates, self._read_memory()))

    def report_known(self) -> None:
        while self._unknown and (ms := self._unknown[0][0].ms) is not None:
            segment, stretch = self._unknown.popleft()
            stretch.unknown -= 1
            stretch.ms[str(segment.phase)] += ms
            if segment.phase == "data":
                stretch.ms["host data"] += segment.host_ms
            elif segment.phase == "forward" and not segment.grad:
                stretch.ms["no grad"] += ms
        while self._ended and not self._ended[0][1][-1].unknown:
            self._report(_report_of(*self._ended.popleft()))

    def finish(self) -> float:
        """Returns the evaluation that came after the last step."""
        if self._updates and not self.count:
            self._end_step()
        self.report_known()
        return sum(stretch.ms["evaluation"] for stretch in (*self._updates, self._stretch))


def _report_of(kind: StepKind, updates: list[_Stretch], memory: tuple[Any, ...]) -> StepReport:
    ms = updates[0].ms
    for update in updates[1:]:
        for name, value in update.ms.items():
            ms[name] += value
    ms.setdefault("other", 0.0)
    return StepReport(
        kind,
        [ms.get(phase) for phase in STEP_PHASES],
        ms.get("host data", 0.0),
        ms.get("no grad", 0.0),
        ms.get("evaluation", 0.0),
        any(update.compiled for update in updates),
        *memory,
    )
