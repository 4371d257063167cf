"""The objective of a search, and its memory caps."""

import math
import statistics
from dataclasses import dataclass
from typing import Self

from stepbench.base import gpus
from stepbench.base.numbers import size
from stepbench.results.row import Row
from stepbench.results.stats import log_time
from stepbench.results.summary import goes_by_the_mean, startup_s
from stepbench.spec.job import Facts
from stepbench.study.request import Request

SAME_PEAK = 0.01  # peaks within this share of each other count as equal, and time decides
_OUTSIDE_THE_ALLOCATOR = gpus.CONTEXT_BYTES * 5 // 4  # compiled kernels take a little more
_TENSOR_SHARE = 0.9  # of the allocator's limit. The rest allows for fragmentation
_MAX_COMPILER_SAVING = 3  # a compiled step is assumed to keep at least a third of the activations


@dataclass(frozen=True)
class Goal:
    """What the search minimizes, and the memory that a config may use, in bytes."""

    objective: str
    train_steps: int | None
    on_gpu: bool
    process_cap: int | None  # --gpu or --gpu-memory: the limit for the whole process
    peak_cap: int | None  # --memory-budget: the limit for tensors
    capacity: int | None  # the device's memory or `process_cap`, whichever is smaller

    @classmethod
    def of(cls, request: Request, facts: Facts) -> Self:
        settings, budget = request.settings, request.values("memory_budget")[0]
        cap = gpus.target(settings.gpu, settings.gpu_memory).memory_bytes
        own = facts.gpu.memory_bytes if facts.gpu else facts.environment.get("ram_bytes")
        peak_cap = None if budget == "off" else budget
        capacity = min(filter(None, (cap, own)), default=None)
        return cls(settings.objective, settings.train_steps, facts.gpu is not None, cap, peak_cap, capacity)

    @property
    def wants_speed(self) -> bool:
        return self.objective == "throughput"

    @property
    def allocator_bytes(self) -> int | None:
        """The limit for PyTorch's allocator, so that it frees its cache as on a GPU of the cap's size."""
        return max(1, self.process_cap - _OUTSIDE_THE_ALLOCATOR) if self.process_cap and self.on_gpu else None

    @property
    def fx_budget(self) -> int | None:
        """The memory budget that `--compile fx` configs are planned for, or None without a cap."""
        within = round(_TENSOR_SHARE * self.allocator_bytes) if self.allocator_bytes else None
        return min(filter(None, (self.peak_cap, within)), default=None)

    @property
    def room(self) -> int | None:
        """The upper limit on any config's peak of tensor memory."""
        return min(filter(None, (self.peak_cap, self.capacity)), default=None)

    def excess(self, row: Row) -> str | None:
        """Return a message if a measured row exceeds a cap, and otherwise None."""
        memory = row.memory
        process = memory.process_bytes or (memory.reserved_bytes or 0) + gpus.CONTEXT_BYTES * self.on_gpu
        if self.process_cap and (over := process - self.process_cap) > 0:
            return f"its process is {size(over)} above the cap of {size(self.process_cap)}."
        if self.peak_cap and not memory.peak_bytes:
            return "its peak is unknown, so it cannot be compared with the budget."
        if self.peak_cap and (over := (memory.peak_bytes or 0) - self.peak_cap) > 0:
            return f"its peak is {size(over)} above the budget of {size(self.peak_cap)}."
        return None

    def predicted_oom(self, estimate: Row, mode: str) -> str | None:
        """Return a message if the estimate shows that a config cannot fit, and otherwise None.

        An estimate describes the eager step on a GPU. For any other step it gives only a lower bound: the
        parameters, the optimizer's state and a share of the activations.
        """
        least = estimate.memory.peak_bytes or 0
        if mode != "off" or "estimated_as" in estimate.observed or not self.on_gpu:
            kept = 0 if mode == "fx" else estimate.memory.bytes_of("activations")
            least = estimate.memory.bytes_of("parameters", "optimizer_state") + kept // _MAX_COMPILER_SAVING
        if (room := self.room) and least > room:
            return f"estimated to need at least {size(least)} of the {size(room)}, so it was not run."
        return None

    def cost(self, row: Row, baseline: Row) -> float:
        """Return the objective, where lower is better. It is a logarithm, so differences are ratios."""
        if not self.wants_speed:
            return math.log(row.memory.peak_bytes or math.inf)
        return math.log(self.job_s(row, baseline)) if self.train_steps else log_ms_per_sample(row)

    def job_s(self, row: Row, baseline: Row) -> float:
        """Return the seconds for a whole job of --train-steps, including startup."""
        return startup_s(row.processes[0]) + self.stepping_s(row, baseline)

    def stepping_s(self, row: Row, baseline: Row) -> float:
        """Return the seconds that `row` needs for the samples in --train-steps of the baseline's steps."""
        return (self.train_steps or 0) * samples_per_step(baseline) * math.exp(log_ms_per_sample(row)) / 1000


def samples_per_step(row: Row) -> int:
    """Return the work in one step: tokens if they are known, as in a speedup, and otherwise samples."""
    return int(row.tokens_per_step or row.samples_per_step or row.variant["accumulate"] or 1)


def log_step_times(row: Row) -> list[float]:
    """Return the logarithm of each process's step time."""
    return [log_time(process.step_ms, goes_by_the_mean(row)) for process in row.processes]


def log_ms_per_sample(row: Row) -> float:
    return statistics.fmean(log_step_times(row)) - math.log(samples_per_step(row))
