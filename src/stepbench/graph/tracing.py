"""From a function that takes one training step to a program, leaving the user's objects as they were."""

import contextlib
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import fake_tensor

from stepbench.axes.optimizer import weights_of
from stepbench.core.errors import UnsupportedError, UsageError
from stepbench.fast import batches
from stepbench.fast.patching import replaced
from stepbench.fast.replicas import Replicas
from stepbench.fast.snapshot import Snapshot, host_random_state
from stepbench.fast.state import State
from stepbench.fast.wrappers import require_whole
from stepbench.graph import agreement, operators, update
from stepbench.graph.averaging import Averaging
from stepbench.graph.guards import Guard, still_open
from stepbench.graph.interception import Interception
from stepbench.graph.program import Op, Program, make_op, without_dead_code
from stepbench.graph.recorder import CarriedOver, Recorder
from stepbench.graph.verify import compute_the_same
from stepbench.meters.owners import OUTSIDE, Owners
from stepbench.meters.source_lines import quoted_caller
from stepbench.workloads.trees import map_tensors, tensors_in

_READS_MEMORY = re.compile("data is not allocated yet|Cannot access data pointer")
_SCALER_FIELDS = ("_scale", "_growth_tracker", "_growth_factor", "_backoff_factor", "_growth_interval")


@dataclass
class Subject:
    """What is traced."""

    step: Callable[[Any], Any]  # of the batch
    model: nn.Module
    optimizer: torch.optim.Optimizer | None
    device: torch.device
    code: object  # the user's function within `step`
    replicas: Replicas | None = None

    def state(self) -> State:
        return State(self.device, model=self.model, step=self.code)


@dataclass
class Trace:
    program: Program
    guards: list[Guard]
    returned: Any  # with the outputs' examples in it
    update: update.Update | None
    scalers: list[torch.amp.GradScaler]
    strays: list[str]  # what would keep a gradient that the optimizer does not use
    clears_first: bool  # the gradients, before its first backward pass
    buckets_digest: int

    def scaler_settings(self) -> list[object]:
        return [getattr(scaler, name) for scaler in self.scalers for name in _SCALER_FIELDS]


def trace(subject: Subject, batch: Any) -> Trace:
    """The program reads the tensors of this very `batch`, so fill them before each run."""
    require_whole(subject.model)
    if subject.optimizer:
        update.require_traceable(subject.optimizer)
    state = subject.state()
    if state.irreversible:
        raise UnsupportedError(f"the step cannot be traced: it reads from {state.irreversible}, an iterator.")
    snapshot = Snapshot([], subject.device, state)
    try:
        found = _trace_undisturbed(subject, batch, state)
        if changed := state.change():
            _require_no_memory(subject, batch, found, changed)
    except BaseException:
        snapshot.restore()
        raise
    made = [dict(vars(scaler)) for scaler in found.scalers]
    snapshot.restore()
    for scaler, fields in zip(found.scalers, made, strict=True):  # its tensors are inputs now
        vars(scaler).update(fields)
    return found


def _trace_undisturbed(subject: Subject, batch: Any, state: State) -> Trace:
    """Once more, if DistributedDataParallel has joined in."""
    wrapper = subject.replicas.wrapper if subject.replicas else None
    try:
        found = _trace_once(subject, batch, state)
        if not (wrapper and wrapper.call_off()):
            return found
    except (UnsupportedError, RuntimeError):
        if not (wrapper and wrapper.call_off()):
            raise
    state.restore()
    return _trace_once(subject, batch, state)


def _require_no_memory(subject: Subject, batch: Any, first: Trace, changed: str) -> None:
    """Python state that the step changes is harmless only if the next step does not build on it."""
    state = subject.state()
    try:
        second = _trace_once(subject, batch, state)
    except CarriedOver:
        raise UnsupportedError(
            f"the step cannot be traced: it keeps a new tensor for the next step, in {changed} or elsewhere. "
            "Write into a buffer with copy_() or, for a cache, call the model once first."
        ) from None
    else:
        for name, value in state.changes():
            if not tensors_in(value) and not (isinstance(value, dict) and not value):
                raise UnsupportedError(
                    f"the step cannot be traced: each step changes {name}, and Python runs only in the "
                    "trace. Do that between the calls, or in a tensor."
                )
        if not compute_the_same(first.program, second.program):
            raise UnsupportedError(
                f"the step cannot be traced: the first step changes {changed}, and the next "
                "runs other operators. Call the model once first."
            )
    finally:
        state.restore()


