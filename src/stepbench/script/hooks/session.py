"""Translate the events that the hooks report into segments of the timeline.

Each hook calls an `enter_*` method before the function that it wraps. The method returns a `Leave` callback
for the hook to call afterwards, or None if the call is of no interest.
"""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import torch

from stepbench.base.errors import summary
from stepbench.compat import autograd_graph, dynamo_hooks
from stepbench.compat.function_mode import DisableTorchFunction
from stepbench.script import stopping
from stepbench.script.hooks.describer import Describer
from stepbench.script.hooks.manual_updates import UpdateDetector
from stepbench.script.timeline.classify import Classifier
from stepbench.script.timeline.clock import Clock
from stepbench.script.timeline.dataflow import Dataflow, find_tensors
from stepbench.script.timeline.dependence import Dependence, call_site
from stepbench.script.timeline.flop_probe import FlopProbe
from stepbench.script.timeline.gauges import Gauges
from stepbench.script.timeline.loss_end import LossEnd
from stepbench.script.timeline.segments import Segment
from stepbench.script.timeline.steps import Steps
from stepbench.script.timeline.timeline import Timeline
from stepbench.script.timeline.transfers import Transfers
from stepbench.script.timeline.work import InputReader, samples_in
from stepbench.spec.watch_protocol import Topic

Leave = Callable[[Any, BaseException | None], None]  # called with the result and the exception, if any
_Place = Literal["script", "call", "data", "backward", "optimizer"]

_CAPTURED = "an optimizer's step was captured in a CUDA graph. Replays of the graph are not seen as steps."
_IN_BACKWARD = "the optimizer steps during the backward pass, so its time is part of backward."
_IN_GRAPH = (
    "the optimizer's step is inside a compiled graph. Each call of that function after a backward pass "
    "counts as an update, and its time since that pass as the optimizer's."
)
_MANUAL = (
    "the parameters are updated without an optimizer's step(), so the update's time is part of other. "
    "A step ends with the last backward pass before they change."
)
# For this many backward passes, an optimizer that has never stepped is assumed to be accumulating gradients.
_MAX_PASSES_BEFORE_A_STEP = 1024


@dataclass
class CompiledFunction:
    """What is known about one function that torch.compile has wrapped."""

    traced_update: bool = False  # Dynamo traced an optimizer's step within it
    real_update: bool = False  # that step also ran eagerly, after a graph break, so the hooks see it


