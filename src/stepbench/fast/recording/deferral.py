"""Running the loss function's Python in every step, while its work on tensors is *deferred*.

Each torch call that the function makes is intercepted, and looked up in a tree of the calls that earlier
steps made. A known call returns placeholders at once. A new one first runs in a probe, to learn the shapes of
its results. A module with a guard counts as one call. For any other module, its Python runs too.

When the function returns, its path through the tree is a tape, for which the engine replays or captures a
CUDA graph. Warm-up and capture run the tape, so the user's Python runs exactly once, whatever it reads or
changes.

If the function needs a real value, as `loss.item()` does, the tape so far is *materialized*: it runs, the
placeholders become its results, and the rest of the step runs without a graph.
"""

import contextlib
import copy
import functools
import gc
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stepbench.compat.autograd_nodes import unprofiled
from stepbench.compat.flags import Flags, Modes, backend_flags
from stepbench.compat.pytree import tree_leaves
from stepbench.fast.compiler.regions import Outside
from stepbench.fast.recording import torch_functions
from stepbench.fast.recording.call_tree import CallTree, Recording
from stepbench.fast.recording.guards import Guard, Guards, may_get_hidden_state
from stepbench.fast.recording.interception import RUN, Interception
from stepbench.fast.recording.placeholder import has_attributes
from stepbench.fast.recording.probe import ChangesState, NeedsPython, TakesGradients, UserCodeReached
from stepbench.fast.recording.side_effects import NotReplayable
from stepbench.fast.recording.slots import Slots
from stepbench.fast.recording.tape import Call, Input, Layout
from stepbench.fast.techniques import CHANGE_AUTOGRAD
from stepbench.introspection.source_lines import caller
from stepbench.runtime.flattening import Opaque, Path, Spec, flatten, unflatten


@dataclass
class Deferred:
    """The work that the loss function has asked for. Steps with equal keys have the same tape."""

    calls: list[Call]
    inputs: list[Input]
    wanted: tuple[int, ...]  # the slots whose placeholders Python still holds
    key: tuple[Hashable, ...] = ()  # the last call, and then what does not depend on the batch's length
    # Makes the tape for a few tokens, if that is known to have the same side effects. It is cheaper to probe.
    shortened: Callable[[], "Deferred"] | None = None


# Runs a partial tape and returns its values by slot. It is given the reason, and the techniques to disable.
Materialize = Callable[[Deferred, str, Collection[str], Outside], dict[int, Tensor]]


