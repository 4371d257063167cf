"""Find signs that a script's later steps are larger than its first ones: unfreezing, and new loaders."""

import ast
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from stepbench.script.simulation import own_code
from stepbench.script.simulation.own_code import Line, Site, name_of
from stepbench.script.simulation.unreached import UnreachedSites


class LaterChanges:
    """Notes where the script freezes weights and makes loaders, and turns that into doubts.

    What it does within the training loop, it may do differently in a later iteration.
    """

    def __init__(self, sites: UnreachedSites) -> None:
        self._sites = sites
        self._trained: set[int] = set()
        self._freezing: set[Line] = set()  # the stacks from which a parameter's `requires_grad` was set
        self._loading: set[Line] = set()  # those from which a training loader was made
        self.by_callback: str | None = None  # the name of one that unfreezes

    def note_trained(self, weights: Iterable[torch.Tensor]) -> None:
        self._trained.update(map(id, weights))

    def note_requires_grad(self, tensor: torch.Tensor) -> None:
        self._sites.note_stack()
        if isinstance(tensor, nn.Parameter):
            self._freezing.update(own_code.stack())

    def note_training_loader(self, made_at: list[Line]) -> None:
        self._loading.update(made_at)

    def doubts(self, models: Iterable[nn.Module]) -> Iterator[str]:
        loops = [loop for place in own_code.places(self._sites.training) for loop in place.loops]
        if loop := next((loop for loop in loops if loop.has_any(self._loading)), None):
            yield f"the loop at {loop} makes a training loader in each round, and a later one may differ."
        weights = (weight for model in models for weight in model.parameters())
        if all(weight.requires_grad or id(weight) in self._trained for weight in weights):
            return
        unreached = (site for site in _unfreezing() if not site.has_any(self._sites.reached))
        repeated = (f"the loop at {loop}" for loop in loops if loop.has_any(self._freezing))
        if cause := self.by_callback or next(unreached, None) or next(repeated, None):
            yield f"{cause} may unfreeze weights later, which then need gradients and optimizer state."


def _unfreezing() -> Iterator[Site]:
    """The lines that may set `requires_grad` to true."""
    for file, node in own_code.used_nodes(tuple(own_code.files())):
        if isinstance(node, ast.Assign) and "requires_grad" in map(name_of, node.targets):
            values = [node.value] if isinstance(node.targets[0], ast.Attribute) else None
        elif isinstance(node, ast.Call) and name_of(node) in ("requires_grad_", "unfreeze"):
            values = [*node.args, *(keyword.value for keyword in node.keywords)]
        else:
            continue
        if values is not None and not any(getattr(value, "value", None) is False for value in values):
            yield Site.of(file, node)
