"""Run an assembled step on the simulated GPU, and give its row the memory, verdict and roofline bound.

The step runs twice on fake tensors. The first step creates the optimizer's state, and the second is the
steady-state step that the row describes. The allocations of building the model and of both steps are then
replayed through a model of PyTorch's caching allocator, which gives the memory and whether it fits.
"""

import copy
import itertools
import pickle
import random
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from stepbench.axes import parallel, precision
from stepbench.base.gpus import CONTEXT_BYTES, Target, datasheet
from stepbench.base.numbers import size
from stepbench.commands.estimate.memory_kinds import MemoryKinds
from stepbench.introspection.trees import tensors_in
from stepbench.meters.module_tracker import OUTSIDE, ModuleTracker
from stepbench.results.fits import cannot_fit, with_uncertainty
from stepbench.results.row import RANK_KINDS, Row
from stepbench.simulator.compiled.accuracy import allowances
from stepbench.simulator.context import SimulatedGpu
from stepbench.simulator.memory.alloc_trace import Change, Event, activation_bytes, peak_increase
from stepbench.simulator.memory.replay import Recording, estimate_memory
from stepbench.simulator.time import roofline
from stepbench.simulator.time.records import Phase
from stepbench.worker.measure.arithmetic import note_other_dtypes
from stepbench.worker.steps.simulated_fast_step import SimulatedFastStep
from stepbench.worker.steps.step import Step

_MICRO_BATCHES = 2  # to simulate: all after the first use the same memory
_MICRO_BATCHES_OF_RANKS = 3  # with several ranks the last differs too, since it communicates
_MORE_DRAWS = 7
_NOTABLE_GROWTH = 10**6
# NCCL's own buffers, which we have not measured. This is the most that its users report for one communicator
# (github.com/NVIDIA/nccl/issues/864). On four A100s they report 0.69 GB (github.com/NVIDIA/nccl/issues/964).
_NCCL_BYTES = 1600 * 10**6


