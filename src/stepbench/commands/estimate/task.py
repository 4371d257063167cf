"""The worker of `estimate`: it builds the step that `run` would, on a simulated GPU, and fills in its row."""

import contextlib
import faulthandler
import importlib
from collections.abc import Callable, Iterator

from torch import nn

from stepbench.axes import attention, kernels, optimizer, parallel, quantize, train
from stepbench.commands.estimate.job import EstimateJob
from stepbench.commands.estimate.step_run import StepRun
from stepbench.compat.modules import is_batch_norm
from stepbench.results.fits import withhold_verdict
from stepbench.results.row import Check, Row, Variant
from stepbench.simulator.compiled.calls import Unpredictable
from stepbench.simulator.context import SimulatedGpu, simulate_gpu
from stepbench.simulator.device.device_mode import GPU
from stepbench.simulator.device.simulator import Simulator
from stepbench.simulator.layerdrop import keep_every_layer
from stepbench.simulator.time.prediction import predict_time
from stepbench.spec.job import Outcome
from stepbench.spec.model_spec import ModelSpec
from stepbench.worker.measure.eager_pass import record_attention
from stepbench.worker.measure.inspection import count_work
from stepbench.worker.steps.assemble import assemble, backends
from stepbench.worker.steps.dist_context import SINGLE_PROCESS_CONTEXT, DistContext


def estimate_row(job: EstimateJob) -> Iterator[Outcome]:
    """Estimate one variant. Options that cannot be simulated are replaced by their eager equivalents.

    If that shows only while compiled code runs, the outcome asks for another job, which has a fresh process.
    """
    faulthandler.enable()  # code that reads a fake tensor's memory crashes, and the log then names it
    _import_bitsandbytes(job.variant)
    join, eager_because = _joining(job.variant), job.eager_because or next(_obstacles(job.variant), None)
    with (
        simulate_gpu(job.target, compiles=not eager_because) as simulated,
        join(simulated.simulator) as world,
    ):
        stand_ins = dict(_stand_ins(job.variant)) if eager_because else {}
        # Only SDPA's kernels are selected here: an external kernel's package need not be installed.
        asked = job.variant["attention"]
        sdpa_kernels = asked if attention.allowed_kernels(asked) else None
        with backends(job.variant | {"attention": sdpa_kernels}, GPU):
            try:
                row = _estimate(job, job.variant | stand_ins, simulated, world, not eager_because)
            except Unpredictable as error:
                yield Outcome(eager_because=str(error))
                return
    if eager_because:
        row.variant |= {name: job.variant[name] for name in stand_ins}
        stand_ins |= {"compile": "off"} if simulated.compiler.was_called else {}
        withhold_verdict(row, stand_ins, eager_because, job.target)
    yield Outcome(row=row)


def _import_bitsandbytes(variant: Variant) -> None:
    """Import the library before the simulation, if the variant will. PEFT does wherever it is installed.

    It calls `torch.compile` as it is imported. A simulation that saw that would record all of the first step.
    """
    if (
        quantize.is_quantized(variant)
        or train.is_lora(variant["train"])
        or variant["optimizer"] == optimizer.ADAMW_8BIT
    ):
        with contextlib.suppress(Exception):  # a step that needs it says why it failed
            importlib.import_module("bitsandbytes")


def _joining(variant: Variant) -> Callable[[Simulator], contextlib.AbstractContextManager[DistContext]]:
    """Return a function that enters the variant's process group, a fake one, as rank 0."""
    if not parallel.has_ranks(variant):
        return lambda simulator: contextlib.nullcontext(SINGLE_PROCESS_CONTEXT)
    # Slow to import, and the simulator must not be running then.
    from stepbench.simulator.device.ranks import as_rank_zero

    @contextlib.contextmanager
    def join(simulator: Simulator) -> Iterator[DistContext]:
        size = parallel.rank_count(variant)
        with as_rank_zero(size, simulator) as group:
            yield DistContext(0, size, group)

    return join


