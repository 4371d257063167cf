"""The optimizer's step alone, over a model's parameter shapes, with gradients that stay where they are."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from stepbench import workloads
from stepbench.axes import optimizer, train
from stepbench.core.errors import UsageError
from stepbench.core.model_spec import ModelSpec
from stepbench.core.results import Check, Row, Variant
from stepbench.core.settings import Settings
from stepbench.meters import compiler, memory
from stepbench.meters.clock import Mark, no_mark
from stepbench.meters.nvml import Gpu
from stepbench.worker.assemble import Assembly
from stepbench.worker.inspection import all_finite, record_compilation, record_trace, trace_with_memory
from stepbench.worker.rank_workload import seed_everything
from stepbench.worker.step import Step
from stepbench.worker.timing import Timed
from stepbench.workloads.workload import model_loss

_WEIGHT_SIZE = 0.02
_OVERWRITES = "this implementation writes into the gradients, so they did not stay fixed."


@dataclass
class OptimizerStep(Step):
    all_parameters: int = 0  # the frozen ones too, which are not made

    def __call__(self, mark: Mark = no_mark) -> None:
        self.update()
        mark("optimizer")

    def update(self, scaled: bool = True) -> None:
        if self.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        super().update(scaled)

    def clear_gradients(self) -> None:
        pass

    def gradients(self) -> list[torch.Tensor]:
        return [weight.grad for weight in self.trainable if weight.grad is not None]


def assemble_optimizer(
    spec: ModelSpec, variant: Variant, settings: Settings, device: torch.device
) -> Assembly:
    seed_everything(settings.seed)
    model = train.apply(workloads.source(spec).skeleton(spec, variant, settings), variant["train"])
    shapes = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if not shapes:
        raise UsageError("the model has no trainable parameters.")
    compiled = variant["optimizer_impl"] == "compiled"
    weights = {}
    for name, like in shapes.items():
        weight = weights[name] = nn.Parameter(torch.empty_like(like, device=device).normal_(0, _WEIGHT_SIZE))
        weight.grad = torch.randn_like(weight)
        if compiled:  # or a CUDA graph copies every gradient in every step
            compiler.mark_static(weight.grad)
    cuda_graphs = compiled and device.type == "cuda"
    holder = nn.ParameterList(weights.values())
    step = OptimizerStep(
        model=holder,
        runner=holder,
        batch=(),
        loss_fn=model_loss,
        device=device,
        phases=variant["phases"],
        optimizer=optimizer.build(
            weights.values(),
            variant["optimizer"],
            variant["optimizer_arg"],
            variant["optimizer_impl"],
            device,
            cuda_graphs,
        ),
        cuda_graphs=cuda_graphs,
        all_parameters=sum(weight.numel() for weight in model.parameters()),
    )
    step.weights = dict(weights)
    observed = {"model_class": type(model).__name__, "tensors": len(weights)}
    return Assembly(step, variant, {**observed, "optimizer_class": type(step.optimizer).__name__}, [])


def inspect_optimizer(
    row: Row, step: OptimizerStep, timed: Timed, gpu: Gpu | None, traces: Path | None
) -> None:
    """Fill in everything about the row that is not a time."""
    row.parameters = step.all_parameters
    row.trainable_parameters = sum(weight.numel() for weight in step.trainable)
    finite, on_gpu = all_finite(step.trainable), step.device.type == "cuda"
    by_kind = {
        "parameters": memory.storage_bytes(step.trainable, step.device),
        "gradients": memory.storage_bytes(step.gradients(), step.device),
        "optimizer_state": step.optimizer_bytes(),
    }
    # Weights and state are read and written once, and gradients read: 28 bytes a parameter for Adam in fp32.
    row.bytes_per_step = 2 * sum(by_kind.values()) - by_kind["gradients"]

    resident = torch.cuda.memory_allocated(step.device) if on_gpu else sum(by_kind.values())
    with _noting_changed_gradients(row, step):
        used, trace = trace_with_memory(row, step, timed, gpu, resident, gpu_kernels=True)
    row.kernel_launches = trace.kernel_launches
    row.memory.peak_bytes = peak = used.peaks["optimizer"] if used else None
    row.memory.by_phase = {"optimizer": peak}
    row.memory.by_kind = {**by_kind, "temporaries": None if peak is None else max(0, peak - resident)}
    record_compilation(row, step, timed, trace)
    if not finite and _OVERWRITES not in row.warnings:
        hint = " fp16 rounds a small eps to zero: try --optimizer-arg eps=1e-3."
        has_eps = row.variant["precision"] == "fp16-true" and "eps" in optimizer.arguments(
            row.variant["optimizer"]
        )
        row.check = Check(verdict="non-finite", reason="the weights became NaN or infinite." + hint * has_eps)
    elif row.variant["optimizer_impl"] == "loop":
        row.check.reason = "it is what the other implementations are checked against."
    if traces:
        record_trace(row, step, timed, traces / f"{row.id}.json")


@contextlib.contextmanager
def _noting_changed_gradients(row: Row, step: OptimizerStep) -> Iterator[None]:
    """Nesterov's foreach form does. Fed back step after step, they overflow, which training would not."""
    probe = step.gradients()[0].normal_()  # it may be NaN by now
    before = probe.flatten()[:64].cpu().clone()
    yield
    if not torch.equal(before, probe.flatten()[:64].cpu()):
        row.warnings.append(_OVERWRITES)