class StepRun:
    """Runs a copy of the step that has only its first few micro-batches."""

    def __init__(self, step: Step, simulated: SimulatedGpu, target: Target, only_memory: bool) -> None:
        self._whole, self._simulated, self._target = step, simulated, target
        self._simulator, self._compiler = simulated.simulator, simulated.compiler
        self._step = copy.copy(step)
        self._needs_operators = not only_memory or isinstance(step, SimulatedFastStep)
        most = _MICRO_BATCHES if step.world.group is None else _MICRO_BATCHES_OF_RANKS
        self._step.accumulate = min(step.accumulate, most)
        self._phases: list[Phase] = []  # of the steady-state step

    def fill(self, row: Row, built_in_parts: bool) -> None:
        """Set the row's memory, `fits`, roofline bound and warnings."""
        step, simulator, alloc_trace = self._step, self._simulator, self._simulator.alloc_trace
        building = self._end_building(built_in_parts)
        tracker = ModuleTracker(step.model)
        simulator.module, simulator.stepping = tracker.current, True
        with tracker.watching():
            first = self._first_step()
            after_first = alloc_trace.live_bytes - step.optimizer_bytes()
            kinds, rng_state = MemoryKinds(step, simulator, tracker), _host_rng_state()
            steady, self._phases = self._record(kinds.mark)
            growth = alloc_trace.live_bytes - step.optimizer_bytes() - after_first
            self._set_memory(row, Recording(building, first, steady), kinds)
            # transformers samples a random number for LayerDrop even at a rate of 0.
            if (simulator.random_read_at or _host_rng_state() != rng_state) and "task" not in row.observed:
                self._allow_for_other_draws(row, peak_increase(steady))
        self._allow_for_recurrent_layers(row)
        to_build = 0 if built_in_parts else peak_increase(building)
        if row.fits != "no" and to_build and cannot_fit(to_build, self._target):
            row.warnings.append(
                f"the verdict is for the step. Building the model on the GPU takes {size(to_build)}, before "
                "it is cast or quantized, so `run` would run out of memory."
            )
        if growth > _NOTABLE_GROWTH:
            row.fits = "no" if row.fits == "no" else None
            row.warnings.append(
                f"each step keeps {growth / 1e6:,.0f} MB more, and this is the second step's peak. "
                "If that goes on, no GPU is large enough."
            )
        if self._needs_operators:
            self._describe_matmuls(row)
        if isinstance(step, SimulatedFastStep):
            row.observed |= step.observations()

    def mean_phases(self) -> list[Phase]:
        """Return the phases of the mean step. With --lengths, that runs each batch of the cycle."""
        if not self._step.stream:
            return self._phases
        phases, cycle = list[Phase](), self._step.cycle
        for batch in cycle:
            with self._step.using(batch):
                phases += [phase._replace(repeats=phase.repeats / len(cycle)) for phase in self._record()[1]]
        return phases

    def _end_building(self, built_in_parts: bool) -> list[Event]:
        """Return the allocations of building the model, and label what they leave."""
        alloc_trace = self._simulator.alloc_trace
        building, live = alloc_trace.drain(), alloc_trace.live
        self._simulated.attention.chosen.clear()  # making the inputs may have run a part of the model
        for block in live:  # such as a teacher's weights. The model's own are claimed later
            if block.kind in RANK_KINDS:
                block.module = OUTSIDE
            elif not self._simulator.is_workspace(block):
                block.kind, block.module = "parameters", "(outside the model)"
        if built_in_parts:
            return [event for event in building if isinstance(event, Change) and event.block in live]
        return building

    def _first_step(self) -> list[Event]:
        """Run the step until its one-time work is done, and return its allocations."""
        step, simulator = self._step, self._simulator
        simulator.hide_values(_trained_tensors(step))
        if isinstance(step, SimulatedFastStep):
            step.attach(simulator, self._compiler)
        with simulator.op_trace.recording(self._compiler.may_compile):
            step()
            while not step.is_ready():
                step()
        simulator.hide_values(_trained_tensors(step))  # lazy modules have parameters only now
        return self._compiler.rewrite(simulator.alloc_trace.drain(), [])[0]

    def _record(
        self, on_phase: Callable[[str], None] = lambda phase: None
    ) -> tuple[list[Event], list[Phase]]:
        """Run one step, and return its allocations and its phases, as compiling changes them."""
        op_trace = self._simulator.op_trace

        def mark(phase: str) -> None:
            op_trace.end_phase(phase)
            with op_trace.paused():
                on_phase(phase)

        self._step.last_loss = None  # as when `run` measures
        with op_trace.recording(self._needs_operators or self._compiler.may_compile) as phases:
            self._step(mark)
        events, phases = self._compiler.rewrite(self._simulator.alloc_trace.drain(), phases)
        return events, _with_all_micro_batches(phases, self._whole.accumulate - self._step.accumulate)

    def _set_memory(self, row: Row, recording: Recording, kinds: MemoryKinds) -> None:
        has_ranks = parallel.has_ranks(row.variant)
        row.memory, row.fits = estimate_memory(
            recording, self._target, CONTEXT_BYTES + _NCCL_BYTES * has_ranks
        )
        at_peak = row.memory.at_peak
        assert at_peak
        if has_ranks:
            row.observed["nccl_allowance_bytes"] = _NCCL_BYTES
            at_peak |= {kind: at_peak.get(kind, 0) for kind in RANK_KINDS}
        row.memory.by_kind = {**at_peak, **kinds.largest}
        if isinstance(self._step, SimulatedFastStep):  # whose gradients may never be in `.grad`
            row.memory.by_kind["gradients"] = self._step.gradient_bytes
        if self._compiler.was_called:
            row.memory.by_kind["activations"] = activation_bytes(recording.steady_step)
            row.fits = with_uncertainty(row.fits, row.memory, self._target, *allowances(row.memory))

    def _allow_for_other_draws(self, row: Row, drawn: int) -> None:
        """Make `fits` allow for a step whose memory depends on random numbers.

        It runs more steps, and requires room for the largest plus the spread between them. `drawn` is how far
        memory rose in the step that the row describes.
        """
        rises = [drawn, *(peak_increase(self._record()[0]) for _ in range(_MORE_DRAWS))]
        spread = max(rises) - min(rises)
        more = max(rises) - drawn + spread
        row.fits = with_uncertainty(row.fits, row.memory, self._target, less=0, more=more)
        row.warnings.append(
            f"{self._simulator.random_read_at or 'the step'} reads random numbers, and this is one random "
            f"outcome. {len(rises)} outcomes differ by {spread / 1e6:,.0f} MB, which the verdict allows for. "
            "A rare one may need more."
        )

    def _allow_for_recurrent_layers(self, row: Row) -> None:
        if any(isinstance(module, nn.RNNBase) for module in self._step.model.modules()):
            kept = row.memory.bytes_of("activations")
            row.fits = with_uncertainty(row.fits, row.memory, self._target, less=kept // 2, more=kept)
            row.warnings.append(
                "cuDNN keeps different buffers for recurrent layers, so their activations are a rough guess. "
                "The verdict allows for half to twice as much."
            )

    def _describe_matmuls(self, row: Row) -> None:
        """Set the roofline bound, and add the warnings about the matmuls' precision and routing."""
        step, phases = self._step, self._phases
        # The largest batch's time would be no bound for the mean step of a stream.
        if self._target.is_named and not step.stream and (gpu := datasheet(self._target.name)):
            seconds = roofline.matmul_seconds(phases, gpu)
            if step.optimizer:
                seconds += roofline.update_seconds(
                    row.memory.bytes_of("gradients"), step.optimizer_bytes(), gpu
                )
            row.floor_ms = seconds * 1000 or None
        note_other_dtypes(row, roofline.flops_by_precision([p for p in phases if p.name != "optimizer"]))
        matmuls = [op for phase in phases for op in phase.ops if op.flops]
        if any(roofline.precision_of(op) == "bf16" for op in matmuls):
            row.warnings += precision.bf16_warnings(step.device)
        if any("convolution" in op.name and roofline.precision_of(op) == "fp32" for op in matmuls):
            row.warnings.append(
                "in fp32, cuDNN may choose convolutions with a gigabyte more or less of workspace. It takes "
                "slower ones if there is no room for that."
            )
        if any("grouped_mm" in op.name for op in matmuls) or self._simulator.assumed_at:
            row.observed["routing"] = "even"


def _with_all_micro_batches(phases: list[Phase], left_out: int) -> list[Phase]:
    """Return the phases, with those of the second micro-batch repeated for each that was not simulated."""
    micro_batches = itertools.accumulate(phase.name == "forward" for phase in phases)
    return [
        phase._replace(repeats=1 + left_out) if number == 2 and phase.name != "optimizer" else phase
        for number, phase in zip(micro_batches, phases, strict=True)
    ]


def _trained_tensors(step: Step) -> list[torch.Tensor]:
    """Return the tensors that training changes: the parameters, and inputs that require gradients."""
    return [*step.params.values(), *(tensor for tensor in tensors_in(step.batch) if tensor.requires_grad)]


def _host_rng_state() -> bytes:
    """Return the states of Python's and NumPy's random generators, to detect a step that uses them."""
    return pickle.dumps((random.getstate(), np.random.get_state()))
