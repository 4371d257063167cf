"""Which module is at work, in the forward pass or the backward pass."""

import bisect
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from stepbench.core.module_names import fold_layers

OUTSIDE = "(loss and top level)"


def family(name: str, class_name: str) -> str:
    """A layer itself is told by its class."""
    folded = fold_layers(name)
    return f"{folded} ({class_name})" if folded.endswith("*") else folded or OUTSIDE


class Owners:
    def __init__(self, model: nn.Module, name_of: Callable[[str, str], str] = family) -> None:
        self._names = {id(one): name_of(name, type(one).__name__) for name, one in model.named_modules()}
        self._model = model
        self._running = [OUTSIDE]
        # Autograd numbers its nodes in order, so the backward pass can look up who made one.
        self._first_nodes, self._makers = [0], [OUTSIDE]

    def current(self) -> str:
        node = torch._C._current_autograd_node()
        if node is None or len(self._running) > 1:
            return self._running[-1]
        return self._makers[bisect.bisect_right(self._first_nodes, node._sequence_nr()) - 1]

    def holdings(self) -> Iterator[tuple[torch.Tensor, str]]:
        """Each weight and buffer, with its module. A tied one's first module comes last."""
        for module in reversed(list(self._model.modules())):
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                yield tensor, self._names[id(module)]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        hooks = nn.modules.module
        with (
            hooks.register_module_forward_pre_hook(self._enter),
            hooks.register_module_forward_hook(self._leave, always_call=True),
        ):
            yield

    def _enter(self, module: nn.Module, args: Any) -> None:
        self._running.append(self._names.get(id(module), self._running[-1]))
        self._note()

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._running.pop()
        self._note()

    def _note(self) -> None:
        self._first_nodes.append(torch._C._autograd._get_sequence_nr())
        self._makers.append(self._running[-1])
