"""A traced step that trains: it holds each call to what the trace took for granted, and runs the graph."""

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path

from stepbench.core.errors import UsageError
from stepbench.core.results import Graph
from stepbench.fast import batches
from stepbench.graph import update
from stepbench.graph.analysis import analyse
from stepbench.graph.budget import Budget, make_plan
from stepbench.graph.codegen import to_module
from stepbench.graph.costs import Costs
from stepbench.graph.replay import Replay
from stepbench.graph.tracing import Subject, Trace, trace
from stepbench.graph.verify import compute_the_same
from stepbench.meters.clock import Mark, no_mark
from stepbench.workloads.trees import map_tensors, move, tensors_in

_MANY_TRACES = 4


class Runner:
    def __init__(
        self, subject: Subject, batch: Any, budget: Budget, held: Callable[[], Iterable[Tensor]]
    ) -> None:
        """`held` gives the tensors beside the graph's inputs that count against a CPU's budget."""
        start = time.perf_counter()
        self._subject, self._signature = subject, batches.signature(batch)
        self._batch = move(batch, subject.device)
        self._costs, self._traces = Costs(), 1
        with self._on_device():
            self._adopt(trace(subject, self._batch))
            with self._plainly():
                self.plan = make_plan(self._trace, self._costs, budget, held())
        self.strays = self._trace.strays
        self.module, self._nodes = to_module(self.plan.program)
        self.replay = Replay(self.plan.program)
        self._planning_s = time.perf_counter() - start

    @functools.cached_property
    def analysis(self) -> Graph:
        with self._on_device(), self._plainly():
            return analyse(self.plan, self._costs, self._nodes, self._planning_s)

    def __call__(self, batch: Any, mark: Mark = no_mark, lend: bool = False) -> Any:
        """With `lend`, the results are good only until the next call."""
        with self._on_device():
            self._load(batch)
            self._require_same_step()
            with self._plainly():
                for guard in self._trace.guards:
                    guard.require_same()
                given = self._trace.program.inputs
                inputs = [one.fetch() for one in (*given, *self.plan.program.inputs[len(given) :])]
                results = self.replay(self.module, inputs, mark)
        if optimizer := self._subject.optimizer:
            optimizer._opt_called = True  # type: ignore[attr-defined]  # or a scheduler warns of the order
        shared = self.replay.is_captured or self._returns_inputs
        filling = iter(map(Tensor.clone, results) if shared and not lend else results)
        return map_tensors(lambda _: next(filling), self._trace.returned)

    @functools.cached_property
    def _returns_inputs(self) -> bool:
        program = self.plan.program
        return not {value.storage for value in program.outputs}.isdisjoint(
            one.value.storage for one in program.inputs
        )

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        device = self._subject.device
        return torch.cuda.device(device if device.type == "cuda" else -1)

    @contextlib.contextmanager
    def _plainly(self) -> Iterator[None]:
        """The graph has autocast's casts in it."""
        with torch.autocast(self._subject.device.type, enabled=False), torch.no_grad():
            yield

    def _load(self, batch: Any) -> None:
        if type(batch) is type(self._batch) is dict and batch.keys() == self._batch.keys():
            batch = {key: batch[key] for key in self._batch}
        if batches.signature(batch) != self._signature:
            raise UsageError(
                f"this batch breaks the trace: {_difference(self._batch, batch)}. A graph has fixed shapes, "
                "so pad the batch or trace the step again."
            )
        for static, given in zip(tensors_in(self._batch), tensors_in(batch), strict=True):
            batches.load(static, given)

    def _adopt(self, found: Trace) -> None:
        self._trace = found
        self._state, self._settings = self._subject.state(), self._read_settings()

    def _read_settings(self) -> dict[str, object]:
        kind, optimizer = self._subject.device.type, self._subject.optimizer
        scaling = self._trace.scaler_settings()
        return {
            "the optimizer's set-up": optimizer and update.structure(optimizer),
            "the loss scaler": [id(one) if isinstance(one, Tensor) else one for one in scaling],
            "a switch of torch.backends": batches.backend_switches(),
            "the autocast around the call": torch.is_autocast_enabled(kind)
            and torch.get_autocast_dtype(kind),
        }

    def _require_same_step(self) -> None:
        """What has changed may make no difference to the operators, and only another trace can tell."""
        differing = (name for name, now in self._read_settings().items() if now != self._settings[name])
        changed = self._state.change() or next(differing, None)
        if not changed:
            return
        again = trace(self._subject, self._batch)
        same = batches.signature(again.returned) == batches.signature(self._trace.returned)
        if not (same and compute_the_same(again.program, self._trace.program)):
            raise UsageError(
                f"the step is no longer the one that was traced: {changed} has changed. "
                "Put it back, or trace the step again. Keep a number that varies in a tensor."
            )
        self.replay.drop()
        self._adopt(again)
        self._traces += 1
        if self._traces == _MANY_TRACES:
            warnings.warn(f"{changed} keeps changing, and each change costs a new trace.", stacklevel=4)


def _difference(traced: Any, given: Any) -> str:
    def described(batch: Any) -> dict[str, str]:
        leaves = tree_flatten_with_path(dict(batch) if hasattr(batch, "keys") else batch)[0]
        return {f"batch{keystr(path)}": _describe(leaf) for path, leaf in leaves}

    then, now = described(traced), described(given)
    for name in (*then, *now):
        if then.get(name) != now.get(name):
            return f"{name} was {then.get(name, 'absent')}, and is {now.get(name, 'absent')}"
    return "its containers, or the order of its keys, have changed"


def _describe(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
    if held := tensors_in(leaf):
        return f"{type(leaf).__name__}({', '.join(map(_describe, held))})"
    return f"{leaf!r:.60}"