def _trace_once(subject: Subject, batch: Any, state: State) -> Trace:
    model, optimizer = subject.model, subject.optimizer
    names = state.labels | {t: name for name, t in (*model.named_buffers(), *model.named_parameters())}
    owners = Owners(model, name_of=lambda name, _: name or OUTSIDE)
    recorder = Recorder(subject.device, names, owners.current)
    for tensor in (*model.parameters(), *model.buffers()):
        recorder.value_of(tensor)
    averaging = Averaging(subject.replicas, recorder) if subject.replicas else None
    updater = update.Update(optimizer, recorder, names, averaging) if optimizer else None
    interception, drawn = Interception(recorder, averaging), host_random_state()
    fake_batch = _declare(batch, recorder)
    try:
        with _surroundings(recorder), owners.watching(), interception.watching():
            with updater.standing_in() if updater else contextlib.nullcontext(), recorder, interception:
                returned = subject.step(fake_batch)
            recorder.require_random_state()
            _require_whole_step(subject, interception, updater)
            stepped = set(weights_of(optimizer)) if optimizer else set(recorder.leaves)
            strays = [
                names.get(w, "a tensor") for w in recorder.leaves if w.grad is not None and w not in stepped
            ]
    except Exception as error:
        if recorder.refusal:
            raise recorder.refusal from None
        if _READS_MEMORY.search(str(error)):
            line = quoted_caller(traceback.extract_tb(error.__traceback__))
            raise UnsupportedError(
                f"the step cannot be traced: {line} reads a tensor's memory itself."
            ) from error
        raise
    finally:
        for leaf, gradient in recorder.leaves.items():
            leaf.grad = gradient
        for scaler, notes in interception.scalers.items():
            scaler._per_optimizer_states = notes
    if recorder.refusal:
        raise recorder.refusal
    if host_random_state() != drawn:
        raise UnsupportedError("the step cannot be traced: it draws random numbers with Python or NumPy.")

    program = recorder.program
    program.outputs = [recorder.value_of(tensor) for tensor in tensors_in(returned)]
    returned = map_tensors(lambda tensor: torch.empty(0), returned)
    try:
        batches.signature(returned)
    except UnsupportedError as error:
        raise UnsupportedError(str(error).replace("the batch holds", "the step returns")) from None
    recorder.close()
    program = without_dead_code(program)
    program.ops = _with_phases(program.ops)
    guards = still_open(recorder.guards, program)
    scalers, sent = list(interception.scalers), agreement.digest(averaging.sent if averaging else [])
    return Trace(program, guards, returned, updater, scalers, strays, interception.cleared_first, sent)


def _declare(batch: Any, recorder: Recorder) -> Any:
    parts = batch if isinstance(batch, tuple | list) else [batch]
    names = {
        id(value): str(key) for part in parts if isinstance(part, Mapping) for key, value in part.items()
    }

    def declare(tensor: Tensor) -> Tensor:
        fake = recorder.blank(tensor)
        recorder.add_input(names.get(id(tensor), "batch"), "batch", fake, lambda: tensor)
        return fake

    return map_tensors(declare, batch)


@contextlib.contextmanager
def _surroundings(recorder: Recorder) -> Iterator[None]:
    recorder.watch_random_states()
    torch.clear_autocast_cache()
    try:
        with (
            torch.enable_grad(),
            torch.autograd.set_multithreading_enabled(False),
            torch.compiler.set_stance("force_eager"),
            replaced(fake_tensor.log, "disabled", True),  # it logs errors that are then dealt with
        ):
            yield
    finally:
        torch.clear_autocast_cache()


def _require_whole_step(subject: Subject, seen: Interception, updater: update.Update | None) -> None:
    if not subject.optimizer or not updater:
        return
    if not updater.steps:
        raise UsageError("step_fn never calls optimizer.step().")
    left = any(weight.grad is not None for weight in weights_of(subject.optimizer))
    if not updater.weights:
        raise UsageError("none of the optimizer's weights has a gradient at its step. Call backward() first.")
    if left and not seen.cleared_first:
        raise UsageError(
            "step_fn leaves its gradients for the next step, and a graph starts from none. "
            "Call optimizer.zero_grad() in it, without set_to_none=False."
        )


def _with_phases(ops: list[Op]) -> list[Op]:
    """What lies between a backward pass and an update, such as clipping, belongs to the update."""
    between: list[Op] = []
    latest = "forward"
    for op in ops:
        if op.phase == "forward":
            between.append(op)
            continue
        if op.phase == "optimizer" and latest != "forward":
            for one in between:
                one.phase, one.module = "optimizer", update.MODULE
        between, latest = [], op.phase
    for op in between:
        op.phase = latest

    marked = []
    for op, following in zip(ops, [*ops[1:], None], strict=True):
        marked.append(op)
        if following is None or following.phase != op.phase:
            marked.append(make_op(operators.end_of, (op.phase,), phase=op.phase, role="bookkeeping"))
    for position, op in enumerate(marked):
        op.slot = 2 * position + 1
    return marked
