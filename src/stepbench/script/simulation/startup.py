"""Put the script on the simulated GPU. Nothing here imports a library before the script does."""

import contextlib
import faulthandler
import functools
import importlib
import os
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stepbench.script.imports import after_import
from stepbench.script.simulation.downloads import guard_hub
from stepbench.spec.simulation_orders import SimulationOrders
from stepbench.spec.watch_protocol import Topic

if TYPE_CHECKING:
    from stepbench.script.simulation.session import Session

# Once the script has imported a module, the function of this package is called with it and the session.
_ADAPTERS = {
    "transformers.modeling_utils": "weights:skip_in_transformers",
    "timm.models._builder": "weights:skip_in_timm",
    "diffusers.models.modeling_utils": "weights:skip_in_diffusers",
    "peft.utils.save_and_load": "weights:skip_in_peft",
    "safetensors.torch": "weights:guard_safetensors",
    "transformers.trainer": "frameworks:follow_trainer",
    "transformers.generation.utils": "frameworks:follow_generation",
    "lightning.pytorch": "frameworks:follow_lightning",
    "pytorch_lightning": "frameworks:follow_lightning",
}


class Simulation:
    """The simulated GPU of this process. It stays on until the process ends."""

    def __init__(self, orders: str, send: Callable[[Topic, Any], None]) -> None:
        self._orders, self._send = SimulationOrders.model_validate_json(orders), send
        self._session: Session | None = None
        self._contexts, self._is_forked = contextlib.ExitStack(), False
        faulthandler.enable()  # code that reads a fake tensor's memory crashes, and the log then names it
        after_import("torch", functools.partial(self._or_exit, self._attach))
        guard_hub()
        for name in _ADAPTERS:
            after_import(name, functools.partial(self._or_exit, self._adapt, name))
        os.register_at_fork(after_in_child=self._leave_to_parent)

    def _or_exit(self, action: Callable[..., None], *args: str) -> None:
        """The script might swallow an error during its import, and go on to download real weights."""
        try:
            if not self._is_forked:
                action(*args)
        except Exception:
            traceback.print_exc()
            os._exit(1)

    def _attach(self) -> None:
        from stepbench.script.simulation.session import Session
        from stepbench.script.simulation.weights import guard_torch
        from stepbench.simulator.context import simulate_gpu

        orders = self._orders
        # boost takes the place of the script's compiled model, and checks its own passes against eager ones.
        compiles = not orders.eager_because and orders.row.variant["compile"] == "off"
        gpu = self._contexts.enter_context(simulate_gpu(orders.target, for_script=True, compiles=compiles))
        self._session = Session(gpu, self._orders, self._send, self._contexts)
        guard_torch(gpu.simulator)

    def _adapt(self, name: str) -> None:
        module, _, function = _ADAPTERS[name].partition(":")
        if self._session:  # without torch, such a module is only a placeholder
            adapt = getattr(importlib.import_module(f"{__package__}.{module}"), function)
            adapt(sys.modules[name], self._session)

    def _leave_to_parent(self) -> None:
        """A forked child, such as a data loader's worker, computes real values on the host."""
        self._is_forked = True
        if self._session:
            self._contexts.enter_context(self._session.simulator.paused())

    def end(self) -> None:
        """Report what was seen of a script that ends by itself, or with an exception."""
        if self._session and not self._is_forked:
            self._session.report(getattr(sys, "last_value", None))
