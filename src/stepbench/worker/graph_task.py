"""One row of `graph`: the analysis of its step and, if that fits, a measurement to hold it to."""

import torch

from stepbench.core.job import GraphJob, Outcome
from stepbench.core.numbers import size
from stepbench.core.results import Check, Row
from stepbench.graph.codegen import readable
from stepbench.meters.memory import all_live_tensors, free_ram_bytes, storage_bytes
from stepbench.meters.nvml import Gpu
from stepbench.worker.assemble import assemble, backends
from stepbench.worker.fx_step import FxStep
from stepbench.worker.inspection import count_work, measure_step
from stepbench.worker.machine import choose_device
from stepbench.worker.timing import time_step


def graph_row(job: GraphJob) -> Outcome:
    device = choose_device(job.settings.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with backends(job.variant, device):
        assembly = assemble(job.model, job.variant, job.settings, device)
        step = assembly.step
        assert isinstance(step, FxStep)
        analysis = step.graph.analysis
        row = assembly.row(job.id, job.model.name)
        row.check = Check(verdict="skipped", reason="`run --compile off,fx` compares it with the plain step.")
        row.graph = analysis
        count_work(row, step)
        if alone := [node.operator for node in analysis.nodes if node.time_ms is None]:
            row.warnings.append(
                f"{len(alone)} nodes, such as {alone[0]}, could not run alone and have no costs."
            )
        if analysis.peak_bytes > (room := _room(device)):
            row.warnings.append(f"the step was not run: there is room for {size(room)}. Try --memory-budget.")
        else:
            _measure(row, step, job)
    return Outcome(row=row, code=readable(step.graph.module))


def _room(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return free_ram_bytes() + storage_bytes(all_live_tensors(), device)


def _measure(row: Row, step: FxStep, job: GraphJob) -> None:
    gpu = Gpu.open(step.device)
    try:
        timed = time_step(step, job.settings.warmup, job.settings.steps, gpu, own_process=True)
        measure_step(row, step, timed, gpu, own_process=True)
    except torch.OutOfMemoryError:
        row.warnings.append("the step ran out of memory, so it has no measured figures. Try --memory-budget.")
    else:
        row.processes, row.warnings = [timed.process], row.warnings + timed.warnings
