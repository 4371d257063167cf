"""Untimed passes over a warm step: memory, energy, the kernels that ran, FLOPs and finiteness."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from stepbench.axes import attention, compile, uses_compiler
from stepbench.axes.phases import has_backward
from stepbench.core.errors import UnsupportedError, summary
from stepbench.core.numbers import size
from stepbench.core.results import PHASES, Check, Compilation, Memory, Row
from stepbench.meters import chrome, compiler, memory
from stepbench.meters.clock import synchronize
from stepbench.meters.flops import FlopCounter
from stepbench.meters.nvml import Gpu
from stepbench.meters.shards import own_part
from stepbench.meters.trace import Trace, trace_step
from stepbench.worker.communication import rank_to_trace
from stepbench.worker.step import Step
from stepbench.worker.timing import Timed
from stepbench.workloads.structure import attention_implementation, transformers_models
from stepbench.workloads.trees import tensors_in
from stepbench.workloads.workload import count_samples, count_tokens

_ENERGY_MS = 600.0  # several jumps of NVML's energy counter
_NOTABLY_UNUSED = 0.05
_OPEN_ATTENTION = (None, "eager", "sdpa")  # whose operators PyTorch's dispatcher sees


def inspect_step(
    row: Row, step: Step, timed: Timed, gpu: Gpu | None, own_process: bool, traces: Path | None = None
) -> None:
    """Fill in everything about the row that is not a time."""
    sdpa_kernels = count_and_measure(row, step, timed, gpu, own_process)
    if traces:
        record_trace(row, step, timed, traces / f"{row.id}.json")
    count_flops(row, step, sdpa_kernels)


def count_and_measure(row: Row, step: Step, timed: Timed, gpu: Gpu | None, own_process: bool) -> list[str]:
    """Returns the SDPA kernels that ran."""
    count_work(row, step)
    row.check = _finiteness(step, timed)
    return measure_step(row, step, timed, gpu, own_process).sdpa_kernels


def record_trace(row: Row, step: Step, timed: Timed, path: Path | None) -> chrome.Event:
    is_plain = row.variant["compile"] == "off" and (
        not timed.compiled.graphs or row.variant["optimizer_impl"] == "compiled"
    )
    roots = zip(step.modules, ("", "loss_fn"), strict=False)
    names = {
        one: name for root, prefix in reversed(list(roots)) for name, one in root.named_modules(prefix=prefix)
    }
    trace = chrome.record(step, step.device, timed.step_ms, names if is_plain else {})
    if step.team.group:
        row.observed["traced_rank"] = rank_to_trace(step, timed.process)
        trace = step.team.take(trace, row.observed["traced_rank"])
    row.trace = chrome.save(trace, path) if path and step.team.rank == 0 else None
    return trace


def count_flops(row: Row, step: Step, sdpa_kernels: list[str]) -> None:
    """Last, since it needs the room of the step's CUDA graphs. It settles the attention kernel too."""
    step.release_graphs()
    record_attention(row, step, sdpa_kernels, saw_sdpa=_count_flops(row, step))


def measure_step(row: Row, step: Step, timed: Timed, gpu: Gpu | None, own_process: bool) -> Trace:
    """Its memory, and how it was compiled."""
    step.last_loss = None
    on_gpu = step.device.type == "cuda"
    resident = 0 if on_gpu else _resident_bytes(step, own_process)
    may_hide_kernels = timed.compiled.graphs > 0 or row.variant["compile"] != "off"  # None in `measure`
    used, trace = trace_with_memory(row, step, timed, gpu, resident, gpu_kernels=may_hide_kernels)
    _record_peaks(row, step, used)
    record_compilation(row, step, timed, trace)
    budget, peak = row.variant.get("memory_budget"), row.memory.peak_bytes
    if isinstance(budget, int) and peak and peak > budget:
        row.warnings.append(f"the peak is {size(peak - budget)} above the budget.")
    return trace


def trace_with_memory(
    row: Row, step: Step, timed: Timed, gpu: Gpu | None, resident: int, gpu_kernels: bool
) -> tuple[memory.StepMemory | None, Trace]:
    """Start the row's memory figures. `resident` is for a CPU, which keeps no count of live bytes."""
    if step.device.type != "cuda":
        row.memory = Memory(process_bytes=memory.peak_rss_bytes())
        with step.on_one_thread():
            trace = trace_step(step, cpu_memory=True, gpu_kernels=False)
        return memory.from_allocations(resident, trace.allocations), trace

    allocator = memory.CudaMemory(step.device)
    step(allocator.mark)
    row.memory = Memory(reserved_bytes=allocator.reserved, process_bytes=gpu.process_bytes() if gpu else None)
    row.power_w = None if step.team.any(gpu is None) or not gpu else _power_w(step, timed, gpu)
    trace = trace_step(step, cpu_memory=False, gpu_kernels=gpu_kernels)
    if not (trace.launched_cuda_graphs and timed.capture):
        return allocator.step, trace
    used = timed.capture.with_replay(allocator.step)
    if used is None:
        row.warnings.append("the CUDA graphs were captured before the measurement, so the peak is unknown.")
    return used, trace


