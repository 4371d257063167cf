"""The linear layers in a graph that Dynamo has traced, and which of them may run as one product."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.nn import functional
from torch.utils._pytree import tree_leaves

_LIKE_ANOTHER = ("expand_as", "view_as", "reshape_as", "type_as", "to")
_MOST_COPIED = 2**19  # entries of a weight whose copy costs less than a product of its own


@dataclass
class Layer:
    node: fx.Node
    weight: fx.Node
    bias: fx.Node | None
    input_major: bool

    @property
    def input(self) -> fx.Node:
        """Read afresh, since it may be the output of a layer that has been rewritten."""
        return cast("fx.Node", self.node.args[self.input_major])

    @property
    def parameters(self) -> list[fx.Node]:
        return [self.weight, self.bias] if self.bias else [self.weight]

    @property
    def may_read_early(self) -> bool:
        """Nothing else in the graph can write to its weights before."""
        return all(len(node.users) == 1 for node in self.parameters)

    @property
    def is_cast(self) -> bool:
        """Then autocast copies its weights anyway."""
        return bool(example(self.node).dtype != example(self.weight).dtype)

    @property
    def is_cheap_to_copy(self) -> bool:
        entries = example(self.weight).numel()
        return self.is_cast or (isinstance(entries, int) and entries <= _MOST_COPIED)


def example(node: fx.Node) -> Any:
    return node.meta["example_value"]


def groups_in(graph: fx.Graph, merge: bool) -> list[list[Layer]]:
    """In the order of their first layers."""
    groups: dict[object, list[Layer]] = {}
    given_gradients = _given_gradients(graph) if merge else set()
    for layer in filter(None, map(_as_layer, graph.nodes)):
        output, weight = example(layer.node), example(layer.weight)
        # An idle part of a product would get zeros for a gradient, and then weight decay.
        idle = output.requires_grad and layer.node not in given_gradients
        movable = layer.may_read_early and layer.is_cheap_to_copy
        free = merge and movable and not (layer.input_major or output._version or idle)
        bias = example(layer.bias).requires_grad if layer.bias else None
        kinds = [(tensor.dtype, tensor.requires_grad) for tensor in (example(layer.input), output, weight)]
        alike = (_before_cast(layer.input), *kinds, bias)
        groups.setdefault(alike if free else layer.node, []).append(layer)
    return list(groups.values())


def _before_cast(node: fx.Node) -> fx.Node:
    """LoRA's adapters each cast the same input for themselves."""
    if node.op != "call_method" or node.target not in ("to", "float", "type"):
        return node
    source = cast("fx.Node", node.args[0])
    same_values = example(source).device == example(node).device and not example(source)._version
    return source if same_values else node


def may_use_strides(graph: fx.Graph) -> bool:
    """Dynamo turns `x.stride()` into constants, which a tensor with another layout would make wrong."""

    def is_opaque(target: Any) -> bool:
        operator = isinstance(target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)
        return operator and not str(target).startswith("aten.")

    calls = (node.target for node in graph.nodes if node.op.startswith("call"))
    return any("strided" in str(target) or is_opaque(target) for target in calls)


def _given_gradients(graph: fx.Graph) -> set[fx.Node]:
    found = set(graph.find_nodes(op="output"))
    for node in reversed(graph.nodes):
        values = tree_leaves(node.meta.get("example_value"))
        needs_one = any(isinstance(value, Tensor) and value.requires_grad for value in values)
        if needs_one and any(user in found and _reads_values(user, node) for user in node.users):
            found.add(node)
    return found


def _reads_values(user: fx.Node, node: fx.Node) -> bool:
    """And not only a shape or a type."""
    return user.op != "call_method" or user.target not in _LIKE_ANOTHER or user.args[0] is node


def _as_layer(node: fx.Node) -> Layer | None:
    if node.target is functional.linear and len(node.args) >= 2:
        x, weight, bias = (*node.args, node.kwargs.get("bias"))[:3]
    elif node.target is torch.addmm and not node.kwargs:
        bias, x, weight = node.args
    else:
        return None
    assert isinstance(x, fx.Node) and isinstance(weight, fx.Node) and isinstance(bias, fx.Node | None)
    plain = is_weight(weight, 2) and (bias is None or is_weight(bias, 1))
    if not plain or not example(node).is_floating_point() or example(x)._version:
        return None
    return Layer(node, weight, bias, node.target is torch.addmm)


def is_weight(node: fx.Node, dimensions: int) -> bool:
    if node.op != "placeholder":
        return False
    value = example(node)
    return isinstance(value, torch.nn.Parameter) and value.ndim == dimensions and value.is_contiguous()
