"""The step of `--compile step` and `--compile cudagraph` rows, on the simulated GPU of an estimate.

Its passes are those of `simulated_passes.py`. The first step also runs what comes before a capture, since
either may need the most memory: an uncompiled forward pass that keeps no activations, and a warm-up pass that
keeps all gradients.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepbench.axes.optimizer import params_of
from stepbench.base.patches import patched
from stepbench.compat import flags
from stepbench.compat.autograd_graph import without_activations
from stepbench.fast.accumulation import add_to_grads
from stepbench.fast.forward_backward import split_loss
from stepbench.fast.ops import adam
from stepbench.fast.ops.gradients import EarlyUpdate, Gradients, GradsByParam
from stepbench.fast.ops.lazy_logits import with_real_logits
from stepbench.fast.ops.wgrad import Factors
from stepbench.meters.clock import Mark, no_mark
from stepbench.runtime import cuda
from stepbench.runtime.patching import same_under_capture
from stepbench.simulator.compiled.compiler import Compiler
from stepbench.simulator.device.simulator import Simulator
from stepbench.simulator.memory.alloc_trace import EMPTY_CACHE
from stepbench.worker.steps.fast_step import FastStep
from stepbench.worker.steps.simulated_passes import Gpu, SimulatedPasses, record_adam
from stepbench.worker.steps.simulated_planner import Planned, SimulatedPlanner


class _Adam(adam.GraphedAdam):
    """Records what the Adam kernels would read and write."""

    simulator: Simulator

    def launch(self, gradients: GradsByParam, scale: Tensor | None = None) -> None:
        for block in filter(None, map(self.simulator.block_of, gradients.values())):
            block.kind = "gradients"
        record_adam(self.simulator, self._optimizer, list(gradients), list(gradients.values()))

    def launch_fused(self, factors: dict[Tensor, Factors]) -> None:
        for param, (left, right) in factors.items():
            arguments, flops = {"self": left.T, "mat2": right}, 2 * len(left) * param.numel()
            self.simulator.op_trace.add("mm", "kernel", arguments, [left.T, right], [param], flops)
        record_adam(self.simulator, self._optimizer, list(factors), [])


@dataclass
class SimulatedFastStep(FastStep):
    """A `FastStep` that only shows the simulator its allocations and kernels. Call `attach` first."""

    def attach(self, simulator: Simulator, compiler: Compiler) -> None:
        self._simulator, self._compiler = simulator, compiler
        self._adam: _Adam | None = None
        self._early: EarlyUpdate | None = None
        self._is_prepared = False
        with patched([(cuda, "open_gpu", Gpu)]):
            self._techniques, self._fwd_bwd = self._loop.techniques, self._loop.engine.fwd_bwd
        self._fwd_bwd.follow_structure()
        self._fwd_bwd.shapes_vary = self.stream is not None
        self._passes = SimulatedPasses(simulator, compiler, self._fwd_bwd)
        self._planner = SimulatedPlanner(simulator, self._techniques)
        with patched([(simulator, "stepping", False)]):  # the batches' random tokens are the same in each run
            self._planner.expect(self.cycle)

    def __call__(self, mark: Mark = no_mark) -> None:
        if not self._is_prepared:
            self._prepare()
        sums: GradsByParam = {}
        for _ in range(self.accumulate):
            planned = self._plan()
            if planned.packing:  # `unpad` reads the mask, and a row's batches are on the GPU
                self._simulator.op_trace.add("to_host", "host", {}, [], [], syncs=True)
            self._passes.record_python(planned.packing)
            with self._compiler.captured():
                gradients = self._pass(planned, self._gradients(self._adam is not None, self._early), mark)
                if self._adam and self.accumulate == 1:
                    self._update_from(gradients)
            with torch.no_grad():
                if self._adam and self.accumulate > 1:
                    self._add_to(sums, gradients)
                else:
                    add_to_grads(gradients, borrowed=self.accumulate > 1)
            del gradients
        if self._adam and sums:
            self._update_from(sums)
        elif self.optimizer and not self._adam:
            super(FastStep, self).update()
        if self.optimizer:
            mark("optimizer")
        self.clear_gradients()

    def is_ready(self) -> bool:
        return self._is_prepared

    def _prepare(self) -> None:
        """Probe and warm up as the engine does before a capture, and make the optimizer's state."""
        events = self._simulator.alloc_trace
        planned = self._plan()
        with without_activations(), same_under_capture("masks" in self._techniques):
            if planned.packing is None:  # the probe of a bucket has only a few tokens
                self._forward(self.batch)
        events.events.append(EMPTY_CACHE)
        if self.scaler:
            self.scaler.scale(self._fwd_bwd.loss_factor)
        gradients = self._gradients(any_dtype=True, early=None)
        dtypes = {param: found.dtype for param, found in self._pass(planned, gradients, no_mark).items()}
        self.gradient_bytes = sum(param.nbytes for param in dtypes)
        if self.optimizer and self._techniques.can_act("update"):
            stepped = set(params_of(self.optimizer))
            dtypes = {param: dtype for param, dtype in dtypes.items() if param in stepped}
            reason = adam.unsupported_reason(self.optimizer, dtypes, self._simulator.step_hooks)
            self._techniques.mark_unused("update", reason)
            if dtypes and not reason:
                self._adam = _Adam(self.optimizer, dtypes)
                self._adam.simulator = self._simulator
        if self._adam and self.accumulate == 1 and self.max_grad_norm is None:
            ready = gradients.from_one_matmul & dtypes.keys()
            fused = ready & gradients.fusable if "fuse" in self._techniques else set()
            self._early = EarlyUpdate(ready, self._adam.launch, fused, self._adam.launch_fused)
        events.events.append(EMPTY_CACHE)
        self._is_prepared = True

    def _gradients(self, any_dtype: bool, early: EarlyUpdate | None) -> Gradients:
        return Gradients(self._fwd_bwd.side_stream(), any_dtype, early)

    def _plan(self) -> Planned:
        return self._planner.plan_call(self._forward, self.batch, self.batch)

    def _forward(self, batch: Any) -> tuple[Tensor, Any]:
        with flags.autocast(self.device.type, self.autocast):
            return split_loss(self.loss_fn(self.model, dict(batch) if isinstance(batch, Mapping) else batch))

    def _pass(self, planned: Planned, gradients: Gradients, mark: Mark) -> GradsByParam:
        """Run a forward and a backward pass with the techniques in place, and return the gradients."""
        with self._passes.begin(gradients, planned.packing) as finish:
            loss, extras = with_real_logits(self._forward(planned.begin()), "loss_fn's extra outputs")
            if line := self._simulator.assumed_at or self._simulator.random_read_at:
                self._compiler.cannot_predict(f"{line} reads a value that a CUDA graph cannot")
            outcome = finish(loss, extras, mark)
        self.last_loss = outcome.loss
        return outcome.gradients

    def _update_from(self, gradients: GradsByParam) -> None:
        assert self._adam
        with torch.no_grad():
            self._adam.clip_and_launch(gradients, self.max_grad_norm)
        gradients.clear()

    def _add_to(self, sums: GradsByParam, gradients: GradsByParam) -> None:
        """Record the kernel of `WeightedSum`."""
        reads = [*sums.values(), *gradients.values()]
        with self._simulator.allocating_as("gradients"):
            sums |= {param: torch.empty_like(param) for param in gradients if param not in sums}
        self._simulator.op_trace.add("stepbench::weighted_sum", "kernel", {}, reads, list(sums.values()))
