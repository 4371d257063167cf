"""The process that carries a rank's row through torchrun's store to rank 0.

It is apart from the script, which may die, and from the parent, which never imports torch. It hears and says
lines of JSON, each `[topic, content]`.
"""

import json
import os
import queue
import sys
import threading
from typing import TYPE_CHECKING, Any

from stepbench.core.errors import summary
from stepbench.core.torchrun import Torchrun

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

_Orders = queue.SimpleQueue[tuple[str, Any]]
_IDLE_S, _COLLECTING_S = 0.5, 0.05  # between looks at the store
_TOO_LATE = "too late"  # in place of a row, once rank 0 has reported


def main() -> None:
    orders: _Orders = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(orders,), daemon=True).start()
    try:
        from stepbench.worker.meeting import torchrun_store  # slow, so the listener comes first

        torchrun = Torchrun.here()
        assert torchrun
        store = torchrun_store(torchrun, "watch")
        if torchrun.rank:
            _deliver(store, torchrun.rank, orders)
        else:
            _collect(store, torchrun.world_size, orders)
    except Exception as error:
        _say("broken", summary(error, 200))
    os._exit(0)


def _listen(orders: _Orders) -> None:
    for line in sys.stdin:
        orders.put(tuple(json.loads(line)))
    os._exit(0)  # the parent has gone


def _say(topic: str, content: object = None) -> None:
    print(json.dumps([topic, content]), flush=True)


def _next(orders: _Orders, wait_s: float) -> tuple[str | None, Any]:
    try:
        return orders.get(timeout=wait_s)
    except queue.Empty:
        return None, None


def _deliver(store: "Store", rank: int, orders: _Orders) -> None:
    # When a machine joins, torchrun starts the ranks again without counting a restart.
    store.delete_key(f"row/{rank}")
    store.delete_key(f"ask/{rank}")
    asked = False
    while (row := _next(orders, _IDLE_S)[1]) is None:
        if not asked and (asked := store.check([f"ask/{rank}"])):
            _say("asked")
    _say("delivered", store.compare_set(f"row/{rank}", "", row) == row.encode())


def _collect(store: "Store", world_size: int, orders: _Orders) -> None:
    """The orders are `collect`, then `ask` for the rows of ranks that still run, then `close`."""
    order: str | None = orders.get()[0]
    _say("collecting")
    missing = set(range(1, world_size))
    while missing and order != "close":
        for rank in sorted(missing):
            if store.check([f"row/{rank}"]):
                _hand_on(store.get(f"row/{rank}"))
                missing.remove(rank)
            elif order == "ask":
                store.set(f"ask/{rank}", "")
        order = _next(orders, _COLLECTING_S)[0] or order
    for rank in missing:  # in one move, so that a row is either taken or known to be late
        _hand_on(store.compare_set(f"row/{rank}", "", _TOO_LATE))
    _say("closed")


def _hand_on(row: bytes) -> None:
    if row.decode() != _TOO_LATE:
        _say("row", row.decode())


if __name__ == "__main__":
    main()
