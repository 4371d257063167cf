"""The row of `profile`: times without the profiler, and then passes that look inside the step."""

import contextlib
import pickle
from collections.abc import Iterator
from pathlib import Path

import torch

from stepbench.axes import optimizer
from stepbench.core.errors import UsageError
from stepbench.core.files import write_output
from stepbench.core.job import Outcome, ProfileJob
from stepbench.core.profiled import Profile, Synchronisation
from stepbench.core.results import Row
from stepbench.core.stats import Rule
from stepbench.core.summary import summarize
from stepbench.meters import compiler
from stepbench.meters.nvml import Gpu
from stepbench.profiling.case import Case
from stepbench.profiling.rules import diagnose
from stepbench.profiling.tally import tally
from stepbench.profiling.waits import find_waits
from stepbench.profiling.work import Traced, typical_step
from stepbench.worker.assemble import assemble, backends
from stepbench.worker.communication import record_communication
from stepbench.worker.inspection import count_and_measure, count_flops, record_trace
from stepbench.worker.joint_row import joint_row
from stepbench.worker.machine import choose_device
from stepbench.worker.step import Step
from stepbench.worker.team import ALONE, Team
from stepbench.worker.timing import time_step

_SNAPSHOT_STEPS, _SNAPSHOT_ENTRIES = 2, 1_000_000
_INFLATED = 1.5


def profile_row(job: ProfileJob, team: Team = ALONE) -> Outcome:
    device, settings = choose_device(job.settings.device), job.settings
    on_gpu, gpu = device.type == "cuda", Gpu.open(device)
    if on_gpu:
        torch.cuda.set_device(device)
    compiler.forbid_eager_fallback()
    with backends(job.variant, device):
        assembly = assemble(job.model, job.variant, settings, device, team)
        step, row = assembly.step, assembly.row(job.id, job.model.name)
        timed = time_step(step, settings.warmup, settings.steps, gpu, own_process=True)
        timed.process.cold = True
        timed.warnings += record_communication(step, timed.process)
        row.processes, row.warnings = [timed.process], row.warnings + timed.warnings
        kernels = count_and_measure(row, step, timed, gpu, own_process=True)
        trace = record_trace(row, step, timed, settings.trace)
        traced = typical_step(trace["traceEvents"], on_gpu)
        step_ms, waits = timed.step_ms, team.take(_waits(row, step), row.observed.get("traced_rank", 0))
        profile = tally(traced, on_gpu, step_ms, waits)
        if settings.memory_snapshot:
            profile.memory_snapshot = _save_snapshot(row, step, settings.memory_snapshot)
        count_flops(row, step, kernels)

    row.warnings += _doubts(traced, profile, step_ms)
    if on_gpu:
        row.kernel_launches = sum(not one.is_transfer for one in traced.work)
    row = joint_row(row, team, device)
    row.profile = profile
    summarize(row, Rule(1, sequential=False), torch.cuda.get_device_name(device) if on_gpu else None)
    profile.diagnoses = diagnose(
        Case(
            row,
            profile,
            traced,
            step_ms,
            {name: job.variant[name] for name in job.given},
            job.flags,
            has_tensor_cores=on_gpu and torch.cuda.get_device_capability(device) >= (8, 0),
            optimizer_impls=_optimizer_impls(row, device),
            sizes=_sizes(job, step),
        )
    )
    return Outcome(row=row)


def _doubts(traced: Traced, profile: Profile, step_ms: float) -> Iterator[str]:
    if traced.unplaced:
        yield f"the profiler lost the launches of {traced.unplaced:,} kernels, so the tables may lack some."
    if profile.busy_ms > _INFLATED * step_ms:
        ratio = profile.busy_ms / step_ms
        yield f"under the profiler the {profile.unit}s took {ratio:.1f} times the step, so go by shares."


def _waits(row: Row, step: Step) -> list[Synchronisation]:
    if step.device.type == "cuda":
        return find_waits(step, step.device)

    def passes() -> None:  # an optimizer's counters are on the host anyway
        Step.compute_gradients(step)
        step.clear_gradients()

    # It runs uncompiled, where libraries check values that they leave alone under a compiler.
    return [one for one in find_waits(passes, step.device) if one.in_own_code or not row.compilation]


def _save_snapshot(row: Row, step: Step, path: Path) -> str:
    torch.cuda.memory._record_memory_history(max_entries=_SNAPSHOT_ENTRIES, stacks="python")
    for _ in range(_SNAPSHOT_STEPS):
        step()
    snapshot = torch.cuda.memory._snapshot()
    torch.cuda.memory._record_memory_history(enabled=None)
    if step.team.rank:
        return str(path)
    write_output("the snapshot", path, pickle.dumps(snapshot))
    if row.observed["cuda_graphs"]:
        row.warnings.append("a CUDA graph's replay allocates nothing, so the snapshot shows little of it.")
    return str(path)


def _optimizer_impls(row: Row, device: torch.device) -> list[str]:
    with contextlib.suppress(UsageError):  # it is none of torch's
        return optimizer.all_implementations(row.variant["optimizer"] or "", device)
    return []


def _sizes(job: ProfileJob, step: Step) -> dict[str, int]:
    config = getattr(step.model, "config", None) if job.model.library == "transformers" else None
    fields = {**(vars(config) if config else {}), **job.variant["set"]}
    return {key: value for key, value in fields.items() if type(value) is int and not key.endswith("_id")}
