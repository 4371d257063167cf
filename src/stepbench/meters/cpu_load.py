"""How much of the CPU other processes take."""

import os
import time

import psutil

# The kernel counts CPU time in ticks of 10 ms, so a shorter window says little.
_SHORTEST_WINDOW_S = 0.15
_NOT_BUSY = ("idle", "iowait", "guest", "guest_nice")  # guest time is also part of user time


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _others_seconds() -> float:
    cores = psutil.cpu_times(percpu=True)
    usable = [cores[index] for index in usable_cores() if index < len(cores)]
    busy = sum(value for core in usable for name, value in core._asdict().items() if name not in _NOT_BUSY)
    return float(busy - time.process_time())


class CpuLoad:
    """Starts watching when it is made."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._others = _others_seconds()

    def other_cores(self) -> float:
        time.sleep(max(0.0, self._start + _SHORTEST_WINDOW_S - time.perf_counter()))
        return round(max(0.0, _others_seconds() - self._others) / (time.perf_counter() - self._start), 2)
