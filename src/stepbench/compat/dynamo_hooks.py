"""Let the hooks of `stepbench watch` coexist with torch.compile without changing what it compiles.

This module loads inside the user's script, so importing it must not import Dynamo.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import (
    _FrameAction,
    _FrameExecStrategy,
    get_eval_frame_callback,
    set_code_exec_strategy,
)
from torch._guards import CompileContext

DYNAMO_MODULE = "torch._dynamo"  # `around_compiled_functions` works only once this has been imported


def never_compile(function: Callable[..., Any], *, nor_its_callees: bool) -> None:
    """Tell Dynamo never to compile the function's own frame.

    Dynamo may still inline the function. Unlike torch.compiler.disable, this causes no graph break.
    """
    callees = _FrameAction.SKIP if nor_its_callees else _FrameAction.DEFAULT
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, callees))


# Returns None or False unless the calling frame runs inside a function that torch.compile has wrapped.
frame_callback = get_eval_frame_callback


def compiling() -> bool:
    """Whether the compiler is at work on this thread. It runs modules and backward passes on fake tensors."""
    return CompileContext.try_get() is not None


def compilations() -> int:
    """Count the graphs that Dynamo has compiled in this process."""
    from stepbench.compat.dynamo import graph_count  # imports Dynamo, which the script has done by now

    return graph_count()


def uses_cuda_graphs() -> bool:
    """Whether Inductor runs compiled code in CUDA graphs, as with `mode="reduce-overhead"`."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if not trees or not torch.cuda.is_initialized():
        return False
    return trees.get_manager(torch.cuda.current_device(), create_if_none_exists=False) is not None


def around_compiled_functions(
    make_hook: Callable[[], Callable[[], Callable[[], None]]], unwrap: Callable[[Any], Any]
) -> None:
    """Run a hook around each call of every function that torch.compile wraps from now on.

    `make_hook` makes one hook for each function. Dynamo calls the hook on entry, and calls what the hook
    returns on exit, both outside any graph. `unwrap` may replace the function before it is compiled.
    """
    context: Any = torch._dynamo.eval_frame.OptimizeContext
    compile_function = context.__call__

    @functools.wraps(compile_function)
    def with_hook(self: Any, function: Any) -> Any:
        self.enter_exit_hooks.append(make_hook())
        return compile_function(self, unwrap(function))

    context.__call__ = with_hook
    never_compile(with_hook, nor_its_callees=False)
