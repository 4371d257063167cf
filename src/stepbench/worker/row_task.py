"""One process of one row: time it and, the first time, inspect it and take its fingerprint."""

import gc
import weakref
from collections.abc import Iterator

import torch

from stepbench.axes import uses_compiler
from stepbench.axes.phases import OPTIMIZER_ALONE
from stepbench.core.job import Outcome, RowJob
from stepbench.core.results import Fingerprint, Row
from stepbench.meters import compiler
from stepbench.meters.memory import allocator_limit
from stepbench.meters.nvml import Gpu
from stepbench.worker.assemble import Assembly, assemble, backends
from stepbench.worker.communication import record_communication
from stepbench.worker.fingerprint import take_fingerprint, take_update_fingerprint
from stepbench.worker.inspection import inspect_step
from stepbench.worker.joint_row import joint_row
from stepbench.worker.machine import choose_device
from stepbench.worker.optimizer_step import OptimizerStep, assemble_optimizer, inspect_optimizer
from stepbench.worker.single_process import add_single_process
from stepbench.worker.team import ALONE, Team
from stepbench.worker.timing import BUSY_GPU, time_step
from stepbench.workloads.trees import move

_BUSY_GPU_BYTES = 10**9  # more than a desktop takes


def run_row(job: RowJob, team: Team = ALONE) -> Iterator[Outcome]:
    """Each outcome replaces the one before, so the times survive whatever happens to the check."""
    device = choose_device(job.settings.device)
    gpu = Gpu.open(device)
    taken = gpu.used_bytes() if gpu else None  # before this process takes any
    if device.type == "cuda":
        torch.cuda.set_device(device)
    compiler.forbid_eager_fallback()
    if uses_compiler(job.variant) and not job.cold and not job.fingerprint:
        compiler.compile_without_helpers()

    with backends(job.variant, device):
        row, timed_model = None, None
        if job.task == "time":
            with allocator_limit(device, job.allocator_bytes):
                row, timed_model = _measure(job, _assemble(job, device, team), gpu)
            # In a container, NVML may list no processes while their memory still shows.
            if taken and taken > _BUSY_GPU_BYTES and BUSY_GPU not in row.warnings:
                row.warnings.append(BUSY_GPU)
            row = joint_row(row, team, device)
            yield Outcome(row=row)
            # Checking here saves starting a process. If it cannot be done, the parent starts one.
            if not job.fingerprint or row.failed_check:
                return
            gc.collect()
        for fingerprint in _fingerprints(job, device, team, row, timed_model):
            yield Outcome(row=row, fingerprint=fingerprint)


def _assemble(job: RowJob, device: torch.device, team: Team, find_unused: bool | None = None) -> Assembly:
    if job.variant["phases"] == OPTIMIZER_ALONE:
        assembly = assemble_optimizer(job.model, job.variant, job.settings, device)
    else:
        assembly = assemble(job.model, job.variant, job.settings, device, team, find_unused=find_unused)
    if device.type == "cuda":
        torch.cuda.empty_cache()  # what building left behind is no part of the step
    return assembly


def _measure(job: RowJob, assembly: Assembly, gpu: Gpu | None) -> tuple[Row, "weakref.ref[torch.Tensor]"]:
    step = assembly.step
    timed = time_step(step, job.settings.warmup, job.settings.steps, gpu, own_process=True)
    timed.process.cold = job.cold
    timed.warnings += record_communication(step, timed.process)
    row = assembly.row(job.id, job.model.name)
    row.processes, row.warnings = [timed.process], row.warnings + timed.warnings
    if job.inspect and isinstance(step, OptimizerStep):
        inspect_optimizer(row, step, timed, gpu, job.settings.trace)
    elif job.inspect:
        inspect_step(row, step, timed, gpu, own_process=True, traces=job.settings.trace)
    return row, weakref.ref(next(step.model.parameters(), torch.empty(0)))


def _fingerprints(
    job: RowJob,
    device: torch.device,
    team: Team,
    row: Row | None,
    timed_model: "weakref.ref[torch.Tensor] | None",
) -> Iterator[Fingerprint]:
    find_unused = None
    if job.variant["parallel"] == "ddp":  # its trial pass could change the model that is to be checked
        observed = row.observed if row else _assemble(job, device, team).observed
        find_unused = observed.get("find_unused_parameters")
        gc.collect()
    step = _assemble(job, device, team, find_unused).step
    # A function may cache its model.
    if timed_model and team.any(next(step.model.parameters(), None) is timed_model()):
        return
    if team.group is None:
        take = take_update_fingerprint if isinstance(step, OptimizerStep) else take_fingerprint
        yield take(step, job.variant, job.settings.seed)
        return
    batches = team.gather(move(step.batch, torch.device("cpu")))
    own = take_fingerprint(step, job.variant, job.settings.seed, batches)
    del step
    gc.collect()
    if team.rank == 0:
        add_single_process(own, job, device, batches)
        yield own
