"""Inspect a warm step in untimed passes: memory, energy, compilation, FLOPs and finiteness."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch

from stepbench.axes import compile, uses_compiler
from stepbench.base.errors import UnsupportedError
from stepbench.base.numbers import size
from stepbench.compat import dynamo
from stepbench.introspection import quantized
from stepbench.introspection.shards import own_part
from stepbench.meters import chrome_trace
from stepbench.meters.nvml import Gpu
from stepbench.meters.profiler import Trace
from stepbench.results.row import Check, Compilation, Row
from stepbench.worker.measure.communication import rank_to_trace
from stepbench.worker.measure.eager_pass import count_flops
from stepbench.worker.measure.memory_pass import record_peaks, resident_bytes, trace_with_memory
from stepbench.worker.measure.timing import Timed
from stepbench.worker.steps.step import Step
from stepbench.workloads.workload import count_samples, count_tokens


def inspect_step(
    row: Row, step: Step, timed: Timed, gpu: Gpu | None, own_process: bool, traces: Path | None = None
) -> None:
    """Fill in everything about the row that is not a time."""
    sdpa_kernels = count_and_measure(row, step, timed, gpu, own_process)
    if traces:
        record_trace(row, step, timed, traces / f"{row.id}.json")
    count_flops(row, step, sdpa_kernels)


def count_and_measure(row: Row, step: Step, timed: Timed, gpu: Gpu | None, own_process: bool) -> list[str]:
    """Record the row's counts, finiteness, memory and compilation. Returns the SDPA kernels that ran."""
    count_work(row, step)
    row.check = _finiteness(step, timed)
    return measure_step(row, step, timed, gpu, own_process).sdpa_kernels


def record_trace(row: Row, step: Step, timed: Timed, path: Path | None) -> chrome_trace.Event:
    """Record a Chrome trace, and save it if `path` is given.

    With several ranks, it is that of the straggler.
    """
    is_plain = row.variant["compile"] == "off" and (
        not timed.compiled.graphs or row.variant["optimizer_impl"] == "compiled"
    )
    roots = zip(step.modules, ("", "loss_fn"), strict=False)
    names = {
        mod: name for root, prefix in reversed(list(roots)) for name, mod in root.named_modules(prefix=prefix)
    }
    trace = chrome_trace.record(step, step.device, timed.step_ms, names if is_plain else {})
    if step.world.group:
        row.observed["traced_rank"] = rank_to_trace(step, timed.process)
        trace = step.world.take(trace, row.observed["traced_rank"])
    row.trace = chrome_trace.save(trace, path) if path and step.world.rank == 0 else None
    return trace


def measure_step(row: Row, step: Step, timed: Timed, gpu: Gpu | None, own_process: bool) -> Trace:
    """Record the step's memory and how it was compiled, and return its profile."""
    step.last_loss = None
    on_gpu = step.device.type == "cuda"
    resident = 0 if on_gpu else resident_bytes(step, own_process)
    # In `measure`, the mode is None.
    may_hide_kernels = timed.compiled.graphs > 0 or row.variant["compile"] != "off"
    used, trace = trace_with_memory(row, step, timed, gpu, resident, gpu_kernels=may_hide_kernels)
    record_peaks(row, step, used)
    record_compilation(row, step, timed, trace)
    _warn_of_few_shapes(row, step, trace)
    budget, peak = row.variant.get("memory_budget"), row.memory.peak_bytes
    if isinstance(budget, int) and peak and peak > budget:
        row.warnings.append(f"the peak is {size(peak - budget)} above the budget.")
    return trace


def _warn_of_few_shapes(row: Row, step: Step, trace: Trace) -> None:
    """Warn if the row keeps something for each shape of batch, which a stream's short cycle makes cheap."""
    techniques = row.observed.get("techniques", ())
    has_graphs = (trace.launched_cuda_graphs or "graph" in techniques) and "unpad" not in techniques
    if step.stream and (has_graphs or "cudnn" in trace.sdpa_kernels):
        row.warnings.append(
            f"each new shape of batch costs {'a capture' if has_graphs else 'a cuDNN plan'}. The timed "
            f"batches repeat after {len(step.cycle)}, so real data with more shapes will be slower."
        )


