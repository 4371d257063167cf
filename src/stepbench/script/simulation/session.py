"""Follow a script's training on the simulated GPU, and end the script once nothing new is to be seen.

Training has been seen when every candidate batch has run with the optimizer's state in place, and then two
updates have ended with the largest. Its typical batches follow, if they differ (see `mean_step`).
If the script shows signs of an evaluation that has not run, it goes on: first as it is, and then with its
epochs cut short, until the evaluation has run or the time is up.
"""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from stepbench.base.errors import UnsupportedError, summary
from stepbench.base.patches import patched
from stepbench.compat import patch_points
from stepbench.compat.autograd_graph import backward_is_running, leaves
from stepbench.compat.tensors import version
from stepbench.results.row import Row
from stepbench.script.simulation import answer, own_code, timing
from stepbench.script.simulation.feed import Batches, Feed, Progress
from stepbench.script.simulation.later_changes import LaterChanges
from stepbench.script.simulation.mean_step import MeanStep
from stepbench.script.simulation.pending import Prepared
from stepbench.script.simulation.phases import EVALUATION, Phases
from stepbench.script.simulation.sizes import size_of
from stepbench.script.simulation.updates import Segment, Updates
from stepbench.simulator.compiled.calls import Unpredictable
from stepbench.simulator.context import SimulatedGpu, needs_real_gpu
from stepbench.simulator.device.guessing import GuessingSimulator
from stepbench.simulator.layerdrop import keep_every_layer
from stepbench.simulator.time.records import Phase
from stepbench.spec.job import Outcome
from stepbench.spec.simulation_orders import SimulationOrders
from stepbench.spec.watch_protocol import Topic

if TYPE_CHECKING:
    from stepbench.script.simulation.boosted import Boosted

_SETTLED_UPDATES = 2
_BATCHES_WITHOUT_LOADER = 8  # that must show one shape
_UNCUT_SHARE = 0.25  # of the time to look for evaluation, in which epochs are not cut short
_CALLS_AFTER_CUT = 4  # that a slow model is given to get to the end of an epoch
_MOST_PASSES_PER_UPDATE = 4096


