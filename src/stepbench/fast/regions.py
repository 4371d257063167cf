"""Compiling a model's repeated blocks, so that one compilation serves them all, or else the whole model."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from stepbench.core.errors import UnsupportedError
from stepbench.fast import inductor
from stepbench.fast.gradients import Gradients
from stepbench.fast.linears import Backend, Rewrites
from stepbench.fast.patching import around_forward, is_empty_cache
from stepbench.workloads.structure import repeated_blocks

Outside = Callable[[], contextlib.AbstractContextManager[Any]]


def choose_regions(model: nn.Module) -> list[nn.Module]:
    """Convolutional blocks differ in shape, and would change their memory layout at every border."""
    blocks = list(dict.fromkeys(repeated_blocks(model)))
    parts = (part for block in blocks for part in block.modules())
    return blocks if blocks and not any(isinstance(p, nn.Conv2d | nn.Conv3d) for p in parts) else [model]


class Regions:
    def __init__(self, model: nn.Module, modules: list[nn.Module], rewrites: Rewrites) -> None:
        self._model, self._modules = model, modules
        self._current: list[Gradients] = []
        self.reached = False  # by the current pass
        self.backend = Backend(rewrites, functools.partial(self._current.__getitem__, -1))
        self._callers = {kind: inductor.compiled_caller(self.backend) for kind in map(type, modules)}

    @contextlib.contextmanager
    def compiled(self, gradients: Gradients, outside: Outside, shapes_vary: bool) -> Iterator[None]:
        """`outside` leaves whatever watches the uncompiled code."""
        self.reached = False
        self.backend.ran.clear()
        with contextlib.ExitStack() as stack:
            stack.enter_context(inductor.settings(shapes_vary))
            self._current.append(gradients)
            stack.callback(self._current.pop)
            for module in self._modules:
                call = functools.partial(self._call, module, outside, [])
                stack.enter_context(around_forward(module, call))
            yield

    def _call(
        self,
        module: nn.Module,
        outside: Outside,
        withheld: list[object],
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        def without_cache(value: object) -> object:
            """As under checkpointing. Each layer fills its own part, and would be compiled apart."""
            if not is_empty_cache(value):
                return value
            if any(value is earlier for earlier in withheld) and not self._current[-1].in_backward:
                raise UnsupportedError("the loss function passes a key-value cache from one call to the next")
            withheld.append(value)
            return None

        if module is not self._model and not getattr(module, "_can_checkpoint_with_cache", False):
            args = tuple(map(without_cache, args))
            kwargs = {name: without_cache(value) for name, value in kwargs.items()}
        self.reached = True
        with outside():
            return self._callers[type(module)](forward, *args, **kwargs)

    def idle(self) -> dict[str, str | None]:
        """Why each of its techniques had no effect on the latest pass."""
        ran, idle = self.backend.ran, dict[str, str | None](compile=None, merge=None, attend=None)
        if not self.backend.graphs:
            idle["compile"] = "torch.compile compiled nothing"
        if not any(effects.merged for effects in ran):
            idle["merge"] = "no compiled block has weights that autocast casts, or small ones with one input"
        if not any(effects.attended for effects in ran):
            obstacles = filter(None, (effects.attention_obstacle for effects in ran))
            idle["attend"] = next(obstacles, "no compiled block calls SDPA in a way that can be replaced")
        return idle

    def describe(self) -> str:
        what = "the whole model" if self._modules == [self._model] else f"{len(self._modules)} blocks"
        return f"{what}, {self.backend.graphs} compiled graph{'s' * (self.backend.graphs != 1)}"
