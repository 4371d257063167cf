"""Reporting the steps of a boosted script to the parent, for a row of `run` with `--compile step`.

`watch`'s hooks cannot do it. They follow autograd's graph, which a recorded step does not have. So there are
no phases here, and a step that contains an evaluation is left out as a whole.
"""

import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from stepbench.axes.optimizer import params_of
from stepbench.compat import patch_points
from stepbench.script import stopping
from stepbench.script.boost.session import Session
from stepbench.script.boost.training import Training, layers_of
from stepbench.script.hooks.describer import Describer
from stepbench.script.imports import after_import
from stepbench.script.timeline.clock import Clock
from stepbench.script.timeline.gauges import Gauges
from stepbench.script.timeline.segments import Segment
from stepbench.script.timeline.work import CallInputs, InputReader, Work, batch_size_of, samples_in
from stepbench.spec.watch_protocol import DEFAULT_WARMUP, STEP_PHASES, StepKind, StepReport, Topic

_SAFETENSORS = "safetensors.torch"
_MAX_STEPS_TO_SETTLE = 60  # in which `unpad` chooses and captures its buckets
_ALWAYS_EVALUATES = "the script evaluates in step after step. Under boost that counts as part of the step."

_Ended = tuple[StepKind, Segment, list[CallInputs], int, float, tuple[Any, ...]]


class StepReporter:
    """Times each update, and stops the script after `steps` of them at boost's full speed."""

    def __init__(
        self,
        session: Session,
        send: Callable[[Topic, Any], None],
        steps: int,
        warmup: int | None,
        after_step: Callable[[int, bool], None] | None,
    ) -> None:
        """`after_step` gets the number of measured steps, and whether they ran on a GPU."""
        self._session, self._send, self._most_steps, self._after_step = session, send, steps, after_step
        self._warmup_left = DEFAULT_WARMUP if warmup is None else warmup
        self._clock, self._gauges, self._reader = Clock(), Gauges(), InputReader()
        self._describer = Describer(send, lambda text: send("warning", text))
        self._batch_sizes = weakref.WeakKeyDictionary[Any, int | None]()  # by iterator
        self._calls: list[CallInputs] = []
        self._ended = deque[_Ended]()
        self._fetched = self._loaded = self._steps = self._measured = 0
        self._evaluates = self._evaluated = self._has_warned = False
        session.on_call, session.on_step = self._on_call, self._on_step
        session.patch(torch.utils.data.DataLoader, "__iter__", self._hook_epochs)
        session.patch(*patch_points.NEXT_BATCH, self._hook_batches)
        self._saving_ms = 0.0
        session.patch(torch, "save", self._hook_saving)
        after_import(
            _SAFETENSORS,
            lambda: session.patch(sys.modules[_SAFETENSORS], "serialize_file", self._hook_saving),
        )

    def last_warmup(self) -> int | None:
        """The number of the running step, if it may be the last of the warm-up."""
        return self._steps if self._warmup_left == 1 else None

    def finish(self) -> None:
        self._report(wait=True)

    def _hook_epochs(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def start(loader: Any) -> Any:
            self._batch_sizes[iterator := original(loader)] = batch_size_of(loader)
            return iterator

        return start

    def _hook_batches(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def fetch(iterator: Any) -> Any:
            self._fetched += samples_in(batch := original(iterator), self._batch_sizes.get(iterator))
            return batch

        return fetch

    def _hook_saving(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def save(*args: Any, **kwargs: Any) -> Any:
            start = self._clock.now_ms()
            try:
                return original(*args, **kwargs)
            finally:
                self._saving_ms += self._clock.now_ms() - start

        return save

    def _on_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._measured == self._most_steps:  # the script has caught StepsDone
            stopping.exit_now()
        if not torch.is_grad_enabled():
            if not module.training and layers_of(module)[-1] in self._session.trainings[-1].modes:
                self._evaluates, self._fetched = True, 0
        elif next(module.parameters(), None) is not None:
            self._loaded, self._fetched = self._loaded + self._fetched, 0
            self._calls += filter(None, [self._reader.read(module, args, kwargs)])
            if not self._describer.is_done:
                self._describer.note_call(module)

    def _on_step(self, training: Training, optimizer: Optimizer) -> None:
        training.pace.compares = False  # the command compares the rows itself
        if not self._steps and (gpus := [param.device for param in params_of(optimizer) if param.is_cuda]):
            self._clock.follow(gpus[0])
        elif self._clock.gpu:
            self._clock.follow(self._clock.gpu)
        self._clock.end(step := Segment("other"))
        self._steps += 1
        kind = self._kind(training)
        gauges, saving_ms, self._saving_ms = self._gauges.read(self._clock.gpu), self._saving_ms, 0.0
        self._ended.append((kind, step, self._calls, self._loaded, saving_ms, gauges))
        self._calls, self._loaded, self._evaluated, self._evaluates = [], 0, self._evaluates, False
        self._measured += kind == "measured"
        self._report(wait=self._measured == self._most_steps)
        if not self._describer.is_done:
            self._describer.stepped.append(optimizer)
            self._describer.send(self._clock.gpu, None, ())
        if self._after_step:
            self._after_step(self._measured, self._clock.gpu is not None)
        if self._measured == self._most_steps:
            stopping.stop(self._send)

    def _kind(self, training: Training) -> StepKind:
        is_settling = training.engine and not training.engine.settled and self._steps < _MAX_STEPS_TO_SETTLE
        if not self._measured:
            if self._steps <= training.pace.steps_to_observe or training.was_preparing or is_settling:
                return "warmup"
            if self._warmup_left:
                self._warmup_left -= 1
                return "warmup"
        if self._evaluates and self._evaluated and not self._has_warned:
            self._has_warned = True
            self._send("warning", _ALWAYS_EVALUATES)
        if self._evaluates and not self._evaluated:
            return "evaluating"
        return "compiling" if training.was_preparing else "measured"

    def _report(self, wait: bool) -> None:
        self._clock.collect(wait)
        while self._ended and (ms := self._ended[0][1].ms) is not None:
            kind, _, calls, loaded, saving_ms, gauges = self._ended.popleft()
            work = Work(loaded)
            for call in calls:
                work.add_call(call)
            phases = [ms if phase == "other" else None for phase in STEP_PHASES]
            fields: dict[str, Any] = work.fields() | {"saving_ms": saving_ms}
            self._send("step", StepReport(kind, phases, 0.0, 0.0, 0.0, False, *gauges, **fields))
