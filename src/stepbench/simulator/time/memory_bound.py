"""The time of a kernel without matmuls, such as an elementwise operator, a norm or an optimizer's update.

    work    = (elements × cycles + blocks × block cycles) / the share of the GPU that its blocks fill
    seconds = fixed + smooth_max(bytes / bandwidth, work / (multiprocessors × clock))

Only PyTorch's vectorized kernels reach the memory's bandwidth. One that computes an offset or converts a
dtype for each element takes the same cycles for an element of any size. So `cycles` is fitted for each type
of kernel, and `launches` says which kernels an operator runs. If a kernel's operands fit into the L2 cache,
a part of them is still there from the kernel before.
"""

import functools

from stepbench.base.gpus import Datasheet
from stepbench.base.numbers import round_up
from stepbench.simulator.time import fitted
from stepbench.simulator.time.launches import Launch, launches
from stepbench.simulator.time.records import OpRecord

TERMS = ("fixed_us", "cycles", "block_cycles")  # of each type of kernel
_USABLE_L2 = 0.75
_SHARPNESS = 4  # of the smooth maximum: neither limit hides the other fully where they are close


def seconds(op: OpRecord, gpu: Datasheet) -> float:
    """Return the time of the operator's kernels."""
    return sum(_cached_seconds(launch, gpu) for launch in launches(op))


def stream_seconds(nbytes: float, gpu: Datasheet) -> float:
    """Return the time of one vectorized kernel that reads and writes this many bytes."""
    return _cached_seconds(Launch("vectorized", 0, nbytes), gpu)


@functools.cache
def bytes_per_s(gpu: Datasheet) -> float:
    """Return the memory bandwidth that kernels reach."""
    shares = fitted.coefficients("memory_bound")["share_of_bandwidth"]
    # On data-center cards with GDDR memory, ECC takes a part of the bandwidth. RTX cards run without it.
    share: float = shares["h100" if "RTX" in gpu.name else fitted.nearest(gpu, shares)]
    return share * gpu.gb_per_s * 1e9


def cycles_per_s(gpu: Datasheet) -> float:
    """Return the clock rate times the number of multiprocessors, which follows from the fp32 FLOP rate."""
    fp32_lanes = 64 if gpu.capability <= (8, 0) else 128
    return gpu.peaks.fp32 * 1e12 / (2 * fp32_lanes)


def launch_seconds(
    launch: Launch,
    gpu: Datasheet,
    l2_hit_rate: float,
    fixed_us: float,
    cycles: float,
    block_cycles: float = 0,
) -> float:
    """Return the formula's time for the given coefficients."""
    hits = l2_hit_rate if launch.nbytes <= _USABLE_L2 * gpu.l2_mb * 2**20 else 0
    work = launch.elements * cycles + launch.blocks * block_cycles
    if launch.threads and launch.blocks:
        work *= round_up(launch.blocks, gpu.multiprocessors * (2048 // launch.threads)) / launch.blocks
    limits = (1 - hits) * launch.nbytes / bytes_per_s(gpu), work / cycles_per_s(gpu)
    return float(launch.calls * fixed_us * 1e-6 + sum(t**_SHARPNESS for t in limits) ** (1 / _SHARPNESS))


@functools.cache
def _cached_seconds(launch: Launch, gpu: Datasheet) -> float:
    terms = fitted.coefficients("memory_bound")
    kernel = terms["kernels"][launch.kernel]
    return launch_seconds(launch, gpu, terms["l2_hit_rate"], *(kernel[name] for name in TERMS))
