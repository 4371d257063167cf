"""Collect the script's optimizers and models during the first step, and describe them to the parent."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stepbench.base.errors import summary
from stepbench.spec.watch_protocol import Topic


class Describer:
    """The session fills in the attributes as its hooks fire, and calls `send` after the first step."""

    def __init__(self, send: Callable[[Topic, Any], None], warn: Callable[[str], None]) -> None:
        self._send, self._warn = send, warn
        self.created: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.stepped: list[torch.optim.Optimizer] = []  # in the first step
        self._models = weakref.WeakValueDictionary[int, torch.nn.Module]()  # that the first step has called
        self.dtypes: set[torch.dtype] = set()  # that it has computed in
        self.is_done = False

    def note_call(self, module: torch.nn.Module) -> None:
        """Note an outermost call. Compiled code hides its dtypes from autograd, so autocast is noted too."""
        self._models[id(module)] = module
        kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda")) if torch.is_grad_enabled() else ()
        self.dtypes.update(map(torch.get_autocast_dtype, kinds))

    @property
    def models(self) -> list[torch.nn.Module]:
        return list(self._models.values())

    def send(
        self, gpu: torch.device | None, accumulation: int | None, manual: Sequence[torch.Tensor]
    ) -> None:
        """Send the description. `manual` holds the parameters that are updated without an optimizer."""
        # These imports are slow, and of no use to a script that only imports torch.
        from stepbench.axes.precision import bf16_warnings
        from stepbench.script.describe import describe

        optimizers, self.stepped = self.stepped or list(self.created), []
        models, self.is_done = self.models, True
        try:
            self._send("described", describe(optimizers, models, gpu, accumulation, manual, self.dtypes))
            for text in bf16_warnings(gpu) if torch.bfloat16 in self.dtypes and gpu else ():
                self._warn(text)
        except Exception as error:  # the timings are useful without a description
            self._warn(f"the machine and the optimizer could not be described: {summary(error, 200)}")
