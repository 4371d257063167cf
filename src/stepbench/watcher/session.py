"""What each hook means for the timeline. A hook's `enter_*` returns what to call on leaving, or None."""

import multiprocessing
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from stepbench.core.errors import summary
from stepbench.core.watch_protocol import Topic
from stepbench.watcher import dynamo, stopping
from stepbench.watcher.clock import Clock
from stepbench.watcher.gauges import Gauges
from stepbench.watcher.segments import Segment
from stepbench.watcher.steps import Steps
from stepbench.watcher.timeline import Timeline

Leave = Callable[[Any, BaseException | None], None]  # given the result, or the exception
_Place = Literal["script", "call", "data", "backward", "optimizer"]

_CAPTURED = "an optimizer's step was captured in a CUDA graph. Replays of the graph are not seen as steps."
_IN_BACKWARD = "the optimizer steps during the backward pass, so its time is part of backward."
_IN_GRAPH = (
    "the optimizer's step is inside a compiled graph. Each call of that function after a backward pass "
    "counts as an update, and its time since that pass as the optimizer's."
)


@dataclass
class CompiledFunction:
    traced_update: bool = False  # Dynamo went into an optimizer's step
    real_update: bool = False  # and broke the graph there, so that the hooks see it


class Session:
    def __init__(
        self, send: Callable[[Topic, Any], None], steps: int | None, warmup: int | None, is_rank: bool = False
    ) -> None:
        self._send, self._most_steps = send, steps
        self._clock, gauges = Clock(), Gauges()
        self._steps = Steps(
            lambda step: send("step", step), lambda: gauges.read(self._clock.gpu), warmup, is_rank
        )
        self._timeline = Timeline(self._clock, self._steps, steps)
        self._thread = threading.get_ident()
        self._place: _Place = "script"
        self._call: Segment | None = None  # the outermost one that has not returned
        self._compiled: CompiledFunction | None = None
        self._loaders: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by iterator
        self._made: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._first_optimizers: list[torch.optim.Optimizer] = []
        # The outermost modules of a rank's first step, which show how it is parallel.
        self._models: weakref.WeakValueDictionary[int, torch.nn.Module] | None = (
            weakref.WeakValueDictionary() if is_rank else None
        )
        self._seen: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._applied = self._updated_in_backward = self._described = self._stopped = False
        self._active = True
        self.ignores_modules = False  # all that a nested module call looks at

    def guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """A fault in here, or a CUDA error that an event reports first, must not end the script."""
        try:
            return action(*arguments)
        except Exception as error:
            self.abandon()
            self._warn(f"stepbench stopped measuring early: {summary(error, 200)}")
            return None

    def leave(self, leave: Leave, result: Any, error: BaseException | None) -> None:
        if self._active:
            leave(result, error)

    def abandon(self) -> None:
        self._active, self._stopped, self.ignores_modules = False, False, True

    def finish(self) -> None:
        if self._active:
            self.guarded(self._finish)
            self.abandon()

    def enter_module(self, module: torch.nn.Module) -> Leave | None:
        if not self._watching():
            return None
        running = self._timeline.running
        grad, training = torch.is_grad_enabled(), getattr(module, "training", True)
        if not (running.kind == "call" and running.grad and grad and running.training == training):
            weight = next(module.parameters(), None)
            if weight is None:  # a loss, a metric or a transform: part of whatever is running
                return self._enter_call(None)
            if weight.is_cuda and self._clock.gpu is None and not self._follow(weight.device):
                return None
        if self._models is not None:
            self._models[id(module)] = module
        self._timeline.call(id(module), grad, training)
        return self._enter_call(self._timeline.running)

    def enter_compiled(self, function: CompiledFunction) -> Leave | None:
        if self._compiled or not self._watching():
            return None
        leave_call = None
        if self._place == "script" and not self._call:
            self._timeline.call(id(function), torch.is_grad_enabled(), None)
            leave_call = self._enter_call(self._timeline.running)
        self._compiled, first, before = function, self._timeline.running, dynamo.compilations()

        def leave(result: Any, error: BaseException | None) -> None:
            self._compiled = None
            if dynamo.compilations() > before:
                first.compiled = self._timeline.running.compiled = True
            if leave_call:
                leave_call(result, error)
                if function.traced_update and not function.real_update and not error:
                    self._update_in_graph()

        return leave

    def _enter_call(self, segment: Segment | None) -> Leave:
        self._seen["calls"] += 1
        outer, self._call = self._call, segment
        place = self._move("call")

        def leave(result: Any, error: BaseException | None) -> None:
            self._call = outer
            self._move(place)
            running = self._timeline.running
            if segment and running is not segment and running.kind == "call":
                running.kind = "other"  # the call held its own backward pass or update

        return leave

    def enter_epoch(self, loader: object) -> Leave | None:
        leave_data = self._enter_data(Segment("data", id(loader), torch.is_grad_enabled(), opens=True))
        if not leave_data:
            return None

        def leave(iterator: Any, error: BaseException | None) -> None:
            leave_data(iterator, error)
            if not error:
                self._loaders[iterator] = id(loader)
                if workers := [worker.pid for worker in multiprocessing.active_children()]:
                    self._send("processes", workers)

        return leave

    def enter_batch(self, iterator: object) -> Leave | None:
        source = self._loaders.get(iterator, id(iterator))
        return self._enter_data(Segment("data", source, torch.is_grad_enabled()))

    def _enter_data(self, segment: Segment) -> Leave | None:
        if self._place not in ("script", "call") or not self._watching():
            return None
        self._timeline.begin(segment)
        place = self._move("data")

        def leave(result: Any, error: BaseException | None) -> None:
            self._move(place)
            segment.exhausted = isinstance(error, StopIteration)
            self._seen["batches"] += not (error or segment.opens)
            self._timeline.begin(self._resumed())

        return leave

    def enter_backward(self, outputs: Any, accumulates: bool) -> Leave | None:
        if self._stopped:
            self._send("processes", stopping.descendants())
            stopping.exit_now()
        if self._place == "script" and not self._seen["backward"] and not dynamo.compiling():
            self._thread = threading.get_ident()  # the script may train in a thread
        if self._place in ("data", "backward") or not self._watching():
            return None
        loss = outputs[0] if outputs else None
        if isinstance(loss, torch.Tensor) and loss.is_cuda and not self._follow(loss.device):
            return None
        self._seen["backward"] += 1
        self._timeline.begin(Segment("backward", grad=accumulates))
        place = self._move("backward")

        def leave(result: Any, error: BaseException | None) -> None:
            self._move(place)
            self._timeline.end_backward(self._resumed())
            if self._updated_in_backward and not error:
                self._updated_in_backward = False
                self._warn(_IN_BACKWARD)
                self._end_update(self, skipped=False)

        return leave

    def made_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self._made.add(optimizer)
        self._steps.expect(optimizer)

    def enter_optimizer(self, optimizer: torch.optim.Optimizer) -> Leave | None:
        if not self._active:
            return None
        if self._clock.capturing():
            self._warn(_CAPTURED)
            return None
        if self._compiled:
            self._compiled.real_update = True
        if not self._described and not self._applied and optimizer not in self._first_optimizers:
            self._first_optimizers.append(optimizer)
        if self._place == "backward":  # on a GPU, this is autograd's thread
            self._updated_in_backward = True
            return None
        leave = self.enter_update(optimizer)
        self._applied = self._place == "optimizer"
        return leave

    def enter_update(self, optimizer: object) -> Leave | None:
        """The outermost of a scaler's step and the optimizers' steps within it."""
        leave_work = self.enter_optimizer_work()
        if not leave_work:
            return None

        def leave(result: Any, error: BaseException | None) -> None:
            leave_work(result, error)
            applied, self._applied = self._applied, False
            if not error:
                self._end_update(optimizer, skipped=not applied)

        return leave

    def enter_optimizer_work(self) -> Leave | None:
        if self._place not in ("script", "call") or not self._watching():
            return None
        if self._compiled and self._steps.backward_passes and self._timeline.running.kind == "call":
            self._timeline.running.kind = "optimizer"  # the compiled function may have clipped first
        if self._clock.gpu is not None:  # the passes may be replays, on another stream than their warm-up
            self._clock.follow(self._clock.gpu)
        self._timeline.begin(Segment("optimizer"))
        place = self._move("optimizer")

        def leave(result: Any, error: BaseException | None) -> None:
            self._move(place)
            self._timeline.begin(self._resumed())

        return leave

    def enter_closure(self) -> Leave | None:
        if self._place != "optimizer" or not self._watching():
            return None
        applied, self._applied = self._applied, False
        self._move("call" if self._call else "script")
        self._timeline.begin(self._resumed())

        def leave(result: Any, error: BaseException | None) -> None:
            self._applied = applied
            self._move("optimizer")
            self._timeline.begin(Segment("optimizer"))

        return leave

    def traced_optimizer(self) -> None:
        if self._compiled:
            self._compiled.traced_update = True

    def _update_in_graph(self) -> None:
        if self._steps.backward_passes:
            self._warn(_IN_GRAPH)
            self._timeline.running.kind = "optimizer"
            self._timeline.begin(Segment("other"))
            self._end_update(self, skipped=False)

    def _end_update(self, optimizer: object, skipped: bool) -> None:
        self._timeline.end_update(optimizer, skipped)
        if not self._described and self._steps.count and not skipped:
            self._timeline.running.kind = "unwatched"
            self._describe()
            self._timeline.begin(self._resumed())
        if self._steps.counted == self._most_steps:
            self.finish()
            self._stopped = True
            self._send("processes", stopping.descendants())
            self._send("stopping", None)
            raise stopping.StepsDone(0)

    def _describe(self) -> None:
        from stepbench.watcher.describe import describe  # slow, and of no use to a script that only imports

        optimizers, self._first_optimizers = self._first_optimizers or list(self._made), []
        models, self._models = list((self._models or {}).values()), None
        self._described = True
        try:
            self._send("described", describe(optimizers, models, self._clock.gpu, self._steps.accumulation))
        except Exception as error:  # the times are of use without it
            self._warn(f"the machine and the optimizer could not be described: {summary(error, 200)}")

    def _finish(self) -> None:
        evaluation_ms = self._timeline.finish()
        if not self._described:
            self._describe()
        self._send("totals", {"seen": self._seen, "evaluation_ms": evaluation_ms})

    def _watching(self) -> bool:
        return (
            self._active
            and threading.get_ident() == self._thread
            and not dynamo.compiling()
            and not self._clock.capturing()
        )

    def _follow(self, gpu: torch.device) -> bool:
        if torch.cuda.is_current_stream_capturing():
            return False
        self._clock.follow(gpu)
        return True

    def _move(self, place: _Place) -> _Place:
        before, self._place = self._place, place
        self.ignores_modules = place != "script" or not self._active
        return before

    def _resumed(self) -> Segment:
        """What the time is once a hook has left."""
        if self._place == "optimizer":
            return Segment("optimizer")
        if call := self._call:
            return Segment("call", call.source, call.grad, call.training, {call.source})
        return Segment("other")

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._send("warning", text)
