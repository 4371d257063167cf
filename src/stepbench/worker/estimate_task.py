"""One row of `estimate`: the step that `run` would assemble, taken twice on a GPU that is not there."""

import contextlib
import copy
import faulthandler
import pickle
import random
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import nn

from stepbench.axes import attention, optimizer, parallel
from stepbench.core.errors import UnsupportedError
from stepbench.core.gpus import CONTEXT_BYTES, Target, datasheet
from stepbench.core.job import EstimateJob
from stepbench.core.results import RANK_KINDS, Check, Row, Variant
from stepbench.forecast.disguise import GPU
from stepbench.forecast.floor import Work, update_seconds
from stepbench.forecast.pretence import Pretence, pretend
from stepbench.forecast.replay import Recording, account
from stepbench.forecast.simulator import Simulator
from stepbench.forecast.tape import Change, Event
from stepbench.meters.owners import OUTSIDE, Owners
from stepbench.worker.assemble import assemble, backends
from stepbench.worker.inspection import count_work, record_attention
from stepbench.worker.kinds import Kinds
from stepbench.worker.step import Step
from stepbench.worker.team import ALONE, Team
from stepbench.workloads.trees import tensors_in

_MICRO_BATCHES = 2  # all after the first are alike
_MICRO_BATCHES_OF_RANKS = 3  # but for the last, in which they communicate
_NOTABLE_GROWTH = 10**6
# NCCL's own buffers, which we have not measured. This is the most that its users report for one communicator
# (github.com/NVIDIA/nccl/issues/864). On four A100s they report 0.69 GB (github.com/NVIDIA/nccl/issues/964).
_NCCL_BYTES = 1600 * 10**6
_TORCHS_OWN_ATTENTION = (None, "eager", "sdpa")


def estimate_row(job: EstimateJob) -> Row:
    faulthandler.enable()  # code that reads a phantom past PyTorch crashes, and the log then names it
    if job.variant["attention"] == "flash_attention_2" and job.target.capability < (8, 0):
        raise UnsupportedError("flash_attention_2 needs an Ampere or newer GPU.")
    join = _joining(job.variant)
    with pretend(job.target) as pretence, join(pretence.simulator) as team:
        stand_ins = dict(_stand_ins(job.variant))
        with backends(job.variant | stand_ins, GPU):
            row = _estimate(job, job.variant | stand_ins, pretence, team)
    row.variant |= {name: job.variant[name] for name in stand_ins}
    if stand_ins:
        row.observed["estimated_as"] = stand_ins
    return row


def _joining(variant: Variant) -> Callable[[Simulator], contextlib.AbstractContextManager[Team]]:
    if not parallel.has_ranks(variant):
        return lambda simulator: contextlib.nullcontext(ALONE)
    # Slow to import, and the simulator must not be running then.
    from stepbench.forecast.ranks import first_of

    @contextlib.contextmanager
    def join(simulator: Simulator) -> Iterator[Team]:
        size = parallel.rank_count(variant)
        with first_of(size, simulator) as group:
            yield Team(0, size, group)

    return join


def _estimate(job: EstimateJob, variant: Variant, pretence: Pretence, team: Team) -> Row:
    assembly = assemble(job.model, variant, job.settings, GPU, team)
    row = Row(
        id=job.id,
        model=job.model.name,
        variant=assembly.variant,
        source="estimated",
        observed=assembly.observed,
        warnings=assembly.warnings,
        check=Check(verdict="skipped", reason="an estimate has no values to compare."),
    )
    _simulate(row, assembly.step, pretence, job.target)
    count_work(row, assembly.step)
    row.samples_per_step = row.samples_per_step and row.samples_per_step * team.size
    row.tokens_per_step = row.tokens_per_step and row.tokens_per_step * team.size
    kernels = [kernel for kernel in attention.SDPA_KERNELS if kernel in pretence.attention.chosen]
    record_attention(row, assembly.step, kernels, saw_sdpa=False)
    row.warnings += _caveats(row, assembly.step, pretence.simulator)
    return row


def _stand_ins(variant: Variant) -> Iterator[tuple[str, object]]:
    """The nearest eager PyTorch to what cannot be simulated."""
    if variant["compile"] != "off":
        yield "compile", "off"
    if variant["memory_budget"] != "off":
        yield "memory_budget", "off"
    if variant["optimizer_impl"] in ("compiled", "apex"):
        yield (
            "optimizer_impl",
            optimizer.usable(optimizer.implementations(variant["optimizer"], GPU), variant)[0],
        )
    if attention.implementation(variant["attention"]) not in _TORCHS_OWN_ATTENTION:
        yield "attention", "sdpa"


