"""What `compile_step` needs of Dynamo's and Inductor's internals."""

import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
from torch import Tensor, fx
from torch._C._dynamo import eval_frame
from torch._dynamo import exc
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.variables.functions import WrapperUserFunctionVariable

from stepbench.base.errors import UnsupportedError
from stepbench.base.folders import LIBRARIES

_VERSIONS_PER_REGION = 32
# The Dynamo settings that keep a trace equal to eager code.
EXACT_TRACING: dict[str, Any] = {
    "suppress_errors": False,
    "use_numpy_random_stream": True,  # or NumPy's random numbers become torch's
    "skip_nnmodule_hook_guards": False,  # or a block shares the code of one that lacks its hooks
    "skip_tensor_guards_with_matching_dict_tags": False,  # or an unfrozen parameter may get no gradient
    "optimize_ddp": False,  # or inside DDP's forward, the backend gets pieces of the graph
}
_EXACT_BACKWARD = {
    "backward_pass_autocast": "off",  # or a part that opts out of autocast is cast all the same
    "force_non_lazy_backward_lowering": True,  # or compiling fails mid-backward, too late to fall back
}
_set_lru_cache: Any = vars(eval_frame)["_set_lru_cache"]
_oldest_first: list[None] = []  # an entry for each open `oldest_code_first`
_serial = itertools.count()
# What Dynamo does with a frame, and with the frames that it calls.
_SKIP = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
_TRACE = eval_frame._FrameExecStrategy(eval_frame._FrameAction.DEFAULT, eval_frame._FrameAction.DEFAULT)

IsLibrary = Callable[[str], bool]  # whether a module, by its name, is not the user's own
SizeEvaluator = Callable[[Sequence[Any], Sequence[Any]], list[int]]


class LikeEager(NamedTuple):
    """The ways in which compiled code is to behave as eager code does, each at a small cost."""

    random: bool = False  # it draws the same random numbers
    autograd: bool = False  # it allows `retain_graph`, and forward passes of other shapes before a backward


def _call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of the function with its own code object, and so with its own cache in Dynamo.

    Dynamo keeps compiled versions, and what it has learned about dynamic shapes, for each code object.
    """
    name = f"region_{next(_serial)}"
    return types.FunctionType(function.__code__.replace(co_name=name, co_qualname=name), function.__globals__)


def compiled_caller(
    backend: Any, failures: dict[str, str], reason_for: Callable[[Exception], str], is_library: IsLibrary
) -> Callable[..., Any]:
    """A compiled `call(forward, *args, **kwargs)`, in which a frame that fails to compile runs eagerly.

    `reason_for(error)` then goes into `failures["compile"]`, and nothing more is compiled while it is there.
    Dynamo's own `suppress_errors` would only log the error. It would also never compile that code again, even
    if the cause was one bad batch.
    """
    context: Any = torch._dynamo.optimize(backend)
    convert: Any = getattr(context, "callback", None)  # there is none if Dynamo is disabled
    skipped: list[types.CodeType] = []  # by Dynamo, for good, in the current call

    def convert_or_skip(frame: Any, *args: Any, **kwargs: Any) -> Any:
        if "compile" not in failures:
            try:
                with caches_untraced(is_library):
                    result = convert(frame, *args, **kwargs)
                if result.guarded_code is None and result.apply_to_code:
                    skipped.append(frame.f_code)
                return result
            except Exception as error:
                failures.setdefault("compile", reason_for(compiler_error(error)))
        return ConvertFrameReturn(_SKIP, apply_to_code=False)

    convert_or_skip._torchdynamo_orig_backend = convert  # type: ignore[attr-defined]
    context.callback = convert_or_skip
    compiled = context(with_own_code(_call))

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return compiled(*args, **kwargs)
        except Exception:  # Dynamo gives up on code that raises, though the next batch may not
            for code in skipped:
                eval_frame.set_code_exec_strategy(code, _TRACE)
            raise
        finally:
            skipped.clear()

    return call


def caches_untraced(is_library: IsLibrary) -> contextlib.AbstractContextManager[Any]:
    """Make each call of the user's `functools.cache` functions a graph break. Dynamo ignores their caches."""
    call_function = WrapperUserFunctionVariable.call_function

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(self.wrapper_obj, "cache_info") and not is_library(self.wrapper_obj.__module__):
            exc.unimplemented(gb_type="call of a cached function", context="", explanation="", hints=[])
        return call_function(self, *args, **kwargs)

    return mock.patch.object(WrapperUserFunctionVariable, "call_function", call)


def unguarded_read() -> str | None:
    """What the traced code reads that Dynamo treats as a constant with no guard. Call it in a backend."""
    for code in torch._guards.TracingContext.get().traced_code:
        if {"getenv", "environ"} & set(code.co_names) and not code.co_filename.startswith(LIBRARIES):
            return f"reads an environment variable in `{code.co_name}`"
    return None