class Session:
    """The state of one watched script.

    `_place` says where the training thread is now: in the script's own code, in a call of a module or a
    compiled function, in a data loader, in a backward pass, or in the optimizer. `_move` changes it.
    """

    def __init__(
        self, send: Callable[[Topic, Any], None], steps: int | None, warmup: int | None, is_rank: bool = False
    ) -> None:
        self.send, self._most_steps = send, steps
        self._clock, gauges = Clock(), Gauges()
        self._transfers = transfers = Transfers(self._clock, lambda: self._timeline.running)
        self._dataflow = Dataflow(self.guarded, transfers)
        self._loss_end = LossEnd(lambda: self.guarded(self._end_loss), self._clock.now_ms)
        self._dependence = Dependence(self._dataflow)
        self._steps = Steps(
            Classifier(self._dependence),
            lambda step: send("step", step),
            lambda: gauges.read(self._clock.gpu),
            transfers.next_step,
            warmup,
            is_rank,
        )
        self._timeline = Timeline(self._clock, self._steps, self._dependence, self._loss_end, steps)
        self._flops = FlopProbe(send, self._steps)
        self.listen(self._flops.on_segment)
        self.last_warmup, self._in_activity = self._steps.last_warmup, False
        self._thread = threading.get_ident()
        self._place: _Place = "script"
        self._call: Segment | None = None  # the outermost call that is still running
        self._compiled: CompiledFunction | None = None
        self._inputs = InputReader()
        self._describer = Describer(send, self._warn)
        self._manual: UpdateDetector | None = UpdateDetector()  # None once an optimizer steps
        self._seen: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._applied = self._updated_in_backward = self._stopped = self._has_compiled_code = False
        self.is_active = True
        # If set, it gets the number of measured steps after each update, and whether they ran on a GPU.
        self.after_step: Callable[[int, bool], None] | None = None
        self.omits_first_uses = False  # for a short run that stands for a long one
        self.ignores_modules = False  # the only thing that a nested module call reads

    def guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Call `action`. If it raises, stop measuring and send a warning.

        Neither a bug in stepbench nor a CUDA error that one of its events reports first may end the script.
        """
        try:
            return action(*arguments)
        except Exception as error:
            self.abandon()
            self._warn(f"stepbench stopped measuring early: {summary(error, 200)}")
            return None

    def abandon(self) -> None:
        """Stop measuring, and send nothing more."""
        self.is_active, self._stopped, self.ignores_modules = False, False, True
        self._stop_observing()
        self._flops.cancel()

    def finish(self) -> None:
        """Report the remaining steps and the totals, and stop measuring."""
        if self.is_active:
            self.guarded(self._finish)
            self.abandon()
        self._stop_observing()

    def stop_script(self) -> NoReturn:
        self._manual = None
        self.finish()
        self._stopped = True
        stopping.stop(self.send)

    def listen(self, listener: Callable[[Segment, Segment], None]) -> None:
        """Call `listener` with each segment that ends and the one that begins."""
        self._timeline.listeners.append(listener)

    @property
    def place(self) -> _Place:
        return self._place

    @property
    def models(self) -> list[torch.nn.Module]:
        """Those that the first step called."""
        return self._describer.models

    def enter_module(
        self, module: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Leave | None:
        """Begin an outermost module call. A module without parameters starts no segment of its own."""
        if not self._watching():
            return None
        place, inputs = self._move("call"), (*args, *kwargs.values())
        self._timeline.start_call()
        running = self._timeline.running
        grad, training = torch.is_grad_enabled(), getattr(module, "training", True)
        call = None  # for a loss, a metric or a transform, which is part of whatever is running
        if running.kind == "call" and grad and running.training == training and _has_graph(inputs):
            call, running.end_op = running, None
            call.later_callees |= {id(module)}
        elif self._inputs.knows(module) or next(module.parameters(), None) is not None:
            if self._clock.gpu is None and not self._follow(next(module.parameters(), None)):
                self._move(place)
                return None
            call = self._begin_call(id(module), training)
            call.inputs = self._inputs.read(module, args, kwargs) if grad else None
        if call and not self._describer.is_done:
            self._describer.note_call(module)
        given = self._dependence.enter_call(self._timeline.running, inputs)
        leave_call = self._enter_call(call, id(module))
        first_uses = self._time_first_uses(inputs) if call and self.omits_first_uses else None

        def leave(result: Any, error: BaseException | None) -> None:
            if first_uses:
                first_uses.close()
            leave_call()
            self._dependence.leave_call(call, module, inputs, result, given)
            self._move(place)

        return leave

    def _time_first_uses(self, inputs: Sequence[Any]) -> contextlib.ExitStack:
        """Begin timing what a call's new shapes cost. Its patch would make compiled code compile again."""
        stack = contextlib.ExitStack()
        if self._clock.gpu is not None and self._steps.count and not self._has_compiled_code:
            with DisableTorchFunction():
                stack.enter_context(self._clock.first_uses.timing(inputs))
        return stack

    def enter_compiled(self, function: CompiledFunction) -> Leave | None:
        """Begin a call of a compiled function, which may contain a backward pass and an update."""
        self._has_compiled_code = True
        if self._place == "script" and threading.get_ident() == self._thread:
            self._dataflow.give_up()  # its arguments and results are not seen
            self._stop_observing()
        if self._compiled or not self._watching():
            return None
        leave_call = None
        if self._place == "script" and not self._call:
            self._move("call")
            self._timeline.start_call()
            leave_call = self._enter_call(self._begin_call(id(function), None), id(function))
        self._compiled, first, before = function, self._timeline.running, dynamo_hooks.compilations()

        def leave(result: Any, error: BaseException | None) -> None:
            self._compiled = None
            if dynamo_hooks.compilations() > before:
                first.compiled = self._timeline.running.compiled = True
            if leave_call:
                only_traced = function.traced_update and not function.real_update
                updated = only_traced and not error and self._steps.has_backward
                if updated:
                    self._timeline.running.kind = "optimizer"
                leave_call()
                self._move("script")
                if updated:
                    self._update_in_graph()

        return leave

    def _begin_call(self, callee: int, training: bool | None) -> Segment:
        grad = torch.is_grad_enabled()
        call = Segment("call", callee, grad, training, call_site(callee, grad, training))
        self._timeline.begin(call)
        return call

    def _enter_call(self, call: Segment | None, callee: int) -> Callable[[], None]:
        self._seen["calls"] += 1
        outer, self._call = self._call, call

        def leave() -> None:
            self._call = outer
            self._timeline.end_call(call, callee)

        return leave

    def enter_data(self, segment: Segment, batch_size: int | None = None) -> Leave | None:
        """Begin a DataLoader's work: starting an epoch, or fetching a batch."""
        if self._place not in ("script", "call") or not self._watching():
            return None
        self._timeline.begin(segment)
        place = self._move("data")

        def leave(result: Any, error: BaseException | None) -> None:
            self._move(place)
            segment.exhausted = isinstance(error, StopIteration)
            if not (error or segment.opens):
                self._seen["batches"] += 1
                segment.samples = samples_in(result, batch_size)
            self._timeline.begin(self._resumed())

        return leave

    def enter_backward(self, outputs: Any, accumulates: bool) -> Leave | None:
        """Begin a backward pass. `accumulates` is true for `backward()` and false for `autograd.grad()`."""
        if self._stopped:
            self.send("processes", stopping.descendants())
            stopping.exit_now()
        if self._place == "script" and not self._seen["backward"] and not dynamo_hooks.compiling():
            self._thread = threading.get_ident()  # the script may train in a thread
        self._flops.before_backward(outputs)
        if self._place in ("data", "backward") or not self._watching():
            return None
        if not self._follow(outputs[0] if outputs else None):
            return None
        self._seen["backward"] += 1
        waits_for_a_step = self._describer.created and self._seen["backward"] <= _MAX_PASSES_BEFORE_A_STEP
        manual = None if waits_for_a_step else self._manual
        place, backward = self._move("backward"), Segment("backward", grad=accumulates)
        self._timeline.begin(Segment("unwatched") if manual else backward)
        self._timeline.find_loss(backward, outputs)
        if self._seen["backward"] == 1:
            self._describer.dtypes |= autograd_graph.dtypes(outputs)
        if manual:
            if manual.before_backward(outputs):
                self._end_manual_update()
                self._after_update(skipped=False)
            self._timeline.begin(backward)

        def leave(result: Any, error: BaseException | None) -> None:
            self._move(place)
            self._timeline.end_backward(self._resumed())
            if manual:
                manual.after_backward()
                self._clock.end_batch()  # the step may have ended here
            if self._updated_in_backward and not error:
                self._updated_in_backward = False
                self._warn(_IN_BACKWARD)
                self._end_update(self, skipped=False)

        return leave

    def enter_activity(self, name: str) -> Leave | None:
        """Begin a named part of the script's own code, such as saving. It starts no segment."""
        if self._place != "script" or self._in_activity or not self._watching():
            return None
        running, began_ms, self._in_activity = self._timeline.running, self._clock.running_ms(), True
        self._dataflow.set_enabled(False)

        def leave(result: Any, error: BaseException | None) -> None:
            self._in_activity, now = False, self._timeline.running
            now.activities += ((name, began_ms if now is running else 0.0, self._clock.running_ms()),)
            self._dataflow.set_enabled(self._place == "script")

        return leave

    def optimizer_created(self, optimizer: torch.optim.Optimizer) -> None:
        self._describer.created.add(optimizer)
        self._steps.expect(optimizer)

    def enter_optimizer(self, optimizer: torch.optim.Optimizer) -> Leave | None:
        """Begin an optimizer's `step()`."""
        if not self.is_active:
            return None
        if self._manual:  # any manual steps so far came before the real training
            self._manual, self._describer.is_done = None, False
        if self._clock.capturing():
            self._warn(_CAPTURED)
            return None
        if self._compiled:
            self._compiled.real_update = True
        if not self._describer.is_done and not self._applied and optimizer not in self._describer.stepped:
            self._describer.stepped.append(optimizer)
        if self._place == "backward":  # on a GPU, this is autograd's thread
            self._updated_in_backward = True
            return None
        leave = self.enter_update(optimizer)
        self._applied = self._place == "optimizer"
        return leave

    def enter_update(self, optimizer: object) -> Leave | None:
        """Begin an update: a GradScaler's `step()`, or an optimizer's `step()` outside of one."""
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
        """Begin anything that counts as optimizer time, including unscaling and gradient clipping."""
        if self._place not in ("script", "call") or not self._watching():
            return None
        if self._compiled and self._steps.has_backward and self._timeline.running.kind == "call":
            self._timeline.running.kind = "optimizer"  # the compiled function may have clipped first
        if self._clock.gpu is not None:  # CUDA graphs may replay on another stream than their warm-up
            self._clock.follow(self._clock.gpu)
        self._timeline.begin(Segment("optimizer"))
        place = self._move("optimizer")

        def leave(result: Any, error: BaseException | None) -> None:
            self._move(place)
            self._timeline.begin(self._resumed())

        return leave

    def enter_closure(self) -> Leave | None:
        """Begin an optimizer's closure, whose time belongs to forward and backward again."""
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
        """Note that Dynamo is tracing an optimizer's step within the running compiled function."""
        if self._compiled:
            self._compiled.traced_update = True

    def _update_in_graph(self) -> None:
        self._warn(_IN_GRAPH)
        self._timeline.begin(Segment("other"))
        self._end_update(self, skipped=False)

    def _end_update(self, optimizer: object, skipped: bool) -> None:
        self._manual = None
        self._timeline.end_update(optimizer, skipped)
        self._after_update(skipped)

    def _end_manual_update(self) -> None:
        self._warn(_MANUAL)
        self._timeline.end_step(self, skipped=False)

    def _after_update(self, skipped: bool) -> None:
        """Describe the run after its first step, and stop the script if --steps has been reached."""
        self._move(self._place)  # ending the step has disabled the observers
        if not self._describer.is_done and self._steps.count and not skipped:
            self._timeline.running.kind = "unwatched"
            self._describe()
            self._timeline.begin(self._resumed())
        if self._flops.is_finished and self._flops.on_segment in self._timeline.listeners:
            self._timeline.listeners.remove(self._flops.on_segment)
        if self.after_step:
            self._stop_observing()  # it may push modes of its own
            self.after_step(self._steps.counted, self._clock.gpu is not None)
            self._move(self._place)
        if self._steps.counted == self._most_steps:
            self.stop_script()

    def _describe(self) -> None:
        manual = self._manual.alive() if self._manual and self._steps.count else []
        self._describer.send(self._clock.gpu, self._steps.accumulation, manual)

    def _finish(self) -> None:
        if self._manual and self._manual.updated_at_the_end():
            self._end_manual_update()
        evaluation_ms = self._timeline.finish()
        self._flops.report()
        if not self._describer.is_done:
            self._describe()
        totals = {
            "seen": self._seen,
            "evaluation_ms": evaluation_ms,
            "first_uses_ms": self._clock.left_out_ms,
        }
        self.send("totals", totals)

    def _watching(self) -> bool:
        """Whether the current event is real work of the training thread, and not tracing or graph capture."""
        if threading.get_ident() != self._thread:
            return False
        if not self.is_active:
            self._stop_observing()  # a mode stays on the stack if measuring ended while it ran
        return self.is_active and not dynamo_hooks.compiling() and not self._clock.capturing()

    def _follow(self, tensor: object) -> bool:
        """Time on the current stream of the tensor's GPU, if it has one. False during CUDA graph capture."""
        if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
            if self._clock.gpu is None and torch.cuda.is_current_stream_capturing():
                return False  # once there is a GPU, `_watching` has asked
            self._clock.follow(tensor.device)
        return True

    def _move(self, place: _Place) -> _Place:
        """Record that the training thread is now at `place`, and return where it was."""
        before, self._place = self._place, place
        self.ignores_modules = place != "script" or not self.is_active
        dataflow = self._dataflow
        if dataflow.is_on_stack or dataflow.is_wanted or self._transfers.is_on:
            dataflow.set_enabled(not self.ignores_modules)
        if not self._loss_end.is_idle:
            self._loss_end.set_enabled(not self.ignores_modules)
        return before

    def _stop_observing(self) -> None:
        self._dataflow.set_enabled(False)
        self._loss_end.set_enabled(False)

    def _end_loss(self) -> None:
        if self._watching():
            self._timeline.end_loss()

    def _resumed(self) -> Segment:
        """Return the segment that continues the work which a hooked call interrupted."""
        if self._place == "optimizer":
            return Segment("optimizer")
        if call := self._call:
            return Segment("call", call.source, True, call.training, call.site)
        return Segment("other")

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.send("warning", text)


def _has_graph(inputs: object) -> bool:
    """Whether any input has an autograd history, as when a head is called on its encoder's output."""
    with DisableTorchFunction():
        return any(not tensor.is_leaf for tensor in find_tensors(inputs))
