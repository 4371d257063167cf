"""Timing a script's steps as written and boosted, and finding out which is faster."""

import enum
import statistics
import time
from collections import deque
from typing import NamedTuple

import torch

from stepbench.script.timeline.clock import Clock
from stepbench.script.timeline.segments import Segment

MIN_OBSERVED_STEPS = 3  # that run as written at the start. The first is not timed
# On a GPU the next few are slow too, since each new shape loads kernels and grows the allocator's pool. So
# more are timed there, unless that would take long.
_OBSERVED_ON_GPU, _LONG_ENOUGH_S = 11, 5
_STEPS_TO_JUDGE, _WARMUP_STEPS = 20, 2  # of each kind, in a comparison
_CLEAR_GAIN = 0.8  # of the fastest step as written. Below it, no comparison is needed
_MAX_SAMPLES = 10_000


class Stage(enum.Enum):
    OBSERVING = enum.auto()
    BOOSTED = enum.auto()
    COMPARING = enum.auto()  # as written again, since the first steps were too few to show which is faster
    SLOWER = enum.auto()


class _Step(NamedTuple):
    """A step whose time may not be known yet."""

    segment: Segment
    stage: Stage | None  # None for a warm-up step
    was_preparing: bool
    was_boosted: bool


class Pace:
    """Times each step on the GPU's own timeline, without waiting for the GPU."""

    def __init__(self, wait_s: float) -> None:
        """The steps run as written for at least `wait_s` seconds."""
        self._wait_until = time.monotonic() + wait_s
        self.stage, self.steps_to_observe = Stage.OBSERVING, MIN_OBSERVED_STEPS
        self.plain_ms = deque[float](maxlen=_MAX_SAMPLES)
        self.boosted_ms = deque[float](maxlen=_MAX_SAMPLES)
        self.updates = self.boosted_steps = 0
        self.idle_steps = 0  # that were to be boosted, but in which no technique ran
        self._engaged_ms: list[float] = []  # the first of both kinds, which are what is judged
        self.trusts_first_steps = True  # False if they may have been compiling
        self.compares = True  # with more steps as written, unless the gain is clear
        self._preparing_ms: list[float] = []
        self._clock, self._pending = Clock(), deque[_Step]()
        self._steps_in_stage, self._is_judged = 0, False
        self.first_uses = self._clock.first_uses

    def end_step(self, device: torch.device, was_preparing: bool, was_boosted: bool) -> None:
        """Note an update. `was_preparing` says that its step has checked, compiled or captured."""
        if device.type == "cuda":
            self._clock.follow(device)
        self._clock.end(step := Segment("other"))
        warmup = {Stage.OBSERVING: 1, Stage.COMPARING: _WARMUP_STEPS}.get(self.stage, 0)
        stage = self.stage if self._steps_in_stage >= warmup else None
        self._pending.append(_Step(step, stage, was_preparing, was_boosted))
        self.updates, self._steps_in_stage = self.updates + 1, self._steps_in_stage + 1
        ends_comparison = (
            self.stage is Stage.COMPARING and self._steps_in_stage == _WARMUP_STEPS + _STEPS_TO_JUDGE
        )
        self.collect(wait=ends_comparison)
        if self.stage is Stage.OBSERVING:
            wants_more = device.type == "cuda" and sum(self.plain_ms) < 1000 * _LONG_ENOUGH_S
            self.steps_to_observe = _OBSERVED_ON_GPU if wants_more else MIN_OBSERVED_STEPS
            if self.updates >= self.steps_to_observe and time.monotonic() >= self._wait_until:
                self._enter(Stage.BOOSTED)
        elif ends_comparison:
            is_faster = statistics.median(self._engaged_ms) < statistics.median(self.plain_ms)
            self._enter(Stage.BOOSTED if is_faster else Stage.SLOWER)
        elif self.stage is Stage.BOOSTED and not self._is_judged and len(self._engaged_ms) >= _STEPS_TO_JUDGE:
            self._is_judged = True
            is_clear = statistics.median(self._engaged_ms) <= _CLEAR_GAIN * min(self.plain_ms)
            if self.compares and not (is_clear and self.trusts_first_steps):
                self._enter(Stage.COMPARING)

    def collect(self, wait: bool) -> None:
        """Take in the times of the steps that the GPU has finished."""
        self._clock.collect(wait)
        while self._pending and (ms := self._pending[0].segment.ms) is not None:
            _, stage, was_preparing, was_boosted = self._pending.popleft()
            if stage is Stage.BOOSTED and was_preparing:
                self._preparing_ms.append(ms)
            elif stage is Stage.BOOSTED:
                self._engaged_ms += [] if self._is_judged else [ms]
                self.boosted_ms += [ms] if was_boosted else []
                self.boosted_steps += was_boosted
                self.idle_steps += not was_boosted
            elif stage in (Stage.OBSERVING, Stage.COMPARING):
                self.plain_ms.append(ms)

    def preparing_s(self) -> float:
        """What the steps that checked, compiled or captured took beyond as many steps as written."""
        return max(0.0, sum(self._preparing_ms) - len(self._preparing_ms) * self.typical_plain_ms()) / 1000

    def saved_s(self) -> float:
        gain = self.typical_plain_ms() - statistics.median(self.boosted_ms) if self.boosted_ms else 0.0
        return self.boosted_steps * gain / 1000 - self.preparing_s()

    def typical_plain_ms(self) -> float:
        """The median, and of two steps the faster. The other may have had a one-off wait."""
        return statistics.median_low(self.plain_ms) if self.plain_ms else 0.0

    def _enter(self, stage: Stage) -> None:
        self.stage, self._steps_in_stage = stage, 0
