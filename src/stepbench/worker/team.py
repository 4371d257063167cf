"""The ranks that take a step together."""

import datetime
import socket
import statistics
import time
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import psutil
import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """Ranks must take equally many steps, so whatever steers a loop is first agreed on through this."""

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None  # for the step's own collectives
    # For agreeing, on the host: no GPU waits for it. Without one, all ranks are taken to be like this one.
    side_group: dist.ProcessGroup | None = None
    neighbours: list[psutil.Process] = field(default_factory=list)  # the other ranks on this machine

    @classmethod
    def of_all_ranks(cls, timeout: datetime.timedelta | None = None) -> Self:
        """Every rank must call it."""
        side_group: Any = dist.new_group(backend="gloo", timeout=timeout)
        team = cls(dist.get_rank(), dist.get_world_size(), dist.group.WORLD, side_group)
        own, host = psutil.Process(), socket.gethostname()
        others = [pid for where, pid in team.gather((host, own.pid)) if where == host and pid != own.pid]
        return replace(team, neighbours=[psutil.Process(pid) for pid in others if psutil.pid_exists(pid)])

    def gather(self, value: T) -> list[T]:
        """Each rank's, on every rank."""
        values: list[Any] = [value] * self.size
        if self.side_group is not None:
            dist.all_gather_object(values, value, self.side_group)
        return values

    def take(self, value: T, rank: int) -> T:
        """That rank's, on every rank."""
        box = [value]
        if self.side_group is not None:
            dist.broadcast_object_list(box, rank, self.side_group)
        return box[0]

    def any(self, flag: object) -> bool:
        return any(self.gather(bool(flag)))

    def largest(self, value: float) -> float:
        return max(self.gather(value))

    def mean(self, value: float) -> float:
        return statistics.mean(self.gather(value))

    def wait_for_all(self) -> None:
        if self.side_group is not None:
            dist.barrier(self.side_group)

    def cpu_seconds(self) -> float:
        """What the ranks on this machine have used."""
        return time.process_time() + sum(sum(one.cpu_times()[:2]) for one in self.neighbours)


ALONE = Team()
