"""How weight gradients leave a compiled graph.

The graph gets empty extra inputs, its taps, whose "gradients" are what a weight's gradient is made of. An
autograd node outside the graph receives those, and can finish the work on another stream.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from stepbench.fast import inductor
from stepbench.fast.gradients import Gradients, Product


@dataclass
class Tapped:
    """A `Product` to come. The numbers are positions among the graph's inputs."""

    weights: list[int]
    biases: list[int]
    dtype: torch.dtype
    shapes: Sequence[Sequence[Any]]  # of its taps: its input, which biases do not need, and output gradient
    input_major: bool = False


def new_tap(graph: fx.Graph, name: str) -> fx.Node:
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        return graph.placeholder(f"{name}_tap")


def open_taps(
    gradients: Gradients, tapped: list[Tapped], evaluate: inductor.SizeEvaluator, args: Sequence[Any]
) -> tuple[Tensor, ...]:
    """The extra inputs for one call."""
    owners = [args[position] for tap in tapped for position in (*tap.weights, *tap.biases)]
    shapes = [(evaluate(shape, args), tap.dtype) for tap in tapped for shape in tap.shapes]
    return _Receiver.apply(gradients, tapped, shapes, *owners)  # type: ignore[no-any-return]


class _Receiver(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gradients: Gradients, tapped: list[Tapped], shapes: list[Any], *owners: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.gradients, ctx.tapped, ctx.owners = gradients, tapped, owners
        ctx.set_materialize_grads(False)
        return tuple(inductor.hollow(shape, dtype, owners[0].device) for shape, dtype in shapes)

    @staticmethod
    def backward(ctx: Any, *received: Any) -> tuple[None, ...]:
        owners, remaining, products = iter(ctx.owners), iter(received), []
        for tap in ctx.tapped:
            weights, biases = ([next(owners) for _ in positions] for positions in (tap.weights, tap.biases))
            sides = [next(remaining) for _ in tap.shapes]
            if all(side is not None for side in sides):
                products.append(Product(weights, biases, sides[0], sides[-1], tap.input_major))
        ctx.gradients.add(products)
        return (None,) * (3 + len(ctx.owners))
