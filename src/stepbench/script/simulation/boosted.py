"""Run the script under `boost` on the simulated GPU.

`boost`'s own session, with its adapter for Trainer, follows the script and decides what is boosted. It gets
the engine of `boosted_engine.py`, and engages after the first update. The steps that really run as written
have an estimate of their own.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from stepbench.axes.optimizer import params_of
from stepbench.base.gpus import Target
from stepbench.base.patches import patched
from stepbench.compat.flags import Modes
from stepbench.fast.boost import engine, update
from stepbench.results.observed import Observed
from stepbench.results.row import Row
from stepbench.runtime import cuda
from stepbench.script.boost import session, training
from stepbench.script.boost.pace import Pace, Stage
from stepbench.script.simulation.boosted_engine import GiveUp, SimulatedEngine
from stepbench.simulator.context import SimulatedGpu
from stepbench.simulator.device.simulator import Simulator
from stepbench.spec.boost_orders import BoostOrders
from stepbench.worker.steps.simulated_passes import Gpu, record_adam

# Under Trainer and Lightning, measured passes with 17 ms of kernels took their predicted time, and those with
# 11 ms or less took two to three times as long.
_SHORTEST_PASS_MS = 15


class _Pace(Pace):
    """Times nothing, and boosts from the second update on."""

    def end_step(self, device: torch.device, was_preparing: bool, was_boosted: bool) -> None:
        self.updates, self.stage = self.updates + 1, Stage.BOOSTED


class _Modes(Modes):
    """The simulated GPU has no stream of its own to ask for."""

    @classmethod
    def now(cls, device: torch.device) -> Modes:
        return Modes.now(torch.device("cpu"))


class _Update(update.Update):
    """Records the Adam kernel in place of running it."""

    def __init__(self, simulator: Simulator, device: torch.device, own_hooks: Sequence[object]) -> None:
        super().__init__(device, [*own_hooks, *simulator.step_hooks])
        self._simulator = simulator

    def step(self, optimizer: Optimizer) -> Callable[[], None] | str:
        gradients = {param: param.grad for param in params_of(optimizer) if param.grad is not None}
        record_adam(self._simulator, optimizer, list(gradients), list(gradients.values()))
        return update.hide(gradients)


class Boosted:
    """`boost`'s session within a simulated script."""

    def __init__(
        self,
        gpu: SimulatedGpu,
        contexts: contextlib.ExitStack,
        sample: Callable[[], Sequence[Any]],
        give_up: GiveUp,
    ) -> None:
        """`sample()` returns some of the training batches. `give_up(reason)` ends the estimate."""
        self._compiler, self._give_up = gpu.compiler, give_up
        gpu.compiler.may_compile = True
        stand_ins = [
            (engine, "ScriptEngine", functools.partial(SimulatedEngine, gpu, sample, give_up)),
            (update, "Update", functools.partial(_Update, gpu.simulator)),
            (cuda, "open_gpu", Gpu),
            (training, "Pace", _Pace),
            (training, "Modes", _Modes),
            (session, "is_plain_call", lambda args, kwargs: True),  # the simulator's modes do not count
        ]
        contexts.enter_context(patched(stand_ins))
        self._session = session.Session(BoostOrders(without=[], out=None, command=[]), say=lambda text: None)
        self._session.install()
        self._passes = self._room_needed = 0

    def end_update(self) -> None:
        """End the estimate unless this update has run as `boost` would run it in a real run."""
        current, compiler = self._session.trainings[-1], self._compiler
        if compiler.asks_for_cuda_graphs:
            self._give_up("the script's own torch.compile keeps CUDA graphs beside those of boost")
        if compiler.has_called_function:
            self._give_up("the script calls a compiled function of its own, which boost leaves as it is")
        if current.pace.updates == 1 and len(self._session.trainings) == 1:
            return
        running = current.engine
        if not isinstance(running, SimulatedEngine) or running.passes <= self._passes:
            why = (
                current.findings.reason
                or "no plain backward pass follows a call of the same trainable modules"
            )
            self._give_up(f"boost would run it as written: {why}")
        self._passes, self._room_needed = running.passes, running.room_needed()

    def why_untimed(self, row: Row, target: Target, has_trainer: bool) -> str | None:
        """Say why the row's predicted time may not be that of the real boosted steps."""
        if not row.prediction:
            return None
        if self._room_needed > (target.memory_bytes or math.inf) - (row.memory.process_bytes or 0):
            return "boost may give up its CUDA graphs, which leave too little memory free"
        if has_trainer and row.prediction.gpu_ms < _SHORTEST_PASS_MS * row.observed["micro_batches"]:
            return (
                f"an update's kernels take only about {row.prediction.gpu_ms:.1f} ms, and the trainer's own "
                "Python, which is not modeled, may take longer"
            )
        return None

    def observations(self) -> Observed:
        """Return the techniques that have run, and why the others have not."""
        current = self._session.trainings[-1]
        current.take_findings()
        return {"techniques": current.findings.used, "left_out": current.findings.left_out}
