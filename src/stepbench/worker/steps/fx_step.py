"""The step of `--compile fx` rows: the plain step, traced into one graph."""

import contextlib
import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stepbench.base.errors import BudgetError, UnsupportedError
from stepbench.compat.function_mode import function_modes
from stepbench.graph.budget import Budget
from stepbench.graph.runner import Runner
from stepbench.graph.trace.calls import single_call
from stepbench.graph.trace.tracing import TraceSpec
from stepbench.meters import exact_sums
from stepbench.meters.clock import Mark, no_mark
from stepbench.meters.memory import all_live_tensors
from stepbench.results.observed import Observed
from stepbench.runtime.state.undo import Snapshot
from stepbench.worker.steps.fast_step import replicas_of
from stepbench.worker.steps.step import Step


@dataclass
class FxStep(Step):
    """A Step that runs as a traced graph. `forward` and `backward` stay eager, for counting FLOPs."""

    memory_budget: Budget = None
    _checked: dict[int, Runner] = field(default_factory=dict, init=False)

    @functools.cached_property
    def graph(self) -> Runner:
        """The traced step. Without an optimizer, it is only the forward and backward passes."""
        try:
            if self.optimizer is None:
                return self._trace(self._forward_backward, (self.batch, None), self.memory_budget)
            return self._trace(self._full_step, (self.batch, None), self.memory_budget, self.optimizer)
        except BudgetError as error:  # the grid's other rows may meet it
            raise UnsupportedError(str(error)) from None

    def _trace(
        self, step: Callable[[Any], Any], batch: Any, budget: Budget, optimizer: Optimizer | None = None
    ) -> Runner:
        spec = TraceSpec(step, self.model, optimizer, self.device, self.loss_fn, replicas_of(self))
        return Runner(spec, batch, budget, all_live_tensors)

    def _eager_gradients(self, batch: Any, loss_scale: Any) -> Step:
        """Compute gradients eagerly on a copy of this step that has `batch`, and return the copy."""
        plain = copy.copy(self)
        plain.batch, plain.around_backward = batch, contextlib.nullcontext  # see `_with_exact_backward`
        Step.compute_gradients(plain, loss_scale=loss_scale)
        return plain

    def _full_step(self, inputs: Any) -> tuple[Tensor | None, list[Tensor | None]]:
        """The function to trace for a whole step. It returns the loss, and no gradients."""
        plain = self._eager_gradients(*inputs)
        single_call(self._update_and_clear)()
        return plain.last_loss, []

    def _update_and_clear(self) -> None:
        Step.update(self)
        self.clear_gradients()

    def _forward_backward(self, inputs: Any) -> tuple[Tensor | None, list[Tensor | None]]:
        """The function to trace for forward and backward alone. It returns the loss and the gradients."""
        return self._eager_gradients(*inputs).last_loss, [param.grad for param in self.trainable]

    def __call__(self, mark: Mark = no_mark) -> None:
        def mark_together(phase: str) -> None:
            mark("graph" if phase in ("backward", "optimizer") else phase)

        marks = mark_together if self.graph.plan.updates_early else mark
        self.last_loss, _ = self.graph((self.batch, None), marks, no_copy=True)

    def compute_gradients(self, mark: Mark = no_mark, loss_scale: float | None = None) -> None:
        if loss_scale is None:
            self.last_loss, gradients = self.graph((self.batch, None), mark, no_copy=True)
        else:
            self.last_loss, gradients = self._for_the_check((self.batch, torch.tensor(loss_scale)))
        for param, gradient in zip(self.trainable, gradients, strict=True):
            param.grad = gradient

    def _for_the_check(self, inputs: Any) -> Any:
        """Compute the loss and the gradients for the correctness check, with a graph that has no update.

        The row's budget would mean something else without the update. So if there is one, this graph
        recomputes as much as any budget could.
        """
        modes = len(function_modes())  # the check may add a mode that removes dropout
        if modes not in self._checked:
            self._checked.clear()
            budget: Budget = self.memory_budget and "smallest"
            runner = self._checked[modes] = self._trace(self._forward_backward, inputs, budget)
            if not runner.replay.is_settled:  # so that the call that counts is a replay
                snapshot = Snapshot(self.buffers(), self.device, None)
                self._with_exact_backward(runner, inputs)
                snapshot.restore()
        return self._with_exact_backward(self._checked[modes], inputs)

    def _with_exact_backward(self, runner: Runner, inputs: Any) -> Any:
        """Run the graph with the check's cuBLAS flags set for backward, since a trace records no flags."""
        with contextlib.ExitStack() as stack:

            def mark(phase: str) -> None:
                stack.close()
                if phase == "forward":
                    stack.enter_context(exact_sums.in_matmuls())

            return runner(inputs, mark, no_copy=True)

    def update(self, scaled: bool = True) -> None:
        """Apply the graph's fused update to the current gradients, for the correctness check."""
        self._checked.clear()

        def update_from(gradients: list[Tensor | None]) -> None:
            for param, gradient in zip(self.trainable, gradients, strict=True):
                param.grad = gradient
            Step.update(self, scaled)
            self.clear_gradients()

        gradients = [param.grad for param in self.trainable]
        self.clear_gradients()
        spec = TraceSpec(update_from, nn.ParameterList(self.trainable), self.optimizer, self.device, None)
        Runner(spec, gradients, None, list)(gradients)

    def is_ready(self) -> bool:
        return self.last_loss is not None and self.graph.replay.is_settled

    def release_graphs(self) -> None:
        self.graph.replay.drop()

    def observations(self) -> Observed:
        plan, reason = self.graph.plan, self.graph.replay.uncaptured_reason
        found: Observed = {"graph_nodes": len(plan.program.ops)}
        if self.optimizer:
            found["update"] = "fused"
        if self.memory_budget:
            found["recomputed_nodes"] = sum(op.role == "recompute" for op in plan.program.ops)
            found |= {"early_update": plan.updates_early, "offloaded_bytes": plan.offloaded_bytes}
        if reason:
            found["left_out"] = {"a CUDA graph": reason}
        return found
