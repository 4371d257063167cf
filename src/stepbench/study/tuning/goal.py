"""What a search is after, and what it may not exceed."""

import math
import statistics
from dataclasses import dataclass
from typing import Self

from stepbench.core import gpus
from stepbench.core.job import Facts
from stepbench.core.numbers import size
from stepbench.core.results import Row
from stepbench.core.stats import log_time
from stepbench.core.summary import has_periodic_cost, startup_s
from stepbench.study.request import Request

SAME_PEAK = 0.01  # within this share, time decides
_OUTSIDE_THE_ALLOCATOR = gpus.CONTEXT_BYTES * 5 // 4  # compiled kernels take a little more
_FOR_TENSORS = 0.9  # of what the allocator holds
_COMPILER_SAVES_AT_MOST = 3  # times, of the activations


@dataclass(frozen=True)
class Goal:
    objective: str
    train_steps: int | None
    on_gpu: bool
    process_cap: int | None  # as the user gave it
    peak_cap: int | None
    capacity: int | None  # of the device, or the cap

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
        """Held to this, PyTorch gives back its cache as it would on a GPU of the cap's size."""
        return max(1, self.process_cap - _OUTSIDE_THE_ALLOCATOR) if self.process_cap and self.on_gpu else None

    @property
    def fx_budget(self) -> int | None:
        within = round(_FOR_TENSORS * self.allocator_bytes) if self.allocator_bytes else None
        return min(filter(None, (self.peak_cap, within)), default=None)

    @property
    def room(self) -> int | None:
        """What no peak can exceed."""
        return min(filter(None, (self.peak_cap, self.capacity)), default=None)

    def excess(self, row: Row) -> str | None:
        """Of a measured row."""
        memory = row.memory
        process = memory.process_bytes or (memory.reserved_bytes or 0) + gpus.CONTEXT_BYTES * self.on_gpu
        if self.process_cap and (over := process - self.process_cap) > 0:
            return f"its process is {size(over)} above the cap of {size(self.process_cap)}."
        if self.peak_cap and not memory.peak_bytes:
            return "its peak is unknown, so it cannot be held to the budget."
        if self.peak_cap and (over := (memory.peak_bytes or 0) - self.peak_cap) > 0:
            return f"its peak is {size(over)} above the budget of {size(self.peak_cap)}."
        return None

    def hopeless(self, estimate: Row, mode: str) -> str | None:
        """An estimate is of the eager step on a GPU. Of any other step it shows only the least."""
        least, kinds = estimate.memory.peak_bytes or 0, estimate.memory.by_kind
        if mode != "off" or "estimated_as" in estimate.observed or not self.on_gpu:
            fixed = (kinds.get("parameters") or 0) + (kinds.get("optimizer_state") or 0)
            kept = 0 if mode == "fx" else kinds.get("activations") or 0
            least = fixed + kept // _COMPILER_SAVES_AT_MOST
        if (room := self.room) and least > room:
            return f"estimated to need at least {size(least)} of the {size(room)}, so it was not run."
        return None

    def cost(self, row: Row, baseline: Row) -> float:
        """A logarithm, so that differences are ratios. Lower is better."""
        if not self.wants_speed:
            return math.log(row.memory.peak_bytes or math.inf)
        return math.log(self.job_s(row, baseline)) if self.train_steps else log_ms_a_sample(row)

    def job_s(self, row: Row, baseline: Row) -> float:
        """From its first call until it has seen the samples of the baseline's --train-steps."""
        return startup_s(row.processes[0]) + self.stepping_s(row, baseline)

    def stepping_s(self, row: Row, baseline: Row) -> float:
        return (self.train_steps or 0) * samples_a_step(baseline) * math.exp(log_ms_a_sample(row)) / 1000


def samples_a_step(row: Row) -> int:
    """Tokens where they are known, as in a speedup."""
    return int(row.tokens_per_step or row.samples_per_step or row.variant["accumulate"])


def log_steps(row: Row) -> list[float]:
    return [log_time(process.step_ms, has_periodic_cost(row)) for process in row.processes]


def log_ms_a_sample(row: Row) -> float:
    return statistics.fmean(log_steps(row)) - math.log(samples_a_step(row))