def count_work(row: Row, step: Step) -> None:
    row.parameters = sum(weight.numel() for weight in step.weights.values())
    row.trainable_parameters = sum(weight.numel() for weight in step.trainable)
    samples = row.variant["batch"] or count_samples(step.batch)
    tokens = count_tokens(step.batch)
    if tokens is None and samples and row.variant["seq"]:
        labels = step.batch.get("labels") if isinstance(step.batch, Mapping) else None
        if not row.variant["padding"]:
            tokens = samples * row.variant["seq"]
        elif isinstance(labels, torch.Tensor) and labels.shape == (samples, row.variant["seq"]):
            tokens = int((labels >= 0).sum())  # a decoder's, where the input is sound or an image
    row.samples_per_step = samples * step.accumulate if samples else None
    row.tokens_per_step = tokens * step.accumulate if tokens else None


def all_finite(tensors: list[torch.Tensor]) -> bool:
    # The largest magnitude is NaN or infinite if any entry is, and takes no memory to find.
    dense = (tensor.detach().to_dense() for tensor in map(own_part, tensors) if tensor.numel())
    largest = [torch.linalg.vector_norm(tensor, math.inf).float().cpu() for tensor in dense]
    return bool(torch.stack(largest).isfinite().all()) if largest else True


def _finiteness(step: Step, timed: Timed) -> Check:
    if step.team.any(not all_finite(step.trainable)):
        return Check(verdict="non-finite", reason="the weights became NaN or infinite.")
    if step.last_loss is not None and not math.isfinite(step.global_loss()):
        return Check(verdict="non-finite", reason="the loss is NaN or infinite.")
    if timed.process.updates == 0:
        return Check(verdict="non-finite", reason="the gradients overflow at every loss scale.")
    if step.phases == "forward+backward" and step.scaler is None:
        step.compute_gradients()
        finite = all_finite([weight.grad for weight in step.trainable if weight.grad is not None])
        step.clear_gradients()
        if not finite:
            return Check(verdict="non-finite", reason="the gradients are NaN or infinite.")
    return Check(verdict="skipped", reason="no other row computes the same thing.")


def _power_w(step: Step, timed: Timed, gpu: Gpu) -> float | None:
    def work() -> None:
        for _ in range(math.ceil(_ENERGY_MS / timed.step_ms)):
            step()
        synchronize(step.device)

    return gpu.mean_power_w(work)


def _resident_bytes(step: Step, own_process: bool) -> int:
    known = [
        *step.weights.values(),
        *step.buffers(),
        *step.optimizer_state(),
        *tensors_in(step.batch),
    ]
    live = known + memory.all_live_tensors() if own_process else known
    return memory.storage_bytes(live, step.device) + step.unseen_bytes()


def _record_peaks(row: Row, step: Step, used: memory.StepMemory | None) -> None:
    row.memory.by_kind = {
        "parameters": memory.storage_bytes(step.weights.values(), step.device),
        "gradients": None,
        "optimizer_state": step.optimizer_bytes() if step.optimizer else None,
        "activations": used.activations if used else None,
    }
    row.memory.by_phase = {phase: used.peaks.get(phase) if used else None for phase in PHASES}
    row.memory.peak_bytes = max(used.peaks.values()) if used else None