def compiler_error(error: Exception) -> Exception:
    """The error without Dynamo's and Inductor's wrappers. It raises errors that no fallback should handle."""
    while isinstance(inner := getattr(error, "inner_exception", None), Exception):
        error = inner
    # Inductor raises the second to have Dynamo trace again.
    if isinstance(error, torch.OutOfMemoryError | exc.RestartAnalysis):
        raise error
    if isinstance(error, exc.InternalTorchDynamoError) and str(error).startswith("OutOfMemoryError"):
        raise torch.OutOfMemoryError(str(error)) from error
    if isinstance(error, exc.FailOnRecompileLimitHit):
        return UnsupportedError(f"the same code would be compiled more than {_VERSIONS_PER_REGION} times")
    return error


@contextlib.contextmanager
def settings(shapes_vary: bool, like_eager: LikeEager) -> Iterator[None]:
    """Configure the compiler for our compiled blocks. Shapes become dynamic only if they vary."""
    # Past the limit Dynamo would run eagerly, with only a log line.
    limit = {"recompile_limit": _VERSIONS_PER_REGION, "fail_on_recompile_limit_hit": True}
    dynamo = EXACT_TRACING | limit | {"automatic_dynamic_shapes": shapes_vary}
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._dynamo.config.patch(dynamo))
        stack.enter_context(torch._functorch.config.patch(_EXACT_BACKWARD))
        if like_eager.random:
            stack.enter_context(torch._inductor.config.patch(fallback_random=True))
        if like_eager.autograd:
            stack.enter_context(torch._functorch.config.patch(donated_buffer=False))
            stack.enter_context(oldest_code_first())  # so that a checkpoint recomputes with the same code
        yield


@contextlib.contextmanager
def oldest_code_first() -> Iterator[None]:
    """Have Dynamo try a function's compiled versions in their order, so that a call always gets the same one.

    By default it tries the latest first, which may be a dynamic one that also fits an earlier static shape.
    """
    _oldest_first.append(None)
    _set_lru_cache(False)
    try:
        yield
    finally:
        _oldest_first.pop()
        _set_lru_cache(not _oldest_first)


def mark_dynamic(tensor: Tensor, dims: Sequence[int]) -> None:
    """Have code that takes this tensor compiled for any size of these dimensions, where it can be."""
    torch._dynamo.maybe_mark_dynamic(tensor, list(dims))


def compile_graph(module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    """Compile an FX graph with Inductor."""
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, examples)  # type: ignore[return-value]


def cacheable(functions: Iterable[Any], version: str) -> contextlib.AbstractContextManager[None]:
    """Let AOTAutograd keep graphs that call these functions on disk, as it does those with torch's own.

    `version` must change with anything that the functions' traces depend on, apart from their arguments.
    """
    marked = {f"{function.__module__}.{function.__name__}": version for function in functions}
    earlier = torch._inductor.config.unsafe_marked_cacheable_functions
    return torch._inductor.config.patch(unsafe_marked_cacheable_functions=earlier | marked)  # type: ignore[no-any-return]


@functools.cache
def lower_as_concatenation(operator: Any) -> None:
    """Have Inductor treat the operator as a `cat` on the last dimension, with each part computed in place."""
    from torch._inductor import ir, lowering

    def lower(parts: list[Any]) -> Any:
        if all(map(ir.is_storage_and_layout, parts)):  # nothing to compute, so one kernel is best
            return lowering.cat(parts, -1)
        return ir.TensorBox(ir.ConcatKernel.create(parts, len(parts[0].get_size()) - 1))

    lowering.register_lowering(operator, type_promotion_kind=None)(lower)


def is_custom_operator(target: Any) -> bool:
    """Whether an FX node's target is a registered operator from outside ATen."""
    is_operator = isinstance(target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)
    return is_operator and not str(target).startswith("aten.")


def zero_stride_tensor(shape: Sequence[Any], dtype: torch.dtype, device: torch.device | None) -> Tensor:
    """A tensor of any shape with only one element in memory, for inputs that are never read."""
    return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)


def fake_inputs(kinds: Sequence[tuple[Any, torch.dtype]], device: torch.device | None) -> list[Tensor]:
    """Fake tensors for inputs that a backend adds to its graph, from shapes and dtypes.

    Sizes may be symbolic.
    """
    with torch._guards.TracingContext.get().fake_mode or contextlib.nullcontext():
        return [zero_stride_tensor(shape, dtype, device).requires_grad_() for shape, dtype in kinds]


def size_evaluator(inputs: Sequence[fx.Node]) -> SizeEvaluator | None:
    """A function that turns a symbolic shape into numbers, given the graph's real arguments.

    None if some size in the graph depends on tensor values.
    """
    if any(node.meta.get("unbacked_bindings") for first in inputs[:1] for node in first.graph.nodes):
        return None
    examples = (node.meta.get("example_value") for node in inputs)
    positions = {size.node.expr: at for at, size in enumerate(examples) if isinstance(size, torch.SymInt)}

    def evaluate(shape: Sequence[Any], args: Sequence[Any]) -> list[int]:
        values = {symbol: args[position] for symbol, position in positions.items()}
        return [size if isinstance(size, int) else int(size.node.expr.xreplace(values)) for size in shape]

    return evaluate
