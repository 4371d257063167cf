"""The worker of `profile`."""

import contextlib
import pickle
from collections.abc import Iterator
from pathlib import Path

import torch

from stepbench.axes import optimizer
from stepbench.base.errors import UsageError
from stepbench.base.files import write_output
from stepbench.commands.profile.analysis.case import Case
from stepbench.commands.profile.analysis.rules import diagnose
from stepbench.commands.profile.analysis.tally import tally
from stepbench.commands.profile.analysis.work import TracedStep, typical_step
from stepbench.commands.profile.job import ProfileJob
from stepbench.compat import dynamo
from stepbench.compat.cuda_memory import memory_snapshot
from stepbench.meters.host_syncs import find_host_syncs
from stepbench.meters.nvml import Gpu
from stepbench.results.profile import Profile, Synchronisation
from stepbench.results.row import Row
from stepbench.results.stats import Rule
from stepbench.results.summary import summarize
from stepbench.spec.job import Outcome
from stepbench.worker.machine import choose_device
from stepbench.worker.measure.communication import record_communication
from stepbench.worker.measure.eager_pass import count_flops
from stepbench.worker.measure.inspection import count_and_measure, record_trace
from stepbench.worker.measure.joint_row import joint_row
from stepbench.worker.measure.timing import time_step
from stepbench.worker.steps.assemble import assemble, backends
from stepbench.worker.steps.dist_context import SINGLE_PROCESS_CONTEXT, DistContext
from stepbench.worker.steps.step import Step

_SNAPSHOT_STEPS, _SNAPSHOT_ENTRIES = 2, 1_000_000
_INFLATED = 1.5  # warn if the profiled work takes this many times the unprofiled step


def profile_row(job: ProfileJob, world: DistContext = SINGLE_PROCESS_CONTEXT) -> Iterator[Outcome]:
    """Time the step without the profiler, then trace it, find its host syncs, and diagnose it."""
    device, settings = choose_device(job.settings.device), job.settings
    on_gpu, gpu = device.type == "cuda", Gpu.open(device)
    if on_gpu:
        torch.cuda.set_device(device)
    dynamo.forbid_eager_fallback()
    with backends(job.variant, device):
        assembly = assemble(job.model, job.variant, settings, device, world)
        step = assembly.step
        timed = time_step(step, settings.warmup, settings.steps, gpu, own_process=True)
        row = assembly.row(job.id, job.model.name)
        timed.process.cold = True
        timed.warnings += record_communication(step, timed.process)
        row.processes, row.warnings = [timed.process], row.warnings + timed.warnings
        kernels = count_and_measure(row, step, timed, gpu, own_process=True)
        trace = record_trace(row, step, timed, settings.trace)
        traced = typical_step(trace["traceEvents"], on_gpu)
        step_ms, waits = timed.step_ms, world.take(_host_syncs(row, step), row.observed.get("traced_rank", 0))
        profile = tally(traced, on_gpu, step_ms, waits)
        if settings.memory_snapshot:
            profile.memory_snapshot = _save_snapshot(row, step, settings.memory_snapshot)
        count_flops(row, step, kernels)

    row.warnings += profiler_warnings(traced, profile, step_ms)
    if on_gpu:
        row.kernel_launches = sum(not work.is_transfer for work in traced.work)
    row = joint_row(row, world, device)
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
            optimizer_impls=optimizer_impls(row, device),
            sizes=_sizes(job, step),
        )
    )
    yield Outcome(row=row)


def profiler_warnings(traced: TracedStep, profile: Profile, step_ms: float) -> Iterator[str]:
    if traced.unplaced:
        yield f"the profiler lost the launches of {traced.unplaced:,} kernels, so the tables may lack some."
    if profile.busy_ms > _INFLATED * step_ms:
        ratio = profile.busy_ms / step_ms
        yield f"under the profiler the {profile.unit}s took {ratio:.1f} times the step, so trust only shares."


def _host_syncs(row: Row, step: Step) -> list[Synchronisation]:
    """Find the lines where the step waits for the GPU or, on a CPU, where it would."""
    if step.device.type == "cuda":
        return find_host_syncs(step, step.device)

    def forward_backward() -> None:  # an optimizer's counters are on the host anyway
        Step.compute_gradients(step)
        step.clear_gradients()

    # This pass is uncompiled, and libraries skip some value checks when compiled. So a compiled row keeps
    # only the reads in the user's own code.
    syncs = find_host_syncs(forward_backward, step.device)
    return [sync for sync in syncs if sync.in_own_code or not row.compilation]


def _save_snapshot(row: Row, step: Step, path: Path) -> str:
    """Record a CUDA memory snapshot, and return its path. Every rank runs the steps, and rank 0 saves."""
    snapshot = memory_snapshot(step, _SNAPSHOT_STEPS, _SNAPSHOT_ENTRIES)
    if step.world.rank:
        return str(path)
    write_output("the snapshot", path, pickle.dumps(snapshot))
    if row.observed["cuda_graphs"]:
        row.warnings.append("a CUDA graph's replay allocates nothing, so the snapshot shows little of it.")
    return str(path)


def optimizer_impls(row: Row, device: torch.device) -> list[str]:
    with contextlib.suppress(UsageError):  # the optimizer is not one of torch's
        return optimizer.all_implementations(row.variant["optimizer"] or "", device)
    return []


def _sizes(job: ProfileJob, step: Step) -> dict[str, int]:
    """Return the integer options that --set can change, such as a vocabulary size that could be padded."""
    config = getattr(step.model, "config", None) if job.model.library == "transformers" else None
    fields = {**(vars(config) if config else {}), **job.variant["set"]}
    return {key: value for key, value in fields.items() if type(value) is int and not key.endswith("_id")}
