"""The step of `--compile fx` rows: the plain step, traced into one graph."""

import contextlib
import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from stepbench.core.errors import BudgetError, UnsupportedError
from stepbench.fast.snapshot import Snapshot
from stepbench.graph.budget import Budget
from stepbench.graph.runner import Runner
from stepbench.graph.tracing import Subject
from stepbench.meters import exact_sums
from stepbench.meters.clock import Mark, no_mark
from stepbench.meters.memory import all_live_tensors
from stepbench.worker.fast_step import replicas_of
from stepbench.worker.step import Step


@dataclass
class FxStep(Step):
    """`forward` and `backward` stay plain, for counting FLOPs."""

    memory_budget: Budget = None
    _checked: dict[int, Runner] = field(default_factory=dict, init=False)

    @functools.cached_property
    def graph(self) -> Runner:
        try:
            if self.optimizer is None:
                return self._trace(self._passes, (self.batch, None), self.memory_budget)
            return self._trace(self._whole, (self.batch, None), self.memory_budget, self.optimizer)
        except BudgetError as error:  # the grid's other rows may meet it
            raise UnsupportedError(str(error)) from None

    def _trace(
        self,
        step: Callable[[Any], Any],
        batch: Any,
        budget: Budget,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> Runner:
        subject = Subject(step, self.model, optimizer, self.device, self.loss_fn, replicas_of(self))
        return Runner(subject, batch, budget, all_live_tensors)

    def _plain(self, batch: Any, loss_scale: Any) -> Step:
        plain = copy.copy(self)
        plain.batch = batch
        Step.compute_gradients(plain, loss_scale=loss_scale)
        return plain

    def _whole(self, inputs: Any) -> tuple[Tensor | None, list[Tensor | None]]:
        plain = self._plain(*inputs)
        Step.update(self)
        self.clear_gradients()
        return plain.last_loss, []

    def _passes(self, inputs: Any) -> tuple[Tensor | None, list[Tensor | None]]:
        return self._plain(*inputs).last_loss, [weight.grad for weight in self.trainable]

    def __call__(self, mark: Mark = no_mark) -> None:
        def mark_together(phase: str) -> None:
            mark("graph" if phase in ("backward", "optimizer") else phase)

        marks = mark_together if self.graph.plan.updates_early else mark
        self.last_loss, _ = self.graph((self.batch, None), marks, lend=True)

    def compute_gradients(self, mark: Mark = no_mark, loss_scale: float | None = None) -> None:
        if loss_scale is None:
            self.last_loss, gradients = self.graph((self.batch, None), mark, lend=True)
        else:
            self.last_loss, gradients = self._for_the_check((self.batch, torch.tensor(loss_scale)))
        for weight, gradient in zip(self.trainable, gradients, strict=True):
            weight.grad = gradient

    def _for_the_check(self, inputs: Any) -> Any:
        """Without the update the budget means something else, so this recomputes all that any budget can."""
        modes = torch._C._len_torch_function_stack()  # one of the check's takes out calls of dropout
        if modes not in self._checked:
            self._checked.clear()
            runner = self._checked[modes] = self._trace(
                self._passes, inputs, self.memory_budget and "smallest"
            )
            if not runner.replay.is_settled:  # so that the call that counts is a replay
                snapshot = Snapshot(self.buffers(), self.device, None)
                self._with_exact_backward(runner, inputs)
                snapshot.restore()
        return self._with_exact_backward(self._checked[modes], inputs)

    def _with_exact_backward(self, runner: Runner, inputs: Any) -> Any:
        """The trace has what the check does to operators, but not its switches for cuBLAS."""
        with contextlib.ExitStack() as stack:

            def mark(phase: str) -> None:
                stack.close()
                if phase == "forward":
                    stack.enter_context(exact_sums.in_products())

            return runner(inputs, mark, lend=True)

    def update(self, scaled: bool = True) -> None:
        """For the check: the graph's update from the gradients that are there."""
        self._checked.clear()

        def update_from(gradients: list[Tensor | None]) -> None:
            for weight, gradient in zip(self.trainable, gradients, strict=True):
                weight.grad = gradient
            Step.update(self, scaled)
            self.clear_gradients()

        gradients = [weight.grad for weight in self.trainable]
        self.clear_gradients()
        subject = Subject(update_from, nn.ParameterList(self.trainable), self.optimizer, self.device, None)
        Runner(subject, gradients, None, list)(gradients)

    def is_ready(self) -> bool:
        return self.last_loss is not None and self.graph.replay.is_settled

    def release_graphs(self) -> None:
        self.graph.replay.drop()

    def observations(self) -> dict[str, Any]:
        plan, obstacle = self.graph.plan, self.graph.replay.obstacle
        found: dict[str, Any] = {"graph_nodes": len(plan.program.ops)}
        if self.optimizer:
            found["update"] = "fused"
        if self.memory_budget:
            found["recomputed_nodes"] = sum(op.role == "recompute" for op in plan.program.ops)
            found.update(early_update=plan.updates_early, offloaded_bytes=plan.offloaded_bytes)
        if obstacle:
            found["left_out"] = {"a CUDA graph": obstacle}
        return found
