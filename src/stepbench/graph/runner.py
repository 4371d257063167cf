"""A traced step that trains: it holds each call to what the trace took for granted, and runs the graph."""

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from stepbench.axes.optimizer import weights_of
from stepbench.core.errors import UsageError
from stepbench.core.graphed import Graph
from stepbench.fast import batches
from stepbench.graph import agreement, update
from stepbench.graph.analysis import analyse
from stepbench.graph.budget import Budget, make_plan
from stepbench.graph.codegen import to_module
from stepbench.graph.costs import Costs
from stepbench.graph.feeding import Feed
from stepbench.graph.replay import Replay
from stepbench.graph.tracing import Subject, Trace, trace
from stepbench.graph.verify import compute_the_same
from stepbench.meters.clock import Mark, no_mark, on_device
from stepbench.workloads.trees import map_tensors

_MANY_TRACES = 4
_GLOBAL_HOOKS = [
    getattr(torch.nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]


class Runner:
    def __init__(
        self, subject: Subject, batch: Any, budget: Budget, held: Callable[[], Iterable[Tensor]]
    ) -> None:
        """`held` gives the tensors beside the graph's inputs that count against a CPU's budget."""
        start = time.perf_counter()
        self._subject, self._feed = subject, Feed(batch, subject.device)
        self._costs, self._traces = Costs(), 1
        with on_device(self._subject.device):
            self._adopt(trace(subject, self._feed.batch))
            with self._plainly():
                self.plan = make_plan(self._trace, self._costs, budget, held())
        self._feed.follow(self._trace.program)
        self.strays = self._trace.strays
        self.module, self._nodes = to_module(self.plan.program)
        self.replay = Replay(self.plan.program)
        self._planning_s = time.perf_counter() - start

    @functools.cached_property
    def analysis(self) -> Graph:
        with on_device(self._subject.device), self._plainly():
            return analyse(self.plan, self._costs, self._nodes, self._planning_s)

    def __call__(self, batch: Any, mark: Mark = no_mark, lend: bool = False) -> Any:
        """With `lend`, the results are good only until the next call."""
        with on_device(self._subject.device):
            self._require_same_step()
            with self._plainly():
                theirs = self._feed.load(batch)
                for guard in self._trace.guards:
                    guard.require_same()
                self._drop_old_gradients()
                # After all that one rank alone can refuse, so that it may trace again and still keep step.
                if replicas := self._subject.replicas:
                    replicas.require_supported()
                    agreement.agree(replicas, self._trace.buckets_digest, self._subject.device)
                given = self._trace.program.inputs
                inputs = [one.fetch() for one in (*given, *self.plan.program.inputs[len(given) :])]
                results = self.replay(self.module, inputs, mark)
                self._feed.give_back(theirs)
        if optimizer := self._subject.optimizer:
            optimizer._opt_called = True  # type: ignore[attr-defined]  # or a scheduler warns of the order
        shared = self.replay.is_captured or self._returns_inputs
        filling = iter(map(Tensor.clone, results) if shared and not lend else results)
        return map_tensors(lambda _: next(filling), self._trace.returned)

    @functools.cached_property
    def _returns_inputs(self) -> bool:
        program = self.plan.program
        return not program.returned_storages().isdisjoint(program.given_storages())

    @contextlib.contextmanager
    def _plainly(self) -> Iterator[None]:
        """The graph has autocast's casts in it."""
        with torch.autocast(self._subject.device.type, enabled=False), torch.no_grad():
            yield

    def _drop_old_gradients(self) -> None:
        """A plain step may have left some, which would take memory beside the graph's own."""
        optimizer = self._subject.optimizer
        holders = [
            weight for weight in (weights_of(optimizer) if optimizer else ()) if weight.grad is not None
        ]
        if not self._trace.clears_first and any(w.grad is not None and w.grad.any() for w in holders):
            raise UsageError(
                "the weights have gradients, which step_fn would add to, and a graph starts from none. "
                "Call optimizer.zero_grad() first."
            )
        for weight in holders:
            weight.grad = None

    def _adopt(self, found: Trace) -> None:
        self._trace = found
        self._state = self._subject.state()
        self._settings = self._read_settings()

    def _read_settings(self) -> dict[str, object]:
        kind, optimizer = self._subject.device.type, self._subject.optimizer
        scaling = self._trace.scaler_settings()
        settings: dict[str, object] = {
            "a hook of all modules": [list(table) for table in _GLOBAL_HOOKS],
            "the loss scaler": [id(one) if isinstance(one, Tensor) else one for one in scaling],
            "a switch of torch.backends": batches.backend_switches(),
            "the autocast around the call": torch.is_autocast_enabled(kind)
            and torch.get_autocast_dtype(kind),
        }
        return update.structure(optimizer, self._state.names) | settings if optimizer else settings

    def _require_same_step(self) -> None:
        """What has changed may make no difference to the operators, and only another trace can tell."""
        differing = (name for name, now in self._read_settings().items() if now != self._settings[name])
        changed = self._state.change() or next(differing, None)
        if not changed:
            return
        again = trace(self._subject, self._feed.batch)
        same = batches.signature(again.returned) == batches.signature(self._trace.returned)
        if not (same and compute_the_same(again.program, self._trace.program)):
            is_number = type(dict(self._state.changes()).get(changed)) in (int, float)
            raise UsageError(
                f"the step is no longer the one that was traced: {changed} has changed. "
                "Put it back, or trace the step again."
                + " Keep a number that varies in a tensor."
                * is_number
            )
        self.replay.drop()
        self._adopt(again)
        self._traces += 1
        if self._traces == _MANY_TRACES:
            warnings.warn(f"{changed} keeps changing, and each change costs a new trace.", stacklevel=4)
