"""The hooks of a boosted script: on module calls, backward passes, clipping and optimizer steps.

As in `watch`, each only calls the original while Dynamo traces it.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from stepbench.compat import dynamo_hooks, patch_points
from stepbench.compat.autograd_graph import backward_is_running
from stepbench.compat.flags import Modes
from stepbench.compat.function_mode import has_user_mode, in_functorch_transform
from stepbench.introspection.trees import tensors_in
from stepbench.script.boost.pace import Stage
from stepbench.script.boost.training import Say, Training, layers_of
from stepbench.script.imports import after_import
from stepbench.spec.boost_orders import BoostOrders

_WAIT_PER_LOSS = 10
_USUAL_CLIPPING = {"norm_type": 2.0, "error_if_nonfinite": False, "foreach": None}
_UNDER_A_MODE = "the script calls its model under a mode, a function transform, or anomaly detection"


class Session:
    """Follows the one thread that trains, and gives its events to the current `Training`."""

    def __init__(self, orders: BoostOrders, say: Say) -> None:
        self._orders, self._say = orders, say
        self._hooks = (_never_compiled(self._before_step), _never_compiled(self._after_step))
        self.trainings = [Training(orders.without, say, self._hooks, wait_s=0, fp8=orders.fp8)]
        self._released = weakref.WeakSet[nn.Module]()  # models that we have let go of with their optimizer
        self._thread: int | None = threading.get_ident()  # None once the session has ended
        self._is_inside = False  # a module's call or a backward pass is running
        self._lead: Callable[[], Optimizer | None] = lambda: None  # the optimizer whose update ends a step
        self._others = weakref.WeakSet[Optimizer]()  # that have stepped since it did
        self._put_back: Callable[[], None] | None = None
        self._patches = contextlib.ExitStack()
        # If set, they are told of each outermost call that the script makes, and of the end of each step.
        self.on_call: Callable[[nn.Module, Any, Any], None] | None = None
        self.on_step: Callable[[Training, Optimizer], None] | None = None

    def install(self) -> None:
        dynamo_hooks.never_compile(is_dynamo_compiling, nor_its_callees=True)
        self.patch(nn.Module, "__call__", self._hook_modules)
        self.patch(*patch_points.RUN_BACKWARD, self._hook_backward)
        self.patch(nn.utils, "clip_grad_norm_", self._hook_clipping)
        self._patches.enter_context(register_optimizer_step_pre_hook(self._hooks[0]))
        self._patches.enter_context(register_optimizer_step_post_hook(self._hooks[1]))
        after_import("transformers.trainer", self._adapt_trainer)

    def _adapt_trainer(self) -> None:
        if self._thread is not None:
            from stepbench.script.boost.trainer import TrainerAdapter

            TrainerAdapter(self.patch, lambda: self.trainings[-1])

    def end(self) -> None:
        """Let all that follows run as written."""
        self.forget()
        self.trainings[-1].end()
        self._patches.close()

    def forget(self) -> None:
        """Ignore all events from now on, as in a forked child."""
        self._thread = None

    def patch(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        """Replace a function by `wrap(function)`, until the session ends."""
        original = getattr(owner, name)
        wrapper = functools.wraps(original)(wrap(original))
        dynamo_hooks.never_compile(wrapper, nor_its_callees=False)
        setattr(owner, name, wrapper)

        @self._patches.callback
        def restore() -> None:
            if getattr(owner, name) is wrapper:  # otherwise it is wrapped again, and only passes calls on
                setattr(owner, name, original)

    def _hook_modules(self, original: Callable[..., Any]) -> Callable[..., Any]:
        session = self

        def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:  # torch's profiler reads `self`
            if is_dynamo_compiling() or session._is_inside or threading.get_ident() != session._thread:
                return original(self, *args, **kwargs)
            if dynamo_hooks.frame_callback():  # the script's own compiled function is making the call
                return original(self, *args, **kwargs)
            session._is_inside = True
            try:
                layers = session._layers_to_boost(self, args, kwargs)
                if layers is None:
                    with session.trainings[-1].timing_as_written((args, kwargs)):
                        return original(self, *args, **kwargs)
                return session.trainings[-1].call(
                    layers, lambda: original(self, *args, **kwargs), args, kwargs
                )
            finally:
                session._is_inside = False

        return call

    def _layers_to_boost(self, module: nn.Module, args: Any, kwargs: Any) -> list[nn.Module] | None:
        """Note an outermost call. Returns the model with its wrappers, or None if it is to run as written."""
        training = self.trainings[-1]
        if (engine := training.engine) and engine.is_busy:
            return None
        if self.on_call:
            self.on_call(module, args, kwargs)
        if engine and not engine.is_recording:
            engine.close()
        model = (layers := layers_of(module))[-1]
        if not torch.is_grad_enabled():
            training.note_call_without_gradients(model)
            return None
        training.engage_if_due()
        if training.is_boosted and model in training.modes:
            if training.engine and training.engine.is_recording:
                return layers
            if is_plain_call(args, kwargs):
                return layers
            training.findings.why_no_pass = _UNDER_A_MODE
        training.note_call(layers)
        return None

    def _hook_backward(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(*args, **kwargs)
            with self._backward(args, kwargs.get("accumulate_grad", True)):
                return original(*args, **kwargs)

        return run_backward

    @contextlib.contextmanager
    def _backward(self, args: Any, accumulates: bool) -> Iterator[None]:
        """The context of a backward pass. `args` are its outputs, their gradients, and two flags."""
        if self._thread not in (None, threading.get_ident()) and not dynamo_hooks.compiling():
            self._follow_this_thread()
        training = self.trainings[-1]
        engine = training.engine
        if threading.get_ident() != self._thread or dynamo_hooks.compiling():
            yield
            return
        is_scripts = not (engine and engine.is_busy)
        is_outermost = not self._is_inside
        if is_scripts and (is_outermost or args[3]):  # a reentrant checkpoint's own is neither
            training.note_backward(accumulates, retains=bool(args[2]), creates=bool(args[3]))
        self._is_inside = True
        try:
            with (
                engine.backward(args[0], accumulates) if engine and is_outermost else contextlib.nullcontext()
            ):
                yield
        finally:
            self._is_inside = not is_outermost

    def _hook_clipping(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def clip(parameters: Any, max_norm: Any, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or threading.get_ident() != self._thread or self._is_inside:
                return original(parameters, max_norm, *args, **kwargs)
            engine = self.trainings[-1].engine
            options = dict(zip(_USUAL_CLIPPING, args, strict=False)) | kwargs
            is_usual = len(args) <= len(_USUAL_CLIPPING) and _USUAL_CLIPPING | options == _USUAL_CLIPPING
            if engine and is_usual and not engine.is_recording and not isinstance(parameters, Tensor):
                parameters = list(parameters) or parameters  # torch warns of an empty generator
                with torch.no_grad():
                    if (norm := engine.grad_buffer.clip(parameters, float(max_norm))) is not None:
                        return norm
            return original(parameters, max_norm, *args, **kwargs)

        return clip

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        training = self.trainings[-1]
        if not self._is_ours(training):
            return None
        if training.engine and not training.engine.is_busy:
            training.engine.close("the script updates between the model's call and its backward pass")
        if not (training.is_boosted and training.update):
            return None
        if reason := training.update.unsupported_reason(optimizer):
            training.findings.why_no_update = reason
        elif closure := kwargs.get("closure") or next(iter(args[1:]), None):

            def then_update() -> Any:
                loss = closure()
                self._update(training, optimizer)
                return loss

            return args[:1], {"closure": then_update}
        else:
            self._update(training, optimizer)
        return None

    def _update(self, training: Training, optimizer: Optimizer) -> None:
        if training.update:
            result = training.update.step(optimizer)
            if isinstance(result, str):
                training.findings.why_no_update = result
            else:
                self._put_back = result
                training.findings.updates += 1

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        training = self.trainings[-1]
        if not self._is_ours(training):
            return
        put_back, self._put_back = self._put_back, None
        if put_back:
            put_back()
        if self._lead() is not optimizer:
            if self._lead() is not None and optimizer not in self._others:
                self._others.add(optimizer)
                return
            self._lead = weakref.ref(optimizer, self._on_optimizer_freed)
        self._others.clear()
        if training.is_abandoned:
            training = self._begin_training()
        training.end_step(optimizer)
        if self.on_step:
            self.on_step(training, optimizer)

    def _is_ours(self, training: Training) -> bool:
        """Whether to act on an optimizer's step. One inside a backward pass may be in another thread."""
        if training.update and training.update.is_checking:
            return False
        in_backward = self._thread is not None and self._is_inside and backward_is_running()
        return in_backward or threading.get_ident() == self._thread

    def _follow_this_thread(self) -> None:
        """Turn to a thread that runs a backward pass, unless ours is alive and has begun to train."""
        is_alive = any(thread.ident == self._thread for thread in threading.enumerate())
        if not (self._is_inside or (is_alive and self.trainings[-1].pace.updates)):
            self._thread = threading.get_ident()
            self._begin_training()

    def _on_optimizer_freed(self, _: object) -> None:
        """Let go of the model, which the script may be deleting to make room for another.

        A model that has outlived an optimizer before is kept, since it would be compiled again each time.
        """
        training = self.trainings[-1]
        if self._thread is None:  # the session has ended, and Python may have cleared this module's globals
            return
        if threading.get_ident() != self._thread or self._is_inside or training.pace.stage is Stage.OBSERVING:
            return
        if self._released.isdisjoint(training.modes) and (
            not training.engine or training.engine.is_between_calls
        ):
            self._released |= training.modes
            self._begin_training()

    def _begin_training(self) -> Training:
        """End the current training. If short ones keep losing time to compiling, the next one has to wait."""
        self.trainings[-1].end()
        decided = [training for training in self.trainings if training.findings.is_decided]
        lost_s = -sum(training.pace.saved_s() for training in decided) if len(decided) > 1 else 0.0
        following = Training(
            self._orders.without, self._say, self._hooks, _WAIT_PER_LOSS * lost_s, fp8=self._orders.fp8
        )
        # Of those that never got as far as a decision, the longest says enough.
        self.trainings = [*(decided or [max(self.trainings, key=lambda t: t.pace.updates)]), following]
        return following


def _never_compiled(hook: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        return None if is_dynamo_compiling() else hook(*args)

    dynamo_hooks.never_compile(call, nor_its_callees=True)
    return call


def is_plain_call(args: Any, kwargs: Any) -> bool:
    """Whether a call computes on real tensors, with nothing of the script's watching or capturing it."""
    tensors = [tensor for tensor in tensors_in((args, kwargs)) if type(tensor) is Tensor]
    if Modes.now(torch.device("cpu")).dispatch_modes or has_user_mode() or in_functorch_transform():
        return False
    if torch.is_anomaly_enabled() or torch.jit.is_tracing() or not tensors:  # type: ignore[attr-defined]
        return False
    return not (any(tensor.is_cuda for tensor in tensors) and torch.cuda.is_current_stream_capturing())
