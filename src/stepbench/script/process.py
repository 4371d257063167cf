"""The start and the end of the script's process. Nothing here imports torch."""

import atexit
import json
import os
import sys
import traceback
from typing import TYPE_CHECKING

from stepbench.base.errors import summary
from stepbench.base.folders import imported_user_files
from stepbench.script.boost import lifetime
from stepbench.script.channel import Channel
from stepbench.script.imports import after_import
from stepbench.spec.boost_orders import BOOST_ORDERS, BoostOrders
from stepbench.spec.watch_protocol import ORDERS, PROTECTION, SIMULATION_ORDERS, Orders

if TYPE_CHECKING:
    from stepbench.script.boost.reporting import StepReporter
    from stepbench.script.hooks.session import Session


def start() -> None:
    """Read the parent's instructions from the environment, and hook torch once the script imports it."""
    is_protected = PROTECTION in os.environ
    if is_protected:
        _protect()
    if BOOST_ORDERS in os.environ:
        lifetime.start(boost_orders := BoostOrders(*json.loads(os.environ.pop(BOOST_ORDERS))))
        _restore_python_path(boost_orders.python_path)
    elif ORDERS in os.environ:  # otherwise this is a subprocess of a protected script
        orders = Orders(*json.loads(os.environ.pop(ORDERS)))
        if not is_protected:
            _restore_python_path(orders.python_path)
        process = _Process(orders)
        os.register_at_fork(after_in_child=process.forget)
        atexit.register(process.end)
        if SIMULATION_ORDERS in os.environ:
            process.simulate(os.environ.pop(SIMULATION_ORDERS))
        else:
            after_import("torch", process.attach)


def _protect() -> None:
    """Keep this process from changing the user's work."""
    try:
        from stepbench.script.protection.start import protect

        protect()
    except BaseException:  # Python would only print an error in sitecustomize, and then run the script
        traceback.print_exc()
        os._exit(1)


def _restore_python_path(path: str | None) -> None:
    """Restore the user's own environment, so that the script's subprocesses run without us."""
    os.environ["PYTHONPATH"] = path or ""
    if path is None:
        del os.environ["PYTHONPATH"]


class _Process:
    """The pipe and the session of the watched process."""

    def __init__(self, orders: Orders) -> None:
        self._orders, self._channel = orders, Channel(orders.pipe)
        self._session: Session | None = None
        self._forked = False
        self._reporter: StepReporter | None = None
        self._boost = lifetime.start(BoostOrders([], None, [""])) if orders.boosts else None
        self._channel.send("started", {})

    def simulate(self, orders: str) -> None:
        """Run the script on a simulated GPU, in place of watching it. `orders` are `SimulationOrders`."""
        from stepbench.script.simulation.startup import Simulation

        atexit.register(Simulation(orders, self._channel.send).end)

    def attach(self) -> None:
        if self._forked:
            return
        try:
            self._attach()
        except Exception as error:  # it must not look like a failure of the script's own import
            self._channel.send("warning", f"stepbench could not attach to torch: {summary(error)}")

    def _attach(self) -> None:
        from stepbench.script.hooks.install import install
        from stepbench.script.hooks.session import Session
        from stepbench.script.prefetch import empty_queues

        orders, send, steps, after_step = self._orders, self._channel.send, self._orders.steps, None
        if orders.inspects and steps:
            from stepbench.script.inspection import ExtraStep

            steps, after_step = steps + 1, ExtraStep(send, steps).after_step
        if self._boost is None:
            self._session = Session(send, None if orders.trace else steps, orders.warmup, orders.is_rank)
            self._session.after_step, self._session.omits_first_uses = after_step, orders.is_trial
            if orders.trace and steps:
                from stepbench.script.tracing import Tracer

                Tracer(self._session, send, steps, orders.trace)
            if orders.is_trial:
                empty_queues(send, self._session.last_warmup)
            install(self._session)
        elif self._boost.session and steps:
            from stepbench.script.boost.reporting import StepReporter

            empty_queues(send, lambda: self._reporter.last_warmup() if self._reporter else None)
            self._reporter = StepReporter(self._boost.session, send, steps, orders.warmup, after_step)

    def forget(self) -> None:
        """Stop watching in a forked child, such as a data loader's worker."""
        self._forked = True
        self._channel.close()
        if self._session:
            self._session.abandon()

    def end(self) -> None:
        if self._forked:
            return
        if self._session:
            self._session.finish()
        if self._boost and self._reporter:
            self._reporter.finish()
            self._channel.send("boosted", self._boost.results().rows[-1].model_dump(mode="json"))
        error = getattr(sys, "last_value", None)
        ending = {"exception": error and summary(error, 200), "torch": "torch" in sys.modules}
        self._channel.send("ended", ending | {"imported": imported_user_files()})
