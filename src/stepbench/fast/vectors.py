"""Gradients of the vectors that scale or shift every row, as those of norms do.

Inductor sums each in two stages. Only the first stays in the graph, and the second joins the launch that sums
the biases' gradients.
"""

import math
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from stepbench.fast.layers import example, is_weight
from stepbench.fast.taps import Tapped, new_tap

_LAYER_NORM = ("input", "normalized_shape", "weight", "bias", "eps")
_ROWS_IN_A_SUM = range(64, 7, -1)  # few, so that Inductor sums them in one stage


def tap_vectors(graph: fx.Graph, inputs: list[fx.Node]) -> list[Tapped]:
    tapped: list[Tapped] = []

    def spread(vector: Any, node: fx.Node) -> Any:
        if (shape := _partial_sums(vector, node)) is None:
            return vector
        tapped.append(Tapped([], [inputs.index(vector)], torch.float32, [shape]))
        tap = new_tap(graph, vector.name)
        with graph.inserting_before(node):
            return graph.call_function(_spread, (vector, tuple(example(node).shape), tap))

    for node in list(graph.nodes):
        if node.target in (operator.mul, operator.add):
            node.args = tuple(spread(side, node) for side in node.args)
        elif node.target in (functional.layer_norm, torch.layer_norm):
            given: dict[str, Any] = {**dict(zip(_LAYER_NORM, node.args, strict=False)), **node.kwargs}
            if _partial_sums(given.get("weight"), node):
                affine = [spread(given.get(name), node) for name in ("weight", "bias")]
                node.args = (given["input"], *affine, given.get("eps", 1e-5), example(node).dtype)
                node.target, node.kwargs = _layer_norm, {}
    return tapped


def _partial_sums(vector: Any, node: fx.Node) -> tuple[int, int] | None:
    """Their shape, if `vector` is a trained weight that only `node` uses, and for each of its rows."""
    if not (isinstance(vector, fx.Node) and is_weight(vector, 1) and len(vector.users) == 1):
        return None
    weight, output = example(vector), example(node)
    trained = weight.requires_grad and output.requires_grad and output.dtype.itemsize <= 4
    if not (trained and output.is_floating_point() and all(isinstance(size, int) for size in output.shape)):
        return None
    rows = math.prod(output.shape[:-1])
    share = next((share for share in _ROWS_IN_A_SUM if rows % share == 0), None)
    return (rows // share, len(weight)) if rows and share and len(weight) == output.shape[-1] else None


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    y = functional.layer_norm(x.float(), x.shape[-1:], eps=eps) * weight
    return (y if bias is None else y + bias).to(dtype)


def _spread(vector: Tensor, shape: tuple[int, ...], tap: Tensor) -> Tensor:
    return _Spread.apply(vector.detach(), shape, tap)  # type: ignore[no-any-return]


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vector: Tensor, shape: tuple[int, ...], tap: Tensor) -> Tensor:
        ctx.sums = tap.shape
        return vector.expand(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        count, width = ctx.sums
        return None, None, gradient.reshape(count, -1, width).sum(1, dtype=torch.float32)