class Session(answer.Seen):
    """The hooks on modules, backward passes, optimizers and loaders, and what they have seen."""

    def __init__(
        self,
        gpu: SimulatedGpu,
        orders: SimulationOrders,
        send: Callable[[Topic, Any], None],
        contexts: contextlib.ExitStack,
    ) -> None:
        assert isinstance(gpu.simulator, GuessingSimulator)
        super().__init__(gpu, gpu.simulator, Phases(gpu.simulator), Progress(), orders.scan_s)
        self._orders, self._send, self.contexts, self._pid = orders, send, contexts, os.getpid()
        self.awaits_validation = False  # a trainer has one to run
        self._prepared = Prepared()
        self.later_changes = LaterChanges(self._prepared.sites)
        self._passes = self._passes_in_update = self._calls_when_cut = 0
        self._by_hand: list[tuple[torch.Tensor, int]] = []  # without an optimizer: parameters and versions
        self._training_seen_at: float | None = None
        self._updates = Updates(gpu, contexts.enter_context(gpu.simulator.op_trace.recording()))
        self._mean = MeanStep()
        self._is_on_typical = False  # from the first typical batch, until the largest is back
        self._answer: tuple[Row, list[str]] | None = None  # once `progress.has_peak`, as from `_memory_row`
        self._boosted: Boosted | None = None
        if orders.boosts:  # its hooks go beneath ours
            from stepbench.script.simulation import boosted  # slow to import

            self._boosted = boosted.Boosted(gpu, contexts, self._training_sample, self._give_up)
        hooks: list[tuple[Any, str, Callable[..., Any]]] = [
            (torch, "compile", self._compile),
            (nn.Module, "__call__", self._call),
            (nn.Module, "train", self._train),
            (nn.Module, "state_dict", self._state_dict),
            (torch.no_grad, "__enter__", self._no_grad),
            (torch.inference_mode, "__enter__", self._no_grad),
            (torch.Tensor, "requires_grad_", self._requires_grad),
            (torch.Tensor, "__setattr__", self._set_attribute),
            (*patch_points.RUN_BACKWARD, self._backward),
            (*patch_points.OPTIMIZER_CREATED, self._optimizer_created),
            (DataLoader, "__init__", self._loader_created),
            (DataLoader, "__iter__", self._iterate),
        ]
        contexts.enter_context(
            patched([(o, name, self._around(getattr(o, name), h)) for o, name, h in hooks])
        )
        contexts.enter_context(self.phases.tracker.watching())
        register_optimizer_step_post_hook(self._after_step)
        gpu.simulator.step_hooks.append(self._after_step)

    def _around(self, function: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or os.getpid() != self._pid:
                return function(*args, **kwargs)
            return hook(function, *args, **kwargs)

        return call

    def _compile(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not args and kwargs.get("model") is None:  # as a decorator with options
            return functools.partial(torch.compile, **{k: v for k, v in kwargs.items() if k != "model"})
        compiled = call(*args, **kwargs)
        self._updates.record(self._updates.records)  # from here on, compiled code needs every operator kept
        return compiled

    def _call(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        simulator, progress = self.simulator, self.progress
        if simulator.in_model or backward_is_running() or next(module.parameters(), None) is None:
            return call(module, *args, **kwargs)
        if module not in self.models:
            self._add_model(module)
        self._prepared.sites.note_stack()
        is_trained = any(weight.requires_grad for weight in module.parameters())
        if torch.is_grad_enabled() and is_trained:
            progress.training_calls += 1
            self.phases.enter("forward")
            self._updates.note_training_call(module, args, kwargs)
            if not self._is_on_typical:
                self.note_inputs(module, args, kwargs)
            self._prepared.sites.training = own_code.stack()
        elif is_trained and (not module.training or self.phases.current != "forward"):
            progress.inference_calls += 1
            self.phases.enter(EVALUATION)
            self._updates.begin("forward", may_be_occasional=True)
            self.evaluated = True
            self._prepared.saw_eval_mode |= not module.training
        else:  # a frozen model, such as a teacher
            self._updates.begin("forward", may_be_occasional=True)
            if not self._is_on_typical:
                self.frozen_inputs.add(size_of({"": [*args], **kwargs}, reads_values=False))
            progress.inference_calls += 1
        self._stop_if_out_of_time()
        simulator.in_model = True
        try:
            return call(module, *args, **kwargs)
        finally:
            simulator.in_model = False

    def _add_model(self, model: nn.Module) -> None:
        self.models.add(model)
        self.progress.has_model = self.simulator.stepping = True
        self.skips_layers |= keep_every_layer(model)
        self.simulator.hide_values(
            weight for weight in model.parameters() if not nn.parameter.is_lazy(weight)
        )
        self.phases.add_model(model)

    def _train(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._prepared.sites.note_stack()
        return call(*args, **kwargs)

    def _state_dict(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if "destination" not in kwargs:  # which a module passes to its children
            self._updates.note_state_dict()
        return call(*args, **kwargs)

    def note_generation(self, line: str) -> None:
        self.generated_at = self.generated_at or line
        if not self._mean.is_done:
            self.generations.setdefault(self._updates.feed, line)

    def _no_grad(self, call: Callable[..., Any], context: object) -> Any:
        self._prepared.sites.note_no_grad(depth=2)
        return call(context)

    def _requires_grad(
        self, call: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        self.later_changes.note_requires_grad(tensor)
        return call(tensor, *args, **kwargs)

    def _set_attribute(self, call: Callable[..., None], tensor: torch.Tensor, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.later_changes.note_requires_grad(tensor)
        call(tensor, name, value)

    def _backward(self, call: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if backward_is_running() or not kwargs.get("accumulate_grad", True):
            return call(outputs, *args, **kwargs)
        if any(version(weight) != before for weight, before in self._by_hand):
            self._end_update()
        reached = leaves(outputs)
        trained = [leaf for leaf in reached if isinstance(leaf, nn.Parameter)] or reached
        del reached
        if trained and not any(self.simulator.on_gpu(weight) for weight in trained):
            self._fail(f"the script trains on the CPU, although it was offered {self._orders.target.name}.")
        self._passes, self._passes_in_update = self._passes + 1, self._passes_in_update + 1
        if self._passes_in_update > _MOST_PASSES_PER_UPDATE:
            self._fail(f"the script ran {_MOST_PASSES_PER_UPDATE:,} backward passes with no optimizer step.")
        self.later_changes.note_trained(trained)
        self.phases.label_parameters([*trained, *self.tensors()])
        self.phases.enter("forward")
        self.phases.enter("backward")
        self._updates.begin("backward")
        result = call(outputs, *args, **kwargs)
        self._updates.end_backward(len(trained))
        self.phases.label_gradients(trained)
        self.phases.enter("optimizer")
        self._by_hand = [] if self._prepared.optimizers else [(weight, version(weight)) for weight in trained]
        return result

    def _optimizer_created(self, call: Callable[..., None], optimizer: torch.optim.Optimizer) -> None:
        call(optimizer)
        self._prepared.optimizers.add(optimizer)
        self.progress.has_model = True

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not (self._passes or self.progress.training_calls):
            return  # a step before any gradient, as to silence a scheduler's warning
        self._updates.end_step()
        self._prepared.steps[id(optimizer)] += 1
        self.optimizers[id(optimizer)] = optimizer
        self.phases.label_state(self.optimizers.values())
        if max(self._prepared.steps.values()) > self.progress.updates:
            self._end_update()

    def _end_update(self) -> None:
        self.progress.updates += 1
        self._send("updates", self.progress.updates)
        self.accumulation, self._passes_in_update = max(self.accumulation, self._passes_in_update), 0
        update = self._updates.end_update()
        self._apply_compiler(list(update.segments()))
        self.phases.end_update()
        if self._boosted:
            self._boosted.end_update()
        self._mean.add(update, is_steady=self._updates.records)
        if self._is_on_typical:
            self.typical_updates += 1
            if self._mean.is_done and (self._answer or self._mean.is_largest(update)):
                self._end_typical()
        else:
            self._settle()
        is_covered = all(feed.is_covered for feed in self._training_feeds())
        self._updates.record(not self._mean.is_done and (is_covered or self._is_on_typical))
        if self.has_seen_training and (self._answer or not self._has_more_to_show()):
            self._stop()
        self._stop_if_out_of_time()

    def _has_more_to_show(self) -> bool:
        return self.awaits_validation or bool(self._prepared.pending(self))

    def _apply_compiler(self, segments: list[Segment]) -> None:
        """Give the latest allocations and these segments their compiled form, or end the script."""
        compiler = self.gpu.compiler
        if not compiler.may_compile:
            return
        if compiler.was_called and not self._orders.boosts and answer.shapes_vary(self):
            compiler.cannot_predict("compiled code depends on the shapes that it has seen, which vary")
        try:
            phases = self.phases.compile(compiler, [Phase(part.name, part.ops) for part in segments])
        except Unpredictable as error:
            self._give_up(str(error))
        for part, phase in zip(segments, phases, strict=True):
            part.ops = phase.ops

    def _settle(self) -> None:
        """Note an update that had the largest batches. After enough of them, go on to the typical ones."""
        updates = self.progress.updates
        fetched = [feed for feed in self.feeds.values() if feed.latest and feed.latest.updates == updates - 1]
        training = [feed for feed in fetched if feed.trains]
        if updates > 1 and all(feed.is_covered for feed in training):
            self.settled.append((self.simulator.alloc_trace.live_bytes, self.latest_inputs))
        has_batches = training or max(self._passes, updates) >= _BATCHES_WITHOUT_LOADER
        is_enough = len(self.settled) >= _SETTLED_UPDATES and has_batches
        if is_enough and self._training_seen_at is None:
            self._training_seen_at = time.monotonic()
            self._begin_typical()

    def _training_feeds(self) -> list[Feed]:
        """The loaders of the latest updates. After the first update, a loader's use may not be known yet."""
        updates = self.progress.updates
        recent = (feed for feed in self.feeds.values() if feed.latest and feed.latest.updates >= updates - 2)
        return [feed for feed in recent if feed.trains or (updates == 1 and not feed.evaluates)]

    def _training_sample(self) -> list[Any]:
        feeds = self._training_feeds()
        return [batch for feed in feeds if feed.typical for batch in feed.typical.first]

    def _begin_typical(self) -> None:
        if not self._orders.target.is_named:  # no time is predicted
            self._mean.is_done = True
            return
        if not self._has_more_to_show():
            self._answer, self.progress.has_peak = self._memory_row(False, None), True
            self.report(has_ended=False)  # in case the process does not live to give a time
        self._mean.start(self._training_feeds(), self.simulator)
        if not self._mean.is_done:
            self._is_on_typical, self.typical_span = True, slice(len(self.simulator.alloc_trace.events), None)
        self._training_seen_at = time.monotonic()

    def _end_typical(self) -> None:
        self.typical_span = slice(self.typical_span.start, len(self.simulator.alloc_trace.events))
        self._is_on_typical, self._training_seen_at = False, time.monotonic()

    @property
    def has_seen_training(self) -> bool:
        return self._training_seen_at is not None and not self._is_on_typical

    def _stop_if_out_of_time(self) -> None:
        """Limit the search for what is pending. An evaluation that has begun runs to its end."""
        if self._training_seen_at is None or self.awaits_validation or self.phases.current == EVALUATION:
            return
        if self._is_on_typical:
            return
        share = (time.monotonic() - self._training_seen_at) / self._orders.scan_s
        has_tried_cut = self.progress.training_calls > self._calls_when_cut + _CALLS_AFTER_CUT
        if share > 1 and self.progress.ends_epochs and has_tried_cut:
            self._stop()
        if share > _UNCUT_SHARE and not self.progress.ends_epochs:
            self.progress.ends_epochs, self._calls_when_cut = True, self.progress.training_calls

    def _loader_created(self, call: Callable[..., None], loader: Any, *args: Any, **kwargs: Any) -> None:
        call(loader, *args, **kwargs)
        self._prepared.sites.note_stack()
        self._prepared.loaders[loader] = own_code.stack()

    def _iterate(self, call: Callable[..., Any], loader: Any) -> Batches:
        (feed := self.feed_of(loader)).is_used = True
        return Batches(feed, self._updates.note_batch)

    def report(self, error: BaseException | None = None, has_ended: bool = True) -> None:
        """Send the row, or the reason why there is none. The parent explains an ordinary failure."""
        refusal = error if isinstance(error, UnsupportedError) else error and needs_real_gpu(error)
        if self._training_seen_at is not None or (self.progress.updates and error is None):
            row, changes = self._answer or self._memory_row(has_ended and error is None, refusal or error)
            outcome = Outcome(row=row.model_copy(deep=True))
            if has_ended and self._mean.feeds is None:  # its few updates may be all that is needed
                self._mean.start(self._training_feeds(), self.simulator)
            assert outcome.row
            if error and self._is_on_typical and not self._mean.is_done:
                failure = f"the script failed on its typical batches: {summary(refusal or error, 200)}"
                outcome.row.observed.setdefault("untimed", failure.removesuffix("."))
            timing.add_time(outcome.row, self._orders, self, self._mean, changes)
            boosted, target = self._boosted, self._orders.target
            if reason := boosted and boosted.why_untimed(outcome.row, target, self.has_trainer):
                outcome.row = row.model_copy(update={"observed": row.observed | {"untimed": reason}})
        elif error and self.gpu.compiler.may_compile and self.gpu.compiler.was_called:
            failure = f"its compiled code fails on the simulated GPU ({summary(error, 200)})"
            outcome = Outcome(eager_because=self.gpu.compiler.doubt or failure)
        elif refusal:
            outcome = Outcome(status="unsupported", reason=str(refusal))
        elif error is None:
            seen = f"{self.progress.training_calls:,} calls of a model and {self._passes:,} backward passes"
            outcome = Outcome(
                status="error", reason=f"the script never stepped an optimizer. It made {seen}."
            )
        else:
            return
        self._send("estimated", outcome.model_dump(mode="json"))

    def _memory_row(self, has_ended: bool, error: BaseException | None) -> tuple[Row, list[str]]:
        """Return the row without its time, and the signs that the script's later steps are different."""
        self._apply_compiler([])
        pending = [f"{text}." for text in self._prepared.pending(self, has_ended)]
        changes = [] if has_ended and not self.progress.ends_epochs else self._doubts_about_later()
        row = answer.fill(self._orders, self, pending + changes, error)
        row.observed |= self._boosted.observations() if self._boosted else {}
        return row, changes

    def _doubts_about_later(self) -> list[str]:
        for feed in self.feeds.values():
            if feed.trains and not self.has_trainer:
                self.later_changes.note_training_loader(self._prepared.loaders.get(feed.loader, []))
        return list(self.later_changes.doubts(self.models))

    def _fail(self, reason: str) -> NoReturn:
        self._end_with(Outcome(status="error", reason=reason))

    def _give_up(self, reason: str) -> NoReturn:
        """End the script, since its compiled or boosted steps cannot be predicted."""
        self._end_with(Outcome(eager_because=self.gpu.compiler.doubt or reason))

    def _end_with(self, outcome: Outcome) -> NoReturn:
        self._send("estimated", outcome.model_dump(mode="json"))
        self._exit()

    def _stop(self) -> NoReturn:
        self.report(has_ended=False)
        self._exit()

    def _exit(self) -> NoReturn:
        """End the process at once, so that no `finally` saves or reports a model without values."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        os._exit(0)