def record_compilation(row: Row, step: Step, timed: Timed, trace: Trace) -> None:
    mode, compiled = row.variant["compile"], timed.compiled
    row.observed.update(cuda_graphs=trace.launched_cuda_graphs, **step.observations())
    left_out = row.observed.get("left_out", {})
    if mode == "cudagraph" and "graph" in left_out:
        raise UnsupportedError(f"the step cannot be captured: {left_out['graph']}.")
    if mode == "step" and row.variant["fullgraph"] and ("compile" in left_out or compiled.graph_breaks):
        reason = left_out.get("compile") or compiler.graph_break_reasons(1)[0]
        raise UnsupportedError(f"--fullgraph does not hold: {reason}.")
    if compiled.graphs or mode in ("cudagraph", "fx"):
        row.compilation = Compilation(graphs=compiled.graphs, graph_breaks=compiled.graph_breaks)
        if compiled.graph_breaks:
            row.observed["graph_break_reasons"] = compiler.graph_break_reasons()
    elif uses_compiler(row.variant) and "compile" not in left_out:
        if reasons := compiler.graph_break_reasons(1):
            raise UnsupportedError(f"torch.compile compiled nothing. It gave up at: {reasons[0]}.")
        raise UnsupportedError(
            "torch.compile compiled nothing. Check that the loss function calls the model itself, "
            "and that TORCHDYNAMO_DISABLE is not set."
        )
    wanted = step.cuda_graphs or compile.asks_for_cuda_graphs(mode)
    if wanted and not trace.launched_cuda_graphs:
        why = "TORCH_LOGS=perf_hints shows why" if step.device.type == "cuda" else "they need a GPU"
        row.warnings.append(f"{'the optimizer' if mode == 'off' else mode} ran without CUDA graphs: {why}.")
    elif wanted and compiler.cuda_graph_skips():
        row.warnings.append("only part of the step ran in CUDA graphs: TORCH_LOGS=perf_hints shows why.")


@contextlib.contextmanager
def _countable_attention(step: Step) -> Iterator[None]:
    """Kernels from outside PyTorch do the same products as SDPA, but unseen."""
    name = attention_implementation(step.model)
    switched = transformers_models(step.model) if name not in _OPEN_ATTENTION else []
    for model in switched:
        model.set_attn_implementation("sdpa")
    try:
        yield
    finally:
        for model in switched:
            model.set_attn_implementation(name)


def _count_flops(row: Row, step: Step) -> bool:
    """One uncompiled micro-batch, which also gives the gradients' size. Returns whether it called SDPA."""
    counter = FlopCounter()
    try:
        # Alone, since it may fail on one rank and not on the others.
        with (
            torch.compiler.set_stance("force_eager"),
            step.without_communication(),
            _countable_attention(step),
            counter,
        ):
            loss = step.forward()
            if has_backward(step.phases):
                counter.in_backward = True
                step.backward(loss)
                gradients = [weight.grad for weight in step.trainable if weight.grad is not None]
                row.memory.by_kind["gradients"] = memory.storage_bytes(gradients, step.device)
                _warn_of_unused_weights(row, step)
    except Exception as error:  # for one, the uncompiled pass may not fit where the compiled one does
        row.warnings.append(f"FLOPs could not be counted ({summary(error, 120)}).")
    else:
        row.flops_per_step = counter.flops * step.accumulate or None
        if row.observed.get("experts_implementation") == "auto":  # transformers chooses in each call
            row.observed["experts_implementation"] = (
                "grouped_mm" if counter.saw_grouped_product else "batched_mm"
            )
    finally:
        step.clear_gradients()
    return counter.saw_sdpa


def _warn_of_unused_weights(row: Row, step: Step) -> None:
    unused = {name: w.numel() for name, w in step.weights.items() if w.requires_grad and w.grad is None}
    if (share := sum(unused.values()) / (row.trainable_parameters or 1)) >= _NOTABLY_UNUSED:
        largest = max(unused, key=unused.__getitem__)
        row.warnings.append(f"{share:.0%} of the trainable parameters got no gradient, such as {largest}.")


def record_attention(row: Row, step: Step, kernels: list[str], saw_sdpa: bool) -> None:
    requested, implementation = row.variant["attention"], attention_implementation(step.model)
    if implementation not in _OPEN_ATTENTION:
        kernels = [str(implementation)]
    elif not kernels and saw_sdpa:
        kernels = ["math"]  # the compiler takes the math kernel apart, so it leaves no trace
    elif not kernels and implementation == "eager":
        kernels = ["eager"]
    row.observed["attention_kernel"] = "+".join(kernels) or None

    allowed = attention.allowed_kernels(requested)
    if not kernels and (allowed or (requested == "sdpa" and implementation is None)):
        raise UnsupportedError(f"--attention {requested} has no effect: the model never calls SDPA.")
    if allowed and not set(kernels) <= set(allowed):
        raise UnsupportedError(f"the model chose the {'+'.join(kernels)} kernel itself, despite {requested}.")
    if "math" in kernels and not allowed:
        row.warnings.append(
            "SDPA fell back to its math kernel, which builds the whole attention matrix. "
            "--attention sdpa:flash shows why."
        )
    if requested == "eager" and kernels != ["eager"]:
        by = "the compiler replaced it" if row.compilation else "the model calls SDPA anyway"
        row.warnings.append(f"eager attention ran as SDPA's {'+'.join(kernels)} kernel: {by}.")
