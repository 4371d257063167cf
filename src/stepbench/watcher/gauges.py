"""Memory at the end of a step. No counter is reset, since the script may read it too."""

import functools
import mmap
import os
import sys
from typing import Any

import psutil
import torch

from stepbench.meters.memory import peak_rss_bytes
from stepbench.watcher.heap import Heap


def read_memory(gpu: torch.device | None, heap: Heap) -> tuple[Any, ...]:
    """The last fields of a StepReport."""
    host = (_own_resident_bytes(), peak_rss_bytes())
    if gpu is None:
        return (*host, heap.used_bytes())
    stats = torch.cuda.memory_stats_as_nested_dict(gpu)
    allocated = stats["allocated_bytes"]["all"]
    return (*host, None, allocated["current"], allocated["peak"], stats["reserved_bytes"]["all"]["peak"])


def _own_resident_bytes() -> int:
    """A mapped data set becomes resident as it is read, and that is no leak."""
    if sys.platform != "linux":
        return int(psutil.Process().memory_info().rss)
    _, resident, shared, *_ = os.pread(_statm(), 256, 0).split()
    return (int(resident) - int(shared)) * mmap.PAGESIZE


@functools.cache
def _statm() -> int:
    """Kept open: psutil takes ten times as long, and this is read in every step."""
    return os.open("/proc/self/statm", os.O_RDONLY)
