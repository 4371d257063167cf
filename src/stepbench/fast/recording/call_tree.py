"""The tree of all the call sequences that a step's loss function has made, and recording new calls in it."""

import copy
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stepbench.base.errors import summary
from stepbench.compat.dispatch import storage_id
from stepbench.compat.flags import Flags
from stepbench.compat.tensors import version
from stepbench.fast.recording.dynamo_guards import DynamoTracer
from stepbench.fast.recording.guards import Guard, Guards
from stepbench.fast.recording.probe import ChangesState, NeedsPython, Probe, ProbeOutOfMemory, UserCodeReached
from stepbench.fast.recording.side_effects import NotReplayable
from stepbench.fast.recording.tape import Call, Input, Output, Tape, execute
from stepbench.fast.techniques import CHANGE_AUTOGRAD, Techniques
from stepbench.introspection.source_lines import caller
from stepbench.introspection.wrapping import is_ddp
from stepbench.runtime.flattening import Opaque, Path, flatten, layout_of


class CallTree:
    """The recorded calls, starting from `root`, and the guards of the modules among them."""

    def __init__(
        self, techniques: Techniques, on_change: Callable[[str, bool], None], require_room: Callable[[], None]
    ) -> None:
        """`on_change` is told the name of a value that has changed, and whether graphs are now stale.

        `require_room` raises NotReplayable if no new tape should be recorded.
        """
        self._model, self._device = techniques.config.model, techniques.config.device
        self._techniques, self._on_change, self._require_room = techniques, on_change, require_room
        self.root = Call(None, (), (), Flags.now(self._device.type))
        self._guards: dict[Any, Guards] = {}
        self._used: set[Any] = set()  # the keys of the guards that this call has asked for
        self._added = False
        self._evicted = weakref.WeakSet[Any]()
        self._tracers: dict[type, DynamoTracer] = {}
        self._keeps_activations = False  # in probes, for a loss that takes gradients itself
        self.is_settled = True  # the latest call has left nothing for the next to prepare

    def guards_of(self, target: Any, in_library: bool) -> Guards | None:
        """The guards of a module or an autograd function.

        None for a DDP wrapper, and for a module that may be created anew in each call, as one without
        parameters may.
        """
        if (known := self._guards.get((target, in_library))) is None:
            if not isinstance(target, nn.Module):
                label = target.__name__
            elif is_ddp(target) or next(target.parameters(), None) is None:
                return None
            else:
                names = (name for name, mod in self._model.named_modules(prefix="model") if mod is target)
                label = next(names, type(target).__name__)
                if label == "Sequential":  # a slice of the model's layers, which is new in each call
                    return None
            self._added |= isinstance(target, nn.Module)
            known = Guards(target, label, self._device, in_library, self._tracers)
            self._guards[target, in_library] = known
        self._used.add((target, in_library))
        return known

    def end_call(self) -> None:
        """If this call met new modules, forget those that it did not use.

        They have probably been replaced, as a teacher model is by a fresh copy.
        """
        used, added, self._used, self._added = self._used, self._added, set(), False
        for key in used:
            self._guards[key].count_call()
        if added and (unused := [k for k in self._guards if k not in used and k[0] not in self._evicted]):
            self._evicted.update(target for target, _ in unused)  # once, since they may take turns
            name = self._guards[unused[0]].label
            self._guards = {key: guard for key, guard in self._guards.items() if key not in unused}
            self.root.following = {}
            self._on_change(name, True)

    def clear(self) -> None:
        self._guards, self._used, self.root.following = {}, set(), {}

    def expect_gradients(self, reason: str) -> None:
        """Prepare for a loss function that calls `torch.autograd.grad`."""
        self._keeps_activations = True
        self._techniques.disable(CHANGE_AUTOGRAD, reason)

    def note_change(self, name: str, stale: Collection[Guard]) -> None:
        """Remove the branches that were recorded under the `stale` guards, because `name` has changed."""
        waiting = [self.root] if stale else []
        while waiting:
            call = waiting.pop()
            for key in [key for key, later in call.following.items() if later.guard in stale]:
                del call.following[key]
            waiting += call.following.values()
        self._on_change(name, bool(stale))

    def probe(self) -> Probe:
        return Probe(self._device, "masks" in self._techniques, self._keeps_activations)

    def start_recording(self, calls: Sequence[Call]) -> "Recording":
        self._require_room()
        return Recording(self.probe(), calls, self._device)

    def appended(
        self, calls: Sequence[Call], call: Call, inputs: Sequence[Input], length: int | None
    ) -> Call:
        """Record a call of our own after these, unless that has been done. It may raise NotReplayable."""
        key = call.function, call.operands
        known = calls[-1].following.get(key)
        if found := known and known.versions.at(length):
            return found
        recording = Recording(self.probe(), calls, self._device)
        try:
            recording.add(call, inputs, ())
        finally:
            recording.undo()
        if call.unsupported_reason:
            raise call.unsupported_reason
        calls[-1].following.setdefault(key, call).versions.add(length, call)
        return call

    def record_at(self, length: int, calls: Sequence[Call], inputs: Sequence[Input]) -> None:
        """Probe a tape with inputs of another length, unless that has been done.

        Raises NotReplayable if its calls give another kind of result there.
        """
        if not all(length in call.versions.by_length for call in calls):
            tape, recorded = Tape(calls, self._device), list[Call]()
            recording = Recording(self.probe(), recorded, self._device)
            try:
                for at, call in enumerate(calls):
                    again = Call(call.function, call.arguments, call.operands, call.flags, call.guard)
                    used = {slot for earlier in calls[: at + 1] for slot in earlier.operands}
                    given = inputs[: -min(0, *used)] if used else []
                    with tape.state_as_recorded(call):
                        recording.add(again, given, {slot for later in calls[at:] for slot in later.operands})
                    call.versions.add(length, again)
                    if again.versions is not call.versions:
                        break
                    recorded.append(again)
            finally:
                recording.undo()
        if not all(call.versions.by_length[length].versions is call.versions for call in calls):
            raise NotReplayable("the step does something else for batches of another length")

    def evaluate_on_batch(
        self, calls: Sequence[Call], inputs: Sequence[Input], slots: list[int]
    ) -> list[Tensor]:
        """Compute these slots now. Raises NotReplayable unless they depend on the batch alone."""
        own = [call for call in calls if call.on_batch_alone]
        if any(call.overwrites_batch for call in calls) or not _from_batch(own, inputs).issuperset(slots):
            raise NotReplayable
        used = {*slots, *(slot for call in own for slot in call.operands)}
        given = {at: inp.tensor for at, inp in enumerate(inputs) if -1 - at in used}
        on_cpu = all(tensor.is_cpu for tensor in given.values())
        device = torch.device("cpu") if on_cpu else self._device

        def invoke(call: Call, args: Any, kwargs: Any) -> Any:
            args = [device if isinstance(arg, torch.device) else arg for arg in args]
            return call.function(*args, **{**kwargs, **({"device": device} if "device" in kwargs else {})})

        copies = {at: tensor.to(device, copy=True) for at, tensor in given.items()}
        try:
            tensors = [copies.get(at, inp.tensor) for at, inp in enumerate(inputs)]
            values = Tape(own, self._device).run(tensors, slots, invoke)
        except RuntimeError:  # it names the device in another way
            raise NotReplayable from None
        return [values[slot] for slot in slots]


