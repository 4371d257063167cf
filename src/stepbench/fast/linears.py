"""A torch.compile backend that rewrites a graph's linear layers and attention, then hands it to Inductor.

Layers that share an input become one product, all weights are cast at once, and their gradients leave the
graph through taps.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from stepbench.fast import copies, inductor, thin
from stepbench.fast.attention import replace_attention
from stepbench.fast.gradients import Gradients
from stepbench.fast.layers import Layer, example, groups_in, may_use_strides
from stepbench.fast.taps import Tapped, new_tap, open_taps
from stepbench.fast.vectors import tap_vectors


class Rewrites(NamedTuple):
    """By the names of their techniques."""

    merge: bool
    attend: bool
    direct: bool


class Effects(NamedTuple):
    """Of the rewrites on one graph."""

    merged: bool
    attended: bool
    attention_obstacle: str | None


class Backend:
    def __init__(self, rewrites: Rewrites, gradients: Callable[[], Gradients]) -> None:
        self._merge, self._attend, self._defer = rewrites
        self._gradients = gradients
        self.graphs = 0
        self.ran: list[Effects] = []  # of the graphs that have run since it was cleared

    def __call__(self, module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        graph = fx.Graph()
        graph.output(graph.graph_copy(module.graph, {}))
        inputs = graph.find_nodes(op="placeholder")
        any_layout = not may_use_strides(graph)
        groups = groups_in(graph, self._merge and any_layout)
        evaluate = inductor.size_evaluator(inputs)
        defer = self._defer and bool(evaluate)
        casts = _cast_together(graph, groups, defer) if self._merge else {}
        merged = bool(casts) or any(len(group) > 1 for group in groups)
        attended, obstacle = (
            replace_attention(graph) if self._attend and any_layout and evaluate else (False, None)
        )
        changed = attended or merged
        if changed:
            _let_views_copy(graph)
        tapped = [tap for group in groups if (tap := _rewrite(graph, group, inputs, defer, casts))]
        tapped += tap_vectors(graph, inputs) if defer and any_layout and tapped else []
        device = example(groups[0][0].node).device if groups else None
        extra = inductor.fake_inputs([(shape, tap.dtype) for tap in tapped for shape in tap.shapes], device)
        rewritten = fx.GraphModule(module, graph) if changed or tapped else module
        compiled = inductor.compile_graph(rewritten, [*examples, *extra])
        self.graphs += 1

        def run(*args: Any) -> Any:
            self.ran.append(Effects(merged, attended, obstacle))
            return compiled(
                *args, *open_taps(self._gradients(), tapped, evaluate, args) if tapped and evaluate else ()
            )

        return run


def _let_views_copy(graph: fx.Graph) -> None:
    """A part of a merged output, or another kernel's output, may not allow the views that were traced."""
    for node in graph.find_nodes(op="call_method", target="view"):
        source = example(node.args[0])
        if source.dtype == example(node).dtype and not source._version and not node.kwargs:
            node.target = "reshape"


def _cast_together(graph: fx.Graph, groups: list[list[Layer]], defer: bool) -> dict[fx.Node, fx.Node]:
    """The narrow copies of weights that autograd need not reach."""
    layers = [layer for group in groups for layer in group]
    by_type: dict[torch.dtype, list[fx.Node]] = {}
    for layer in layers:
        outside_autograd = defer or not any(example(one).requires_grad for one in layer.parameters)
        if layer.is_cast and layer.may_read_early and outside_autograd:
            by_type.setdefault(example(layer.node).dtype, []).extend(layer.parameters)
    found: dict[fx.Node, fx.Node] = {}
    for dtype, nodes in by_type.items():
        with graph.inserting_before(layers[0].node):
            cast = graph.call_function(copies.cast_together, (nodes, dtype))
            found |= {
                node: graph.call_function(operator.getitem, (cast, at)) for at, node in enumerate(nodes)
            }
    return found


def _rewrite(
    graph: fx.Graph, group: list[Layer], inputs: list[fx.Node], defer: bool, casts: dict[fx.Node, fx.Node]
) -> Tapped | None:
    first = group[0]
    output = example(first.node)
    weights, biases = [layer.weight for layer in group], [layer.bias for layer in group if layer.bias]
    trained = [nodes if nodes and example(nodes[0]).requires_grad else [] for nodes in (weights, biases)]
    defer = defer and output.requires_grad and any(trained)
    if len(group) == 1 and not defer and first.weight not in casts:
        return None

    widths = [example(layer.node).shape[-1] for layer in group]
    taps = [new_tap(graph, f"{first.node.name}_{side}") for side in ("input", "output")] if defer else []
    with graph.inserting_before(first.node):
        narrow = ([casts.get(node, node) for node in nodes] for nodes in (weights, biases))
        arguments: tuple[Any, ...] = (first.input, *narrow, output.dtype, first.input_major, taps)
        parts = [product := graph.call_function(_product, arguments)]
        if len(group) > 1:
            split = graph.call_function(copies.split, (product, widths))
            parts = [graph.call_function(operator.getitem, (split, index)) for index in range(len(group))]
    shapes = (example(first.input).shape, (*output.shape[:-1], sum(widths)))
    for layer, part in zip(group, parts, strict=True):
        part.meta.update(layer.node.meta)
        layer.node.replace_all_uses_with(part)
        graph.erase_node(layer.node)
    if not defer:
        return None
    weight_positions, bias_positions = ([inputs.index(node) for node in nodes] for nodes in trained)
    return Tapped(weight_positions, bias_positions, output.dtype, shapes, first.input_major)


def _product(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    dtype: torch.dtype,
    input_major: bool,
    taps: list[Tensor],
) -> Tensor:
    def joined(parts: list[Tensor]) -> Tensor:
        narrow = [(part.detach() if taps else part).to(dtype) for part in parts]
        return torch.cat(narrow) if len(narrow) > 1 else narrow[0]

    x, weight = x.to(dtype), joined(weights)
    linear = thin.linear if taps else functional.linear
    y = linear(x, weight.T if input_major else weight, joined(biases) if biases else None)
    return _Tap.apply(y, x.detach(), *taps) if taps else y  # type: ignore[no-any-return]


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, input_tap: Tensor, output_tap: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return y.clone()  # so that it may be written to; Inductor drops the copy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, ctx.saved_tensors[0], gradient
