"""What `compile_step` needs of Dynamo's and Inductor's internals."""

import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
from torch import Tensor, fx

_VERSIONS_PER_REGION = 32
_serial = itertools.count()

SizeEvaluator = Callable[[Sequence[Any], Sequence[Any]], list[int]]


def _call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def compiled_caller(backend: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps its versions, and what it learns of shapes, with the code. So each gets its own."""
    name = f"region_{next(_serial)}"
    function = types.FunctionType(_call.__code__.replace(co_name=name, co_qualname=name), globals())
    return torch.compile(function, backend=backend)


@contextlib.contextmanager
def settings(shapes_vary: bool) -> Iterator[None]:
    with (
        torch._dynamo.config.patch(
            automatic_dynamic_shapes=shapes_vary,
            recompile_limit=_VERSIONS_PER_REGION,
            fail_on_recompile_limit_hit=True,  # or it runs eagerly, with only a log line
            suppress_errors=False,
            skip_nnmodule_hook_guards=False,  # or a block shares the code of one that lacks its hooks
            skip_tensor_guards_with_matching_dict_tags=False,  # or an unfrozen weight may get no gradient
        ),
        # Otherwise the backward pass of a part that opts out of autocast is cast all the same.
        torch._functorch.config.patch(backward_pass_autocast="off"),
    ):
        yield


def compile_graph(module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, examples)  # type: ignore[return-value]


@functools.cache
def lower_as_concatenation(operator: Any) -> None:
    """Each part is computed straight into its place along the last dimension."""
    from torch._inductor import ir, lowering

    def lower(parts: list[Any]) -> Any:
        if all(map(ir.is_storage_and_layout, parts)):  # nothing to compute, so one kernel is best
            return lowering.cat(parts, -1)
        return ir.TensorBox(ir.ConcatKernel.create(parts, len(parts[0].get_size()) - 1))

    lowering.register_lowering(operator, type_promotion_kind=None)(lower)


def hollow(shape: Sequence[Any], dtype: torch.dtype, device: torch.device | None) -> Tensor:
    """A tensor that is never read, and takes no memory."""
    return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)


def fake_inputs(
    kinds: Sequence[tuple[Sequence[Any], torch.dtype]], device: torch.device | None
) -> list[Tensor]:
    """Examples for inputs that a backend adds to its graph. The sizes may be symbolic."""
    with torch._guards.TracingContext.get().fake_mode or contextlib.nullcontext():
        return [hollow(shape, dtype, device).requires_grad_() for shape, dtype in kinds]


def size_evaluator(inputs: Sequence[fx.Node]) -> SizeEvaluator | None:
    """Gives a symbolic shape for the graph's real arguments. None if some size depends on values."""
    if any(node.meta.get("unbacked_bindings") for first in inputs[:1] for node in first.graph.nodes):
        return None
    examples = (node.meta.get("example_value") for node in inputs)
    positions = {size.node.expr: at for at, size in enumerate(examples) if isinstance(size, torch.SymInt)}

    def evaluate(shape: Sequence[Any], args: Sequence[Any]) -> list[int]:
        values = {symbol: args[position] for symbol, position in positions.items()}
        return [size if isinstance(size, int) else int(size.node.expr.xreplace(values)) for size in shape]

    return evaluate
