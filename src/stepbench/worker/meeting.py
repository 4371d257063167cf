"""The key-value store in which the processes of several ranks meet, and its keys."""

import datetime
from dataclasses import dataclass
from typing import Self

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from stepbench.core.torchrun import Torchrun
from stepbench.worker.blame import Answer, Ending

POLL_S = 0.1
DONE, ROLL_CALL, OVER = "done", "roll call", "over"
_ENDINGS = "endings"
_CONNECT = datetime.timedelta(seconds=60)


@dataclass(frozen=True)
class Venue:
    address: str
    port: int
    prefix: str

    @classmethod
    def of(cls, torchrun: Torchrun, prefix: str) -> Self:
        """Its store outlives a restart of the ranks, and their keys must not."""
        return cls(torchrun.address, torchrun.port, f"stepbench/{torchrun.restarts}/{prefix}")

    def connect(self) -> Store:
        """A connection serves one call at a time, so a thread that waits needs its own."""
        client = TCPStore(self.address, self.port, timeout=_CONNECT, wait_for_workers=False)
        return PrefixStore(self.prefix, client)


def torchrun_store(torchrun: Torchrun, prefix: str) -> Store:
    return Venue.of(torchrun, prefix).connect()


def answer(rank: int) -> str:
    return f"answer/{rank}"


def answers(store: Store, size: int) -> dict[int, Answer]:
    given = (rank for rank in range(size) if store.check([answer(rank)]))
    return {rank: Answer.model_validate_json(store.get(answer(rank))) for rank in given}


def post(store: Store, ending: Ending) -> None:
    store.append(_ENDINGS, ending.model_dump_json() + "\n")  # type: ignore[attr-defined]


def endings(store: Store) -> list[Ending]:
    """The failures, in the order in which they were posted."""
    lines = store.get(_ENDINGS).splitlines() if store.check([_ENDINGS]) else []
    return [Ending.model_validate_json(line) for line in lines]
