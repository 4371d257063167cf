"""Track which module is running, in the forward pass or the backward pass."""

import bisect
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from stepbench.base.module_names import fold_layers
from stepbench.compat.autograd_graph import next_sequence_nr, running_sequence_nr

OUTSIDE = "(loss and top level)"


def family(name: str, class_name: str) -> str:
    """Return the name under which a module is reported, with * for layer numbers.

    A layer also shows its class.
    """
    folded = fold_layers(name)
    return f"{folded} ({class_name})" if folded.endswith("*") else folded or OUTSIDE


@contextlib.contextmanager
def around_every_module(enter: Callable[..., None], leave: Callable[..., None]) -> Iterator[None]:
    """Install global forward hooks for the duration of the block. `leave` runs even if forward raises."""
    hooks = nn.modules.module
    with (
        hooks.register_module_forward_pre_hook(enter),
        hooks.register_module_forward_hook(leave, always_call=True),
    ):
        yield


class ModuleTracker:
    """Attributes the running operator to a module. In backward, that is the module that recorded its node."""

    def __init__(self, model: nn.Module, name_of: Callable[[str, str], str] = family) -> None:
        self._names: dict[int, str] = {}
        self._model, self._name_of = model, name_of
        self.add(model)
        self._running = [OUTSIDE]
        # Autograd numbers its nodes in order, so the backward pass can look up who made one.
        self._first_nodes, self._node_owners = [0], [OUTSIDE]

    def add(self, model: nn.Module) -> None:
        """Name the modules of a further model, such as a teacher."""
        named = model.named_modules()
        self._names |= {id(module): self._name_of(name, type(module).__name__) for name, module in named}

    def current(self) -> str:
        """Return the name of the module that is running."""
        sequence_nr = running_sequence_nr()
        if sequence_nr is None or len(self._running) > 1:
            return self._running[-1]
        return self._node_owners[bisect.bisect_right(self._first_nodes, sequence_nr) - 1]

    def holdings(self) -> Iterator[tuple[torch.Tensor, str]]:
        """Yield each parameter and buffer with its module's name. A tied tensor's first module comes last."""
        for module in reversed(list(self._model.modules())):
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                yield tensor, self._names[id(module)]

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return around_every_module(self._enter, self._leave)

    def _enter(self, module: nn.Module, args: Any) -> None:
        self._running.append(self._names.get(id(module), self._running[-1]))
        self._note()

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._running.pop()
        self._note()

    def _note(self) -> None:
        self._first_nodes.append(next_sequence_nr())
        self._node_owners.append(self._running[-1])
