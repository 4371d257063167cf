"""The simulated GPU's `torch.compile`. Compiled code runs eagerly, and its traces are then rewritten."""

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from stepbench.axes.compile import asks_for_cuda_graphs
from stepbench.base.patches import patched
from stepbench.compat.dispatcher import call_composite
from stepbench.compat.fake_cuda import is_compile_disabled
from stepbench.compat.modules import CALL_METHOD, METHOD_COMPILER, without_global_forward_hooks
from stepbench.simulator.compiled.calls import Calls
from stepbench.simulator.compiled.rewrite import rewrite
from stepbench.simulator.device.cuda_stubs import sees_gpu
from stepbench.simulator.device.simulator import Simulator
from stepbench.simulator.memory.alloc_trace import Event
from stepbench.simulator.time.records import Phase

_PREDICTED: dict[str, tuple[object, ...]] = {
    "backend": ("inductor",),
    "mode": (None, "default", "reduce-overhead"),
    "options": (None, {}),
}
_is_compiling = torch.compiler.is_compiling


class Compiler(Calls):
    """Stands in for `torch.compile`, and gives the traces of the compiled step."""

    def __init__(self, simulator: Simulator, is_on: bool, has_bf16: bool) -> None:
        """Unless `is_on`, compiled code is taken for eager code."""
        super().__init__(simulator, has_bf16)
        self._is_on = is_on
        self.was_called = False  # whether a step has called compiled code
        self._has_used_dynamo = False
        self.asks_for_cuda_graphs = False  # whether any call of torch.compile has
        self.has_called_function = False  # a compiled one other than a module's own, outside any capture
        self._traced: set[object] = set()  # the code that Dynamo has been through

    def rewrite(self, events: Sequence[Event], phases: Sequence[Phase]) -> tuple[list[Event], list[Phase]]:
        """Return the allocations and the operators as the compiled step has them.

        `events` are the latest of the allocation trace, and cover whole passes that `op_trace` has recorded.
        `phases` may be any of those passes.
        """
        return rewrite(events, self.drain(len(events)), phases)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Within the context, `torch.compile` only marks the calls of its result.

        In those, `torch.compiler.is_compiling()` is true, so that transformers builds the masks that it
        builds under Dynamo.
        """

        def is_compiling() -> bool:
            return self.is_compiled() and sees_gpu(sys._getframe(1))

        compile = functools.partial(self._compile, torch.compile)
        patches = [(torch, "compile", compile), (torch.compiler, "is_compiling", is_compiling)]
        with torch.compiler.set_stance("force_eager"), patched(patches), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
            yield

    @contextlib.contextmanager
    def with_dynamo(self) -> Iterator[None]:
        """Let Dynamo really trace within the context. Its backend must run the graph inside `compiled`.

        The simulator's own hooks on modules would be graph breaks.
        """
        from stepbench.compat import dynamo  # slow to import

        real = [(torch.compiler, "is_compiling", _is_compiling)]
        with torch.compiler.set_stance("default"), patched(real), without_global_forward_hooks():
            if not self._has_used_dynamo:
                self._has_used_dynamo = True
                dynamo.forget_trace_rules()
            yield

    def rms_norm(self, eager: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run RMSNorm as `eager` does, but in compiled code as separate operators, which are then fused."""
        if self.is_compiled():
            return call_composite(torch.ops.aten.rms_norm.default, *args, **kwargs)
        return eager(*args, **kwargs)

    def _require_one_graph(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Let Dynamo trace the call. After a graph break, any part of it may run eagerly."""
        from stepbench.compat.dynamo import first_graph_break  # slow to import

        with self._simulator.paused(), self.with_dynamo():
            if reason := first_graph_break(function, *args, **kwargs):
                self.cannot_predict(f"on the simulated GPU, Dynamo finds a graph break: {reason}")

    def _compile(self, real: Callable[..., Any], model: Any = None, **options: Any) -> Any:
        if model is None:
            return functools.partial(self._compile, real, **options)
        compiled = real(model, **options)
        if compiled is model or is_compile_disabled():
            return compiled
        self.may_compile |= self._is_on
        self.asks_for_cuda_graphs |= asks_for_cuda_graphs(options.get("mode") or "default")
        if not isinstance(compiled, torch.nn.Module):
            return self._marked(compiled, model, options) if inspect.isfunction(compiled) else compiled
        compiled.forward = self._marked(compiled.forward, model.forward, options)
        # Lightning takes the wrapper apart, and compiles the model's methods with this.
        vars(compiled)[METHOD_COMPILER] = lambda method: self._marked(method, method, options)
        return compiled

    def _marked(self, function: Any, original: Any, options: dict[str, Any]) -> Callable[..., Any]:
        """Return the function with each call marked as compiled code. Dynamo would trace `original`."""
        kind = getattr(original, "__code__", original)  # a model's blocks share theirs
        is_function = getattr(original, "__name__", None) not in ("forward", CALL_METHOD)
        if isinstance(owner := getattr(original, "__self__", None), torch.nn.Module):
            kind = kind, type(owner)  # `Module.compile` compiles the same method for every class
        unknown = [key for key, known in _PREDICTED.items() if options.get(key, known[0]) not in known]

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return original(*args, **kwargs)
            # A script's first step may begin in compiled code.
            is_in_step = self._simulator.stepping or self._simulator.guesses
            self.was_called |= is_in_step
            self.has_called_function |= is_function and not self._capture
            if not (self._is_on and is_in_step):
                return function(*args, **kwargs)
            if unknown:
                self.cannot_predict(f"torch.compile has {unknown[0]}={options[unknown[0]]!r}")
            if (key := (kind, torch.is_grad_enabled())) not in self._traced and not self.doubt:
                self._traced.add(key)
                self._require_one_graph(original, args, kwargs)
            # AOTAutograd traces the backward pass under the autocast of the call.
            autocast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
            with self.compiled(asks_for_cuda_graphs(options.get("mode") or "default"), autocast):
                return function(*args, **kwargs)

        return call
