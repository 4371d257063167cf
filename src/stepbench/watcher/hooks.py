"""Where the session is hooked into torch.

Global module hooks will not do: Dynamo traces them and warns, and they slow every module call. Each wrapper
here is a plain call of the original while Dynamo traces it, and takes its own frame out of tracebacks.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils.data import dataloader

from stepbench.watcher import dynamo
from stepbench.watcher.imports import after_import
from stepbench.watcher.session import CompiledFunction, Leave, Session

_Function = Callable[..., Any]
_Enter = Callable[[tuple[Any, ...], dict[str, Any]], Leave | None]


def install(session: Session) -> None:
    dynamo.never_compile(Session.guarded, nor_its_callees=True)
    dynamo.never_compile(is_dynamo_compiling, nor_its_callees=True)

    def hook(owner: Any, name: str, enter: _Enter) -> None:
        setattr(owner, name, _watched(session, getattr(owner, name), enter))

    dynamo.never_compile(_StandIn.__call__, nor_its_callees=False)
    _hook_modules(session)
    hook(dataloader.DataLoader, "__iter__", lambda args, _: session.enter_epoch(args[0]))
    hook(dataloader._BaseDataLoaderIter, "__next__", lambda args, _: session.enter_batch(args[0]))
    # Below backward() and grad(), which Dynamo knows by identity.
    hook(
        torch.autograd,
        "_engine_run_backward",
        lambda args, kwargs: session.enter_backward(args[0], kwargs.get("accumulate_grad", True)),
    )
    note_traced = _hook_optimizers(session)
    hook(
        torch.amp.GradScaler,
        "step",
        lambda args, kwargs: session.enter_update(args[1] if args[1:] else kwargs.get("optimizer")),
    )
    hook(torch.amp.GradScaler, "unscale_", lambda *_: session.enter_optimizer_work())
    clips = []
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        hook(torch.nn.utils, name, lambda *_: session.enter_optimizer_work())
        clips.append(getattr(torch.nn.utils, name))
        setattr(torch.nn.utils.clip_grad, name, clips[-1])
    after_import("torch._dynamo", lambda: session.guarded(_hook_compiler, session, note_traced, clips))


def _watched(session: Session, original: _Function, enter: _Enter) -> _Function:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        leave = session.guarded(enter, args, kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            session.guarded(_failed, session, leave, error)
            raise
        if leave:
            session.guarded(session.leave, leave, result, None)
        return result

    dynamo.never_compile(wrapper, nor_its_callees=False)
    return wrapper


def _failed(session: Session, leave: Leave | None, error: BaseException) -> None:
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
    if leave:
        session.leave(leave, None, error)


class _StandIn:
    """For a closure that is an object, whose attributes the optimizer may use."""

    def __init__(self, original: object, call: _Function) -> None:
        vars(self).update(_original=original, _call=call)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._original, name, value)


def _hook_modules(session: Session) -> None:
    original = torch.nn.Module.__call__
    outermost = _watched(session, original, lambda args, _: session.enter_module(args[0]))

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        try:
            return (original if session.ignores_modules else outermost)(*args, **kwargs)
        except BaseException as error:
            session.guarded(_failed, session, None, error)
            raise

    dynamo.never_compile(call, nor_its_callees=False)
    torch.nn.Module.__call__ = call  # type: ignore[method-assign]


def _hook_optimizers(session: Session) -> _Function:
    """Returns the function that Dynamo is to call while it traces a step."""
    base: Any = torch.optim.Optimizer
    wrap_step, set_up = base.profile_hook_step, base._patch_step_function

    def note_traced() -> bool:
        session.traced_optimizer()
        return True

    def watch_closure(closure: Any) -> Any:
        if not callable(closure):
            return closure
        watched = _watched(session, closure, lambda *_: session.enter_closure())
        return watched if inspect.isroutine(closure) else _StandIn(closure, watched)

    def watch_step(plain_step: _Function) -> _Function:
        original = wrap_step(plain_step)
        watched = _watched(session, original, lambda args, _: session.enter_optimizer(args[0]))

        @functools.wraps(original)
        def step(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                note_traced()
                return original(*args, **kwargs)
            if kwargs.get("closure"):
                kwargs["closure"] = watch_closure(kwargs["closure"])
            elif len(args) == 2 and takes_closure:
                args = (args[0], watch_closure(args[1]))
            try:
                return watched(*args, **kwargs)
            except BaseException as error:
                session.guarded(_failed, session, None, error)
                raise

        takes_closure = "closure" in inspect.signature(plain_step).parameters
        dynamo.never_compile(step, nor_its_callees=False)
        return step

    def made(optimizer: torch.optim.Optimizer) -> None:
        set_up(optimizer)
        if not is_dynamo_compiling():
            session.guarded(session.made_optimizer, optimizer)

    dynamo.never_compile(watch_closure, nor_its_callees=True)
    dynamo.never_compile(made, nor_its_callees=True)
    base.profile_hook_step, base._patch_step_function = staticmethod(watch_step), made
    return note_traced


def _hook_compiler(session: Session, note_traced: _Function, clips: list[Any]) -> None:
    torch.compiler.assume_constant_result(note_traced)  # so it runs at trace time, and leaves no trace

    def make_hook() -> Callable[[], Callable[[], None]]:
        function = CompiledFunction()

        def enter() -> Callable[[], None]:
            leave, handling = session.guarded(session.enter_compiled, function), sys.exception()

            def exit_() -> None:
                if leave:
                    error = sys.exception()
                    session.guarded(session.leave, leave, None, None if error is handling else error)

            return exit_

        return enter

    # torch.compile knows its own functions by their file, and would compile nothing of a wrapped one.
    dynamo.around_compiled_functions(
        make_hook, lambda function: function.__wrapped__ if any(function is c for c in clips) else function
    )