def count_work(row: Row, step: Step) -> None:
    """Record the numbers of parameters, samples and tokens."""
    row.parameters = sum(map(quantized.numel, step.params.values()))
    row.trainable_parameters = sum(param.numel() for param in step.trainable)
    samples = row.variant["batch"] or count_samples(step.batch)
    tokens = step.stream.mean_tokens if step.stream else count_tokens(step.batch)
    # A prompt's tokens are no measure of a denoiser's throughput.
    if tokens is None and samples and row.variant["seq"] and "denoising" not in row.observed:
        labels = step.batch.get("labels") if isinstance(step.batch, Mapping) else None
        if not row.variant["padding"]:
            tokens = samples * row.variant["seq"]
        elif isinstance(labels, torch.Tensor) and labels.shape == (samples, row.variant["seq"]):
            tokens = int((labels >= 0).sum())  # the decoder's tokens, if the input is audio or an image
    row.samples_per_step = samples * step.accumulate if samples else None
    row.tokens_per_step = round(tokens * step.accumulate) if tokens else None


def all_finite(tensors: list[torch.Tensor]) -> bool:
    # The largest magnitude is NaN or infinite if any entry is, and takes no memory to find.
    dense = (tensor.detach().to_dense() for tensor in map(own_part, tensors) if tensor.numel())
    largest = [torch.linalg.vector_norm(tensor, math.inf).float().cpu() for tensor in dense]
    return bool(torch.stack(largest).isfinite().all()) if largest else True


def _finiteness(step: Step, timed: Timed) -> Check:
    """Return a failed check if the parameters, loss or gradients are not finite, and else a skipped one."""
    if step.world.any(not all_finite(step.trainable)):
        return Check(verdict="non-finite", reason="the parameters became NaN or infinite.")
    if step.last_loss is not None and not math.isfinite(step.global_loss()):
        return Check(verdict="non-finite", reason="the loss is NaN or infinite.")
    if timed.process.updates == 0:
        return Check(verdict="non-finite", reason="the gradients overflow at every loss scale.")
    if timed.process.updates and 2 * timed.process.updates <= len(timed.process.step_ms):
        return Check(
            verdict="non-finite", reason="the gradients overflow so often that the median step has no update."
        )
    if step.phases == "forward+backward" and step.scaler is None:
        step.compute_gradients()
        finite = all_finite([param.grad for param in step.trainable if param.grad is not None])
        step.clear_gradients()
        if not finite:
            return Check(verdict="non-finite", reason="the gradients are NaN or infinite.")
    return Check(verdict="skipped", reason="no other row computes the same thing.")


def record_compilation(row: Row, step: Step, timed: Timed, trace: Trace) -> None:
    """Record what was compiled and captured. Raises UnsupportedError if the row's mode had no effect."""
    mode, compiled = row.variant["compile"], timed.compiled
    row.observed |= {"cuda_graphs": trace.launched_cuda_graphs, **step.observations()}
    disabled = row.observed.get("left_out", {})
    if mode == "cudagraph" and "graph" in disabled:
        raise UnsupportedError(f"the step cannot be captured: {disabled['graph']}.")
    if mode == "step" and row.variant["fullgraph"] and ("compile" in disabled or compiled.graph_breaks):
        reason = disabled.get("compile") or compiled.graph_break_reasons(1)[0]
        raise UnsupportedError(f"--fullgraph does not hold: {reason}.")
    if compiled.graphs or mode in ("cudagraph", "fx"):
        row.compilation = Compilation(graphs=compiled.graphs, graph_breaks=compiled.graph_breaks)
        if compiled.graph_breaks:
            row.observed["graph_break_reasons"] = compiled.graph_break_reasons()
    elif uses_compiler(row.variant) and "compile" not in disabled:
        if reasons := compiled.graph_break_reasons(1):
            raise UnsupportedError(f"torch.compile compiled nothing. It gave up at: {reasons[0]}.")
        raise UnsupportedError(
            "torch.compile compiled nothing. Check that the loss function calls the model itself, "
            "and that TORCHDYNAMO_DISABLE is not set."
        )
    wanted = step.cuda_graphs or compile.asks_for_cuda_graphs(mode)
    if wanted and not trace.launched_cuda_graphs:
        why = "TORCH_LOGS=perf_hints shows why" if step.device.type == "cuda" else "they need a GPU"
        row.warnings.append(f"{'the optimizer' if mode == 'off' else mode} ran without CUDA graphs: {why}.")
    elif wanted and dynamo.cuda_graph_skips():
        row.warnings.append("only part of the step ran in CUDA graphs: TORCH_LOGS=perf_hints shows why.")
