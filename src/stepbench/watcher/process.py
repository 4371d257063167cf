"""The start and the end of the watched process. Nothing here imports torch."""

import atexit
import json
import os
import sys
from typing import TYPE_CHECKING

from stepbench.core.errors import summary
from stepbench.core.watch_protocol import ORDERS, Orders
from stepbench.watcher.channel import Channel
from stepbench.watcher.imports import after_import

if TYPE_CHECKING:
    from stepbench.watcher.session import Session


def start() -> None:
    # The script and its subprocesses see the user's own environment, so they are not watched in turn.
    orders = Orders(*json.loads(os.environ.pop(ORDERS)))
    del os.environ["PYTHONPATH"]
    if orders.python_path is not None:
        os.environ["PYTHONPATH"] = orders.python_path
    process = _Process(orders)
    os.register_at_fork(after_in_child=process.forget)
    atexit.register(process.end)
    after_import("torch", process.attach)


class _Process:
    def __init__(self, orders: Orders) -> None:
        self._orders, self._channel = orders, Channel(orders.pipe)
        self._session: Session | None = None
        self._forked = False
        self._channel.send("started")

    def attach(self) -> None:
        if self._forked:
            return
        try:
            from stepbench.watcher.hooks import install
            from stepbench.watcher.session import Session

            orders = self._orders
            self._session = Session(self._channel.send, orders.steps, orders.warmup, orders.is_rank)
            install(self._session)
        except Exception as error:  # it must not look like a failure of the script's own import
            self._channel.send("warning", f"stepbench could not attach to torch: {summary(error)}")

    def forget(self) -> None:
        self._forked = True
        self._channel.close()
        if self._session:
            self._session.abandon()

    def end(self) -> None:
        if self._forked:
            return
        if self._session:
            self._session.finish()
        error = getattr(sys, "last_value", None)
        self._channel.send(
            "ended", {"exception": error and summary(error, 200), "torch": "torch" in sys.modules}
        )