class Recording:
    """Runs a new tape in a probe, call by call as the loss function makes them, to learn their results."""

    def __init__(self, probe: Probe, calls: Sequence[Call], device: torch.device) -> None:
        """`calls` is the tape so far. The caller goes on appending to it."""
        self._probe, self._calls, self._device = probe, calls, device
        self._values: dict[int, Tensor] | None = None
        self._inputs: list[Tensor] = []
        self.undo = probe.undo

    def add(self, call: Call, inputs: Sequence[Input], alive: Collection[int]) -> None:
        """Run the call and fill in its results, or its `unsupported_reason`.

        An error that another kind of guard could avoid is raised instead. `alive` has the slots still in use.
        """
        new = [self._stand_in(inp) for inp in inputs[len(self._inputs) :]]
        self._inputs += new
        try:
            if self._values is None:
                tape = Tape(self._calls, self._device)
                self._values = tape.run(self._inputs, {*alive, *call.operands}, self._probe.invoke)
            kept = {slot: t for slot, t in self._values.items() if slot in alive or slot in call.operands}
            self._values = kept | {-1 - at: tensor for at, tensor in enumerate(self._inputs)}
            self._run(call, self._values, inputs)
        except NotReplayable as error:
            if call.guard and isinstance(error, UserCodeReached | ChangesState | NeedsPython):
                raise
            call.unsupported_reason = copy.copy(error)  # without its traceback, which holds tensors
        except Opaque as error:
            call.unsupported_reason = NotReplayable(f"{caller()} returns a {error}")
        except torch.OutOfMemoryError:
            raise ProbeOutOfMemory("an uncompiled forward pass ran out of memory") from None
        except Exception as error:  # if the fault is the user's, running the call for real will raise it
            raise NotReplayable(f"an uncompiled trial run failed with {summary(error, 200)}") from None

    def _stand_in(self, given: Input) -> Tensor:
        """The input as a separate tensor object, so that a call can change only the values of the user's."""
        tensor = given.on(self._device)
        return tensor if tensor.requires_grad or isinstance(tensor, nn.Parameter) else tensor.detach()

    def _run(self, call: Call, values: dict[int, Tensor], inputs: Sequence[Input]) -> None:
        """Execute the call, and record its outputs, what it writes to, and what it depends on."""
        effects, operands = self._probe.effects, {slot: values[slot] for slot in call.operands}
        before = {slot: (layout_of(tensor), _version(tensor)) for slot, tensor in operands.items()}
        rng_calls = effects.rng_calls
        held = call.function.parameters() if isinstance(call.function, nn.Module) else ()
        read = [*operands.values(), *held]
        call.parameters = {t: t.requires_grad for t in read if isinstance(t, nn.Parameter)}

        def invoke(call: Call, args: Any, kwargs: Any) -> Any:
            result = self._probe.invoke(call, args, kwargs)
            if flatten((args, kwargs), {}) != call.arguments:
                raise NotReplayable(f"{caller()} changes its arguments")
            return result

        tensors: dict[Path, Tensor] = {}
        call.result = flatten(execute(call, values, self._device, invoke), tensors, any_object=True)
        writes = any(_version(tensor) != before[slot][1] for slot, tensor in operands.items())
        if not (tensors or writes or call.guard):
            raise NotReplayable(f"{caller()} gets something other than a tensor from a tensor")
        for slot, tensor in operands.items():
            if (layout := layout_of(tensor)) != before[slot][0]:
                if layout[:-1] != before[slot][0][:-1] or (slot < 0 and not inputs[-1 - slot].upload):
                    raise NotReplayable(f"{caller()} changes a tensor's shape or autograd history in place")
                call.changed[slot] = layout

        of_batch = {storage_id(self._inputs[at]) for at, given in enumerate(inputs) if given.in_batch}
        slots = {id(tensor): slot for slot, tensor in operands.items()}
        count, outputs = self._calls[-1].slots if self._calls else 0, []
        for path, tensor in tensors.items():
            if tensor.device != self._device or type(tensor) not in (Tensor, nn.Parameter):
                raise NotReplayable(f"{caller()} returns a tensor subclass, or a tensor on another device")
            if id(tensor) not in slots:
                slots[id(tensor)], values[count], count = count, tensor, count + 1
            shared = not effects.is_new(tensor) and storage_id(tensor) not in of_batch
            outputs.append(Output(path, slots[id(tensor)], layout_of(tensor), shared))
        call.outputs, call.slots = outputs, count

        written = set(map(storage_id, effects.written))
        call.written = [at for at, tensor in enumerate(self._inputs) if storage_id(tensor) in written]
        given = set(map(storage_id, self._inputs))
        module_state = (tensor for tensor in effects.written if storage_id(tensor) not in given)
        call.state = [*self._probe.buffers, *module_state]
        own = [earlier for earlier in self._calls if earlier.on_batch_alone]
        pure = not call.guard and effects.rng_calls == rng_calls and not call.flags.inference
        call.on_batch_alone = pure and _from_batch(own, inputs).issuperset(call.operands)
        call.overwrites_batch = (writes or call.flags.inference) and not call.on_batch_alone


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version(tensor)


def _from_batch(calls: Sequence[Call], inputs: Sequence[Input]) -> set[int]:
    """The slots of the batch's tensors, and of the outputs of these calls."""
    given = {-1 - at for at, inp in enumerate(inputs) if inp.in_batch}
    return given.union(output.slot for call in calls for output in call.outputs)