def _simulate(row: Row, step: Step, pretence: Pretence, target: Target) -> None:
    simulator, tape = pretence.simulator, pretence.simulator.tape
    building, has_ranks = tape.cut(), parallel.has_ranks(row.variant)
    if row.variant["parallel"] == "fsdp":  # a model that is too large is built on the host
        building = _lasting(building, simulator)
    pretence.attention.chosen.clear()  # making the inputs may have run a part of the model
    for block in tape.live:  # such as a teacher's weights. The model's own are claimed later
        if block.kind in RANK_KINDS:
            block.module = OUTSIDE
        elif not (has_ranks and simulator.is_workspace(block)):  # of DDP's rehearsal
            block.kind, block.module = "parameters", "(outside the model)"
    short = copy.copy(step)
    short.accumulate = min(step.accumulate, _MICRO_BATCHES_OF_RANKS if has_ranks else _MICRO_BATCHES)
    owners, work = Owners(step.model), Work()
    simulator.module, simulator.stepping = owners.current, True
    with owners.watching():
        simulator.hide_values(_learnt(step))
        short()
        while not short.is_ready():
            short()
        first, after_first, state_bytes = tape.cut(), _live_bytes(simulator), step.optimizer_bytes()
        simulator.hide_values(_learnt(step))  # lazy modules have weights only now
        kinds, dice = Kinds(short, simulator, owners), _dice()
        simulator.observers.append(work)
        short.last_loss = None  # as when `run` measures
        short(kinds.mark)
    # transformers draws for LayerDrop even at a rate of 0, and the workload warns of any other.
    if (simulator.drawn_at or _dice() != dice) and "task" not in row.observed:
        row.warnings.append(
            f"{simulator.drawn_at or 'the step'} reads random numbers. "
            "If they change what runs, this is the memory of one draw, and another may need more."
        )
    beside = CONTEXT_BYTES + _NCCL_BYTES * has_ranks
    row.memory, row.fits = account(Recording(building, first, tape.cut()), target, beside)
    assert row.memory.at_peak
    if has_ranks:
        row.observed["nccl_allowance_bytes"] = _NCCL_BYTES
        row.memory.at_peak |= {kind: row.memory.at_peak.get(kind, 0) for kind in RANK_KINDS}
    row.memory.by_kind = {**row.memory.at_peak, **kinds.largest}

    if (
        growth := _live_bytes(simulator) - after_first - step.optimizer_bytes() + state_bytes
    ) > _NOTABLE_GROWTH:
        row.warnings.append(
            f"each step keeps {growth / 1e6:,.0f} MB more, and this is the second one's peak."
        )
    if target.is_named and (gpu := datasheet(target.name)):
        seconds = work.seconds(gpu) * step.accumulate / short.accumulate
        if step.optimizer:
            seconds += update_seconds(kinds.largest["gradients"] or 0, step.optimizer_bytes(), gpu)
        row.floor_ms = seconds * 1000 or None
    if work.saw_fp32_convolution:
        row.warnings.append(
            "in fp32, cuDNN may choose convolutions with a gigabyte of scratch memory, which is not counted."
        )
    if work.saw_grouped_product or simulator.assumed_at:
        row.observed["routing"] = "even"


def _lasting(events: list[Event], simulator: Simulator) -> list[Event]:
    return [event for event in events if isinstance(event, Change) and event.block in simulator.tape.live]


def _learnt(step: Step) -> list[torch.Tensor]:
    return [*step.weights.values(), *(tensor for tensor in tensors_in(step.batch) if tensor.requires_grad)]


def _dice() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _live_bytes(simulator: Simulator) -> int:
    return sum(block.size for block in simulator.tape.live)


def _caveats(row: Row, step: Step, simulator: Simulator) -> Iterator[str]:
    if simulator.assumed_at:
        yield (
            f"{simulator.assumed_at} depends on a top-k or an argmax. All choices, such as a router's "
            "experts, are assumed to be taken equally often."
        )
    elif "routing" in row.observed:
        yield "the router is assumed to send each expert equally many tokens."
    if any(isinstance(module, nn.RNNBase) for module in step.model.modules()):
        yield "cuDNN keeps other buffers for recurrent layers, so their activations are a rough guess."
