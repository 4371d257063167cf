"""One process of one row: time it and, the first time, inspect it and take its fingerprint."""

import contextlib
import gc
import weakref
from collections.abc import Iterator

import torch

from stepbench.axes import uses_compiler
from stepbench.axes.phases import OPTIMIZER_ALONE
from stepbench.core.job import Outcome, RowJob
from stepbench.core.results import Fingerprint, Row
from stepbench.meters import compiler
from stepbench.meters.nvml import Gpu
from stepbench.worker.assemble import Assembly, assemble, backends
from stepbench.worker.fingerprint import take_fingerprint, take_update_fingerprint
from stepbench.worker.inspection import inspect_step
from stepbench.worker.machine import choose_device
from stepbench.worker.optimizer_step import OptimizerStep, assemble_optimizer, inspect_optimizer
from stepbench.worker.timing import BUSY_GPU, time_step

_BUSY_GPU_BYTES = 10**9  # more than a desktop takes


def run_row(job: RowJob) -> Iterator[Outcome]:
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
        if job.task == "check":
            yield Outcome(fingerprint=_fingerprint(job, _assemble(job, device)))
            return
        row, timed_model = _measure(job, _assemble(job, device), gpu)
        # In a container, NVML may list no processes while their memory still shows.
        if taken and taken > _BUSY_GPU_BYTES and BUSY_GPU not in row.warnings:
            row.warnings.append(BUSY_GPU)
        yield Outcome(row=row)

        # Checking here saves starting a process. If it cannot be done, the parent starts one.
        if job.fingerprint and not row.failed_check:
            with contextlib.suppress(Exception):
                gc.collect()
                fresh = _assemble(job, device)
                if next(fresh.step.model.parameters(), None) is not timed_model():  # a function may cache it
                    yield Outcome(row=row, fingerprint=_fingerprint(job, fresh))


def _assemble(job: RowJob, device: torch.device) -> Assembly:
    build = assemble_optimizer if job.variant["phases"] == OPTIMIZER_ALONE else assemble
    assembly = build(job.model, job.variant, job.settings, device)
    if device.type == "cuda":
        torch.cuda.empty_cache()  # what building left behind is no part of the step
    return assembly


def _measure(job: RowJob, assembly: Assembly, gpu: Gpu | None) -> tuple[Row, "weakref.ref[torch.Tensor]"]:
    step = assembly.step
    timed = time_step(step, job.settings.warmup, job.settings.steps, gpu, own_process=True)
    timed.process.cold = job.cold
    row = assembly.row(job.id, job.model.name)
    row.processes, row.warnings = [timed.process], row.warnings + timed.warnings
    if job.inspect and isinstance(step, OptimizerStep):
        inspect_optimizer(row, step, timed, gpu, job.settings.trace)
    elif job.inspect:
        inspect_step(row, step, timed, gpu, own_process=True, traces=job.settings.trace)
    return row, weakref.ref(next(step.model.parameters(), torch.empty(0)))


def _fingerprint(job: RowJob, assembly: Assembly) -> Fingerprint:
    take = take_update_fingerprint if isinstance(assembly.step, OptimizerStep) else take_fingerprint
    return take(assembly.step, job.variant, job.settings.seed)
