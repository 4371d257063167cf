"""From a trace and a budget for all live tensors to the program that runs."""

import gc
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from stepbench.core.errors import BudgetError
from stepbench.core.numbers import round_up, size
from stepbench.graph import timeline
from stepbench.graph.costs import Costs
from stepbench.graph.offload import offloaded_bytes
from stepbench.graph.planner import Planner
from stepbench.graph.program import Program
from stepbench.graph.scheduling import join_updates
from stepbench.graph.tracing import Trace
from stepbench.meters import bandwidth
from stepbench.meters.memory import storage_bytes

Budget = int | Literal["smallest"] | None

# CUDA's allocator hands out a block whole where less than 1 MiB of it would be left.
_USABLE_SHARE = {"cuda": 0.99, "cpu": 1.0}
_OF_COPY_RATE = 0.6  # a copy is slower beside other work: planned at 0.8, it held an H100's step up


@dataclass(frozen=True)
class Plan:
    program: Program
    plain: Program
    resident: int  # the bytes that are live between steps
    budget: int | None = None

    @property
    def updates_early(self) -> bool:
        """A moved update has a slot between those of the trace."""
        return any(op.role == "update" and op.slot % 2 == 0 for op in self.program.ops)

    @property
    def offloaded_bytes(self) -> int:
        return offloaded_bytes(self.program)


def make_plan(trace: Trace, costs: Costs, budget: Budget, held: Iterable[Tensor]) -> Plan:
    """`held` is what else is live on a CPU, which keeps no count."""
    program = trace.program
    if budget is not None:
        costs.measure(program)
    plain, resident = join_updates(program), _resident_bytes(trace, held)
    if budget is None:
        return Plan(plain, plain, resident)
    share = _USABLE_SHARE[program.device.type]
    limit = -1 if budget == "smallest" else int(budget * share) - resident
    if timeline.live_bytes(program, costs.scratch)[1].max() <= limit:
        return Plan(plain, plain, resident, int(budget))

    rate = bandwidth.host_bytes_per_s(program.device)
    planner = Planner(program, costs, rate and rate * _OF_COPY_RATE)
    smallest = int((resident + planner.smallest) / share) + (share < 1)
    if budget == "smallest":
        return Plan(join_updates(planner.fit(planner.smallest)), plain, resident, smallest)
    if limit < planner.smallest:
        raise BudgetError(
            f"a memory budget of {size(budget)} cannot be met. The smallest that can is {smallest} bytes "
            f"({_rounded_up(smallest)}), of which {size(resident)} are weights, optimizer state and "
            "whatever else is live between steps.",
            smallest,
        )
    return Plan(join_updates(planner.fit(limit)), plain, resident, budget)


def _rounded_up(size_bytes: int) -> str:
    """So that the short figure is a budget that can be met, too."""
    unit = 10 ** max(0, len(str(size_bytes)) - 3)
    return size(round_up(size_bytes, unit))


def _resident_bytes(trace: Trace, held: Iterable[Tensor]) -> int:
    program = trace.program
    coming = trace.update.unmade_bytes() if trace.update else 0
    coming += sum(storage.size for storage in program.returned_storages() - program.gradients)
    gc.collect()
    if program.device.type == "cuda":
        torch.cuda.current_blas_handle()  # takes its workspace
        old = [w.grad for w in (trace.update.weights if trace.update else ()) if w.grad is not None]
        return torch.cuda.memory_allocated(program.device) + coming - storage_bytes(old, program.device)
    given = (one.fetch() for one in program.inputs if one.kind != "optimizer_state")
    return storage_bytes([*held, *(one for one in given if isinstance(one, Tensor))], program.device) + coming
