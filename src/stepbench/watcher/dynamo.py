"""Living beside torch.compile unseen. All of the watcher's use of Dynamo's internals is here."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._guards import CompileContext


def never_compile(function: Callable[..., Any], *, nor_its_callees: bool) -> None:
    """Dynamo may still inline it. Unlike torch.compiler.disable, this breaks no graph."""
    callees = _FrameAction.SKIP if nor_its_callees else _FrameAction.DEFAULT
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, callees))


def compiling() -> bool:
    """The compiler runs modules and backward passes of its own, on fake tensors."""
    return CompileContext.try_get() is not None


def compilations() -> int:
    from stepbench.meters.compiler import activity  # imports Dynamo, which the script has done by now

    return activity().graphs


def around_compiled_functions(
    make_hook: Callable[[], Callable[[], Callable[[], None]]], unwrap: Callable[[Any], Any]
) -> None:
    """Dynamo calls each function's hook on entry, and what that returns on exit, outside any graph."""
    context: Any = torch._dynamo.eval_frame.OptimizeContext
    compile_function = context.__call__

    @functools.wraps(compile_function)
    def with_hook(self: Any, function: Any) -> Any:
        self.enter_exit_hooks.append(make_hook())
        return compile_function(self, unwrap(function))

    context.__call__ = with_hook
    never_compile(with_hook, nor_its_callees=False)
