"""Memory at the end of a step. No counter is reset, since the script may read it too."""

import mmap
import os
import sys

import psutil
import torch

from stepbench.meters.memory import peak_rss_bytes


def read_memory(gpu: torch.device | None) -> tuple[int, ...]:
    """The last fields of a StepReport."""
    host = (_own_resident_bytes(), peak_rss_bytes())
    if gpu is None:
        return host
    stats = torch.cuda.memory_stats_as_nested_dict(gpu)
    allocated = stats["allocated_bytes"]["all"]
    return (*host, allocated["current"], allocated["peak"], stats["reserved_bytes"]["all"]["peak"])


def _own_resident_bytes() -> int:
    """A mapped data set becomes resident as it is read, and that is no leak."""
    if sys.platform != "linux":
        return int(psutil.Process().memory_info().rss)
    statm = os.open("/proc/self/statm", os.O_RDONLY)  # several times quicker than psutil
    try:
        _, resident, shared, *_ = os.read(statm, 256).split()
    finally:
        os.close(statm)
    return (int(resident) - int(shared)) * mmap.PAGESIZE
