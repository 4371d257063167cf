"""Read autograd's graph.

Autograd gives the nodes that a thread records consecutive sequence numbers. So a piece of code owns a range
of sequence numbers, and the nodes below a loss show which pieces of code the loss depends on.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

RUN_BACKWARD = "_engine_run_backward"  # the function of `torch.autograd` behind both `backward` and `grad`
current_node: Callable[[], Any] = torch._C._current_autograd_node  # the one that the backward pass is running
next_sequence_nr = torch._C._autograd._get_sequence_nr


def backward_is_running() -> bool:
    return torch._C._current_graph_task_id() >= 0


def gradient_hooks(tensor: torch.Tensor) -> dict[int, Any] | None:
    """Return the hooks added with `register_hook`, by handle id."""
    return tensor._backward_hooks


def post_accumulate_hooks(tensor: torch.Tensor) -> dict[int, Any] | None:
    """Return the hooks added with `register_post_accumulate_grad_hook`, by handle id."""
    return tensor._post_accumulate_grad_hooks


def has_hooks(leaf: torch.Tensor) -> bool:
    """Whether Python code watches the leaf's gradient, also by a hook on its AccumulateGrad node."""
    if gradient_hooks(leaf) or post_accumulate_hooks(leaf):
        return True
    node: Any = torch.autograd.graph.get_gradient_edge(leaf).node
    with node.register_hook(print) as after, node.register_prehook(print) as before:
        return len(after.hooks_dict_ref()) + len(before.hooks_dict_ref()) > 2


def accumulator_is_held(leaf: torch.Tensor) -> bool:
    """Whether something, such as an earlier graph, keeps the leaf's AccumulateGrad node alive."""

    def notes() -> dict[str, bool]:
        return torch.autograd.graph.get_gradient_edge(leaf).node.metadata  # type: ignore[return-value]

    notes()["stepbench"] = True
    return notes().pop("stepbench", False)


def renew_accumulator(leaf: torch.Tensor) -> None:
    """Have later graphs use a new AccumulateGrad node for the leaf, although an earlier graph keeps the old.

    A node runs on the stream that it was made on, and one from the default stream breaks a capture. Autograd
    forgets the node, with its hooks, when the leaf's dtype changes.
    """
    data = leaf.data
    leaf.data = data.new_empty(0, dtype=torch.float32 if data.dtype == torch.float64 else torch.float64)
    leaf.data = data


def without_activations(unpack: Callable[[None], Any] = lambda kept: kept) -> AbstractContextManager[None]:
    """A context in which a forward pass saves no tensors. `unpack` is called if a backward pass needs one."""
    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, unpack)


def upstream(nodes: Iterable[Any], follow: Callable[[Any], bool] = lambda node: True) -> Iterator[Any]:
    """These nodes and all that a backward pass reaches from them, through nodes that `follow` accepts."""
    waiting, seen = list(nodes), set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen and follow(node):
            seen.add(node)
            waiting.extend(source for source, _ in node.next_functions)
            yield node


def is_leaf(node: Any) -> bool:
    """Whether the node accumulates the gradient of a leaf tensor."""
    return isinstance(node, torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


def saves_tensors(node: Any) -> bool:
    """Whether the node keeps tensors that a backward pass frees, so that a second one through it fails."""
    return any(name.startswith("_raw_saved_") for name in dir(type(node)))


def nodes_below(outputs: Iterable[object]) -> Iterator[Any]:
    """All nodes that a backward pass from `outputs` would reach."""
    return upstream(_roots(outputs))


def leaves(outputs: Iterable[object]) -> list[torch.Tensor]:
    """The tensors that a backward pass from `outputs` would give gradients to."""
    return [node.variable for node in nodes_below(outputs) if is_leaf(node)]


def sequence_nrs(outputs: Iterable[object]) -> set[int]:
    """Return the sequence numbers of all nodes that a backward pass from `outputs` would reach."""
    return {node._sequence_nr() for node in nodes_below(outputs)}


def dtypes(outputs: Iterable[object]) -> set[torch.dtype]:
    """Return the dtypes of all tensors that a backward pass from `outputs` would compute gradients for."""
    return {metadata.dtype for node in nodes_below(outputs) for metadata in node._input_metadata}


def end_of_loss(outputs: Iterable[object], since: int) -> int:
    """The sequence number after the loss's last reduction, or `since` if that is later.

    What follows the reduction is arithmetic on scalars, such as `loss / accumulate` or a loss scaler's.
    """
    end, waiting = since, _roots(outputs)
    seen = set(waiting)
    for node in waiting:
        if node._sequence_nr() < since:
            continue
        edges = [(source, place) for source, place in node.next_functions if source is not None]
        if all(_is_scalar(source._input_metadata[place]) for source, place in edges):
            waiting += {source for source, _ in edges} - seen
            seen.update(source for source, _ in edges)
        else:
            end = max(end, node._sequence_nr() + 1)
    return end


def _is_scalar(metadata: Any) -> bool:
    return not metadata.is_nested_tensor and math.prod(metadata.shape) == 1


def _roots(outputs: Iterable[object]) -> list[Any]:
    nodes = (out.node if isinstance(out, GradientEdge) else getattr(out, "grad_fn", None) for out in outputs)
    return [node for node in nodes if node is not None]


def running_sequence_nr() -> int | None:
    """Return the sequence number of the node that the backward pass is running, or None outside one."""
    node = current_node()
    return None if node is None else node._sequence_nr()


# A context manager that restores the version counters of a tuple of tensors on exit.
PreserveVersions = torch.autograd.grad_mode._unsafe_preserve_version_counter