class Deferral:
    """Records one call of the loss function. It is the `Handler` of an `Interception`."""

    def __init__(
        self, tree: CallTree, device: torch.device, materialize: Materialize, per_token: Collection[Tensor]
    ) -> None:
        """`per_token` are the batch's tensors whose length may vary from step to step."""
        self._tree, self._device, self._materialize = tree, device, materialize
        self._interception = Interception(self)
        self._modes = Modes.now(device)
        self._calls: list[Call] = []
        self.slots = Slots(device, per_token)
        self._guarded: set[Guards] = set()
        self._recording: Recording | None = None
        self._made_garbage = self.is_materialized = False
        self.unguarded: dict[nn.Module, str] = {}  # modules with parameters whose Python ran, and why

    def run(self, function: Callable[[Any], Any], batch: Any) -> Any:
        """Call `function(batch)`, with its torch calls recorded."""
        batch = self.slots.take_batch(batch)
        try:
            with self._interception.watching():
                return function(batch)
        except Exception:
            with contextlib.suppress(Exception):  # eager would have come this far
                self.materialize("the loss function failed")
            raise
        finally:
            self._end_recording()

    def finish(self, loss: Tensor) -> Deferred | None:
        """The finished tape, after the function has returned. None if it had to be materialized."""
        if self.is_materialized:
            return None
        if self._made_garbage:  # Dynamo's leftovers hold the function's frame, and with it dead placeholders
            gc.collect()
        wanted = self.slots.wanted()
        if not self.slots.is_ours(loss) or loss.tape_slot is None:  # type: ignore[attr-defined]
            self.materialize("the loss was computed before the step")
        elif not self.slots.shared.isdisjoint(wanted):
            self.materialize("the loss function keeps a view of a parameter or a buffer")
        else:
            flags = backend_flags(), self._modes
            key = (self._last, wanted, loss.tape_slot, tuple(self.slots.new_inputs), flags)  # type: ignore[attr-defined]
            return Deferred(self._calls, self.slots.inputs, wanted, key)
        return None

    def materialize(self, reason: str, disables: Collection[str] = ()) -> object:
        """Run the tape so far, and let the rest of the function run on real tensors. Returns RUN.

        `reason` says why this step gets no graph, and `disables` names techniques that the rest rules out.
        """
        if not self.is_materialized:
            self.is_materialized = True
            self._interception.stop()
            # A hook must get the very tensor that the tape used, which the profiler would hold on to.
            profiling = unprofiled() if "compile" in disables else contextlib.nullcontext()
            with self._modes.restored(self._device), profiling:
                self._end_recording()
                deferred = Deferred(self._calls, self.slots.inputs, self.slots.wanted())
                self.slots.fill(self._materialize(deferred, reason, disables, self._interception.outside))
        return RUN

    def on_function(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Record a torch function, and return its placeholders. RUN if it should run now instead."""
        if func in torch_functions.DESCRIBING:
            return RUN
        if self.slots.rows and self.slots.length:
            args = torch_functions.without_the_length(func, args, self.slots.rows, self.slots.length)
        tensors: dict[Path, Tensor] = {}
        try:
            spec: Spec | Opaque = flatten((args, kwargs), tensors)
        except Opaque as error:
            spec = error.with_traceback(None)  # its frames would keep the callers' placeholders alive
            tensors = {(at,): t for at, t in enumerate(tree_leaves((args, kwargs))) if isinstance(t, Tensor)}
        if not any(tensor.device == self._device for tensor in tensors.values()):
            if tensors or torch_functions.device_of_new_tensor(func, kwargs) != self._device:
                return RUN
            if isinstance(spec, Opaque):  # such as a NumPy array, or a generator
                return RUN
            if func in torch_functions.FROM_PYTHON_DATA and not kwargs.get("requires_grad"):
                return self.slots.upload(func(*args, **{**kwargs, "device": "cpu"}))
        if func == torch_functions.REQUIRES_GRAD:
            slot = self.slots.find(args[0])
            return RUN if slot is None else self.slots.layouts[slot][-1]
        if func in torch_functions.SET_REQUIRES_GRAD and isinstance(args[0], nn.Parameter):
            self.slots.forget(args[0])
            return RUN
        if func == torch_functions.IS_LEAF and not self.slots.is_ours(args[0]):
            return RUN
        if func is torch.autograd.grad:
            self._tree.expect_gradients(f"{caller()} takes gradients itself")
        if torch_functions.takes_sizes_from_a_tensor(func, args):
            return self.materialize(f"{caller()} returns shapes that depend on tensor values")
        if torch_functions.builds_from_scalars(func, args, kwargs):
            return self.materialize(f"{caller()} reads a value from the GPU")
        if func in torch_functions.READING and not isinstance(spec, Opaque):
            return self._read(func, spec, list(tensors.values()))
        if torch_functions.is_collective(func):
            return self.materialize(f"{caller()} talks to other ranks")
        is_result = bool(args) and self.slots.is_ours(args[0])
        if torch_functions.acts_on_the_object(func) and not (func is Tensor.requires_grad_ and is_result):
            reason = f"{caller()} uses `{torch_functions.name_of(func)}`"
            needs_autograd = torch_functions.needs_plain_autograd(func, args)
            return self.materialize(reason, CHANGE_AUTOGRAD if needs_autograd else ())
        if isinstance(spec, Opaque):
            return self.materialize(f"{caller()} passes a {spec} to `{torch_functions.name_of(func)}`")
        # As a tensor, a loss weight that is annealed needs no new graph for each value.
        if torch_functions.scales_a_loss(func, args, kwargs):
            number = self.slots.upload(torch.tensor(args[1], dtype=torch.float32, device="cpu"))
            spec = flatten(((args[0], number), kwargs), tensors)
        try:
            return self._defer(func, spec, list(tensors.values()))
        except NotReplayable as error:
            return self.materialize(str(error))

    def on_module(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Record a module's call as a whole if it has a guard.

        Otherwise return RUN, so that its Python runs.
        """
        guards = self._tree.guards_of(module, may_get_hidden_state(module, self._interception.callers))
        if guards is None:
            return RUN
        result = self._defer_guarded(guards, module, args, kwargs)
        if result is RUN and not self.is_materialized:
            self.unguarded[module] = guards.refusal or f"`{guards.label}` has hooks, or takes an object"
        return result

    def on_autograd_function(self, cls: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Record a custom autograd function as a whole. Without a guard, the tape is materialized."""
        guards = self._tree.guards_of(cls, in_library=False)
        assert guards
        result = self._defer_guarded(guards, _apply, (cls, *args), kwargs)
        if result is RUN:
            self.materialize(guards.refusal or f"`{guards.label}` takes an object that cannot be compared")
        return result

    def on_unseen(self, what: str, takes_tensors: bool) -> None:
        self.materialize(f"{caller()} {what}", ("head",) if takes_tensors else ())  # logits must be real

    def _defer_guarded(self, guards: Guards, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        """Record a module or an autograd function under a guard. Returns RUN if no guard can be made."""
        tensors: dict[Path, Tensor] = {}
        try:
            spec = flatten((args, kwargs), tensors)
        except Opaque:
            return RUN
        operands = list(tensors.values())
        if any(map(has_attributes, operands)):
            return RUN
        try:
            while not guards.refusal:
                used_dynamo = guards.uses_dynamo
                if guard := self._guard_for(guards, function, spec, operands):
                    if not guard.unread_keywords.isdisjoint(kwargs):
                        kwargs = {key: kwargs[key] for key in kwargs if key not in guard.unread_keywords}
                        return self._defer_guarded(guards, function, args, kwargs)
                    try:
                        result = self._defer(function, spec, operands, guard)
                    except UserCodeReached:
                        guards.use_dynamo()
                    except ChangesState as error:
                        if not guards.changes_state:  # it may be a cache that fills once
                            guards.changes_state = True
                            self._tree.is_settled = False
                            raise
                        guards.refuse(str(error), for_good=False)
                    except NeedsPython as error:
                        guards.refuse(f"`{guards.label}` {error}")
                    else:
                        guards.accept()
                        self._guarded.add(guards)
                        return result
                elif guards.uses_dynamo == used_dynamo:
                    break
        except NotReplayable as error:
            self.materialize(str(error), CHANGE_AUTOGRAD if isinstance(error, TakesGradients) else ())
        return RUN

    def _guard_for(self, guards: Guards, function: Any, spec: Spec, operands: list[Tensor]) -> Guard | None:
        """An existing guard that passes for this call, or else a new one. None if there can be none."""
        if not guards.uses_dynamo:
            if guard := guards.holding():
                return guard
            with self._interception.unpatched():
                return guards.renew(guards in self._guarded, self._tree.note_change)
        self._require_same_modes()
        layouts = tuple(self.slots.layouts[slot] for slot in map(self.slots.assign, operands))
        call = (spec, layouts, Flags.now(self._device.type))
        examples = functools.partial(_examples, spec, layouts)
        if guard := guards.known(function, call, examples):
            return guard
        with self._interception.unpatched():
            return guards.traced(function, call, examples, self._tree.note_change)

    def _defer(self, function: Any, spec: Spec, operands: list[Tensor], guard: Guard | None = None) -> Any:
        """Add a call to the tape, and return its placeholders.

        Raises NotReplayable if it cannot be deferred.
        """
        self._require_same_modes()
        slots, flags = tuple(map(self.slots.assign, operands)), Flags.now(self._device.type)
        key = (function, spec, slots, tuple(self.slots.new_inputs), flags, guard)
        known = self._last.following.get(key)
        call = known and known.versions.at(self.slots.length)
        if call is None or (self._recording and not call.unsupported_reason):
            call = self._record(key, Call(function, spec, slots, flags, guard))
        if call.unsupported_reason:
            raise copy.copy(call.unsupported_reason)
        self._calls.append(call)
        return self.slots.result_of(call, operands)

    def _record(self, key: Hashable, call: Call) -> Call:
        """Run a new call in the probe, and add it to the tree."""
        self._made_garbage = True
        with self._interception.unpatched():
            if call.function is torch.autograd.grad:  # the probe so far may have dropped its activations
                self._end_recording()
            try:
                self._recording = self._recording or self._tree.start_recording(self._calls)
                self._recording.add(call, self.slots.inputs, self.slots.wanted())
            except BaseException:
                self._end_recording()
                raise
        self._last.following.setdefault(key, call).versions.add(self.slots.length, call)
        return call

    def _end_recording(self) -> None:
        if self._recording:
            self._recording.undo()
            self._recording = None

    def _read(self, func: Any, spec: Spec, operands: list[Tensor]) -> Any:
        """Answer a read such as `.item()`.

        A value that depends on the batch alone is computed separately, on the CPU if the batch is there, and
        the step keeps its graph. For any other value, the tape is materialized.
        """
        with contextlib.suppress(NotReplayable):
            slots = list(map(self.slots.assign, operands))
            with self._interception.unpatched():
                values = self._tree.evaluate_on_batch(self._calls, self.slots.inputs, slots)
            args, kwargs = unflatten(spec, iter(values).__next__)
            return func(*args, **kwargs)
        what = "copies between the CPU and the GPU" if func is Tensor.tolist else "reads a value from the GPU"
        return self.materialize(f"{caller()} {what}")

    @property
    def _last(self) -> Call:
        return self._calls[-1] if self._calls else self._tree.root

    def _require_same_modes(self) -> None:
        if Modes.now(self._device) != self._modes:
            raise NotReplayable(f"{caller()} runs under a mode, a stream or hooks for saved tensors")


def _apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    return cls.apply(*args, **kwargs)


def _examples(spec: Spec, layouts: Collection[Layout]) -> tuple[Any, Any]:
    """Arguments for Dynamo to trace with: uninitialized tensors with the call's layouts."""
    blanks = (
        torch.empty_strided(shape, strides, dtype=dtype, device=device, requires_grad=requires_grad)
        for shape, strides, dtype, device, requires_grad in layouts
    )
    return unflatten(spec, blanks.__next__)  # type: ignore[no-any-return]