def _estimate(
    job: EstimateJob, variant: Variant, simulated: SimulatedGpu, world: DistContext, is_timed: bool
) -> Row:
    """Assemble the step on the simulated GPU, run it, and return its row."""
    assembly = assemble(job.model, variant, job.settings, GPU, world, simulated=True)
    row = Row(
        id=job.id,
        model=job.model.name,
        variant=assembly.variant,
        source="estimated",
        observed=assembly.observed,
        warnings=assembly.warnings,
        check=Check(verdict="skipped", reason="an estimate has no values to compare."),
    )
    if keep_every_layer(assembly.step.model):
        row.warnings = [warning for warning in row.warnings if not warning.startswith("LayerDrop")]
        row.warnings.append("LayerDrop skips random layers. This is the largest step, which skips none.")
    if _couples_samples(row, assembly.step.model):
        row.observed["couples_samples"] = True
    run = StepRun(assembly.step, simulated, job.target, job.only_memory)
    run.fill(row, _is_built_in_parts(row, job.model))
    row.observed |= assembly.flags.observations()
    count_work(row, assembly.step)
    row.samples_per_step = row.samples_per_step and row.samples_per_step * world.size
    row.tokens_per_step = row.tokens_per_step and row.tokens_per_step * world.size
    chosen = [kernel for kernel in attention.SDPA_KERNELS if kernel in simulated.attention.chosen]
    record_attention(row, assembly.step, chosen, saw_sdpa=False)
    row.warnings += _caveats(row, simulated.simulator)
    if is_timed and job.target.is_named and not job.only_memory:
        predict_time(row, run.mean_phases(), job.target)
    for asked, used in simulated.external_attention.replacements.items():
        row.observed["attention_kernel"] = used
        row.warnings.append(
            f"transformers gives this model {used} in place of {asked}. Give `run` that name."
        )
    return row


def _is_built_in_parts(row: Row, spec: ModelSpec) -> bool:
    """Whether `run` never needs room for the whole model: it shards from the host, or quantizes by layer."""
    by_layer = quantize.is_quantized(row.variant) and spec.library in ("transformers", "diffusers")
    return by_layer or row.variant["parallel"] == "fsdp"


def _couples_samples(row: Row, model: nn.Module) -> bool:
    """Whether a sample's gradient depends on the rest of its batch, so that micro-batches would change it."""
    normalizes = any(is_batch_norm(module) and module.training for module in model.modules())
    return normalizes or "contrastive" in row.observed.get("task", "")


def _obstacles(variant: Variant) -> Iterator[str]:
    """Yield the reasons why the variant's own step cannot be simulated."""
    mode = variant["compile"]
    if mode in ("fx", "max-autotune"):
        yield f"--compile {mode} makes choices by timing kernels"
    if variant["optimizer_impl"] in ("compiled", "apex"):
        yield f"the kernels of --optimizer-impl {variant['optimizer_impl']} are not modeled"
    if mode == "step" and kernels.uses_liger(variant):
        yield "--compile step cannot capture Liger's kernels"
    if mode not in ("off", "step") and variant["lengths"]:
        yield "compiled code depends on the shapes that it has seen, which vary with --lengths"
    if mode not in ("off", "blocks") and parallel.has_ranks(variant):
        yield f"--compile {mode} is not modeled with --parallel"


def _stand_ins(variant: Variant) -> Iterator[tuple[str, object]]:
    """Yield (axis, value): the nearest eager substitute for each option that cannot be simulated."""
    if variant["compile"] != "off":
        yield "compile", "off"
    if variant["memory_budget"] != "off":
        yield "memory_budget", "off"
    if variant["optimizer_impl"] in ("compiled", "apex"):
        known = optimizer.implementations(variant["optimizer"], GPU)
        yield "optimizer_impl", optimizer.usable(known, variant)[0]


def _caveats(row: Row, simulator: Simulator) -> Iterator[str]:
    """Yield the warnings about values that the simulator had to assume."""
    if simulator.assumed_at:
        yield (
            f"{simulator.assumed_at} depends on a top-k or an argmax. All choices, such as a router's "
            "experts, are assumed to be taken equally often."
        )
    elif "routing" in row.observed:
        yield "the router is assumed to send each expert equally many tokens."
