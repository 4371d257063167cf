"""Replaying the model's forward and backward pass separately, for a script that needs values in between.

TRL reads its metrics before `backward`, as many scripts read their loss. The tape then ends with the model's
call. Its forward graph runs at once, and the script goes on with real tensors. To autograd, the model is one
node, whose backward pass is the second graph. That is exact for a model with one differentiable output.

The loss is not known, so the script may use the outputs at any position. For the planner and the check, the
tape therefore ends with a stand-in loss that depends on all of them. `unpad` then computes the batch's own
padding too, and only gives it a bucket's shapes.
"""

import dataclasses
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepbench.base.errors import UnsupportedError
from stepbench.compat.dispatch import storage_id
from stepbench.compat.flags import Flags, Modes, backend_flags
from stepbench.compat.tensors import version
from stepbench.fast.boost.graph_memory import GraphMemory
from stepbench.fast.boost.tapes import Refusal, Step, Tapes
from stepbench.fast.cudagraph.split_graph import SplitGraph, corner
from stepbench.fast.cudagraph.tape_runner import TapeRunner
from stepbench.fast.forward_backward import ForwardBackward
from stepbench.fast.recording.deferral import Deferred
from stepbench.fast.recording.lengths import Versions
from stepbench.fast.recording.tape import Call, Input, Layout
from stepbench.introspection.structure import parameter_count
from stepbench.runtime.flattening import flatten
from stepbench.runtime.state.undo import Snapshot

_PASSES_TO_SPLIT = 2  # in a row that need values. One alone may be for a rare log line
_WITHOUT_GRAPHS = "Run `stepbench boost --without graph,unpad,head,compile`."
_SECOND_DERIVATIVE = "the script takes a second derivative of a pass that ran as CUDA graphs"
_WRITES = "the script writes into a parameter or its batch between the model's call and its backward pass"


def _stand_in_loss(own: Tensor | None, *outputs: Tensor) -> Tensor:
    """A loss that depends on every output at each of the batch's own positions, where `own` is 1.

    A plain sum of squares would be constant after a norm, and have only rounding errors for a gradient.
    """
    terms = []
    for output in outputs:
        if own is not None and output.shape[:2] == own.shape[:2]:
            output = output * own.view(*own.shape[:2], *[1] * (output.ndim - 2))
        terms.append((output.float() + output.float().relu()).square().sum())
    return sum(terms[1:], terms[0]) / 4096  # small enough for fp16's gradients


class _Unchanged:
    """Tells whether anything has written into a tape's parameters or inputs since."""

    def __init__(self, deferred: Deferred) -> None:
        read = [*_parameters(deferred), *(given.tensor for given in deferred.inputs)]
        self._tensors = [tensor for tensor in read if not tensor.is_inference()]
        self._versions = list(map(version, self._tensors))

    def holds(self) -> bool:
        return self._versions == list(map(version, self._tensors))


class _Pass(NamedTuple):
    """What one forward replay leaves for its backward pass."""

    runner: TapeRunner
    graph: SplitGraph
    inputs: list[Input]
    unchanged: _Unchanged
    random_state: Snapshot
    layouts: dict[int, Layout]  # of the outputs, as the script gets them

    def replay_forward(self) -> dict[int, Tensor]:
        self.runner.activations_of = self.random_state
        return self.graph.forward(self.inputs)

    def backward(self, gradient: Tensor) -> Sequence[Tensor]:
        """The gradients of the graph's leaves. The forward pass runs again if its activations are gone."""
        if not self.unchanged.holds():
            raise UnsupportedError(f"{_WRITES}. {_WITHOUT_GRAPHS}")
        if self.runner.activations_of is not self.random_state:
            now = Snapshot([], gradient.device, None)
            self.random_state.restore()
            self.replay_forward()
            now.restore()
        self.runner.activations_of = None
        return torch._foreach_mul(self.graph.backward(gradient, self.random_state), 1)


class _ModelNode(torch.autograd.Function):
    """The model's call in the script's autograd graph, from its parameters to its outputs."""

    @staticmethod
    def forward(ctx: Any, replayed: _Pass, *leaves: Tensor) -> tuple[Tensor, ...]:
        values, outputs = replayed.replay_forward(), []
        for slot, (shape, strides, *_) in replayed.layouts.items():
            outputs.append(values[slot].new_empty_strided(shape, strides).copy_(corner(values[slot], shape)))
        pairs = zip(outputs, replayed.layouts.values(), strict=True)
        ctx.mark_non_differentiable(*(output for output, layout in pairs if not layout[-1]))
        ctx.set_materialize_grads(False)
        # As a saved tensor it is freed by the backward pass, so a loss that is kept does not keep the graphs.
        holder = torch.empty(0, device="cpu")
        vars(holder)["replayed"] = replayed
        ctx.save_for_backward(holder)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *of_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError(f"{_SECOND_DERIVATIVE}. {_WITHOUT_GRAPHS}")
        replayed: _Pass = ctx.saved_tensors[0].replayed
        gradient = next((given for given in of_outputs if given is not None), None)
        return None, *(
            [None] * len(replayed.graph.leaves) if gradient is None else replayed.backward(gradient)
        )


class SplitPasses:
    """Learns after which call a script needs real values, and runs the tapes that end there."""

    def __init__(
        self, fwd_bwd: ForwardBackward, runner: TapeRunner, tapes: Tapes, memory: GraphMemory
    ) -> None:
        self._runner, self._tapes, self._memory = runner, tapes, memory
        self._techniques, self._device = fwd_bwd.techniques, fwd_bwd.device
        self._half_the_model = parameter_count(fwd_bwd.model) // 2
        self._ends = weakref.WeakKeyDictionary[Versions, list[str]]()  # the reason in each pass so far
        self._refusals = weakref.WeakKeyDictionary[Versions, dict[Hashable, str | None]]()
        self._watched: _Unchanged | None = None  # in a pass that shows how the script behaves
        self._script_writes = False

    def note_cut_short(self, deferred: Deferred, reason: str) -> bool:
        """Note that the script needs real values after this tape. Returns whether to split it soon."""
        large = [call for call in deferred.calls if call.guard and self._is_most_of_the_model(call)]
        if not large or "graph" not in self._techniques or self._script_writes:
            return False
        reasons, self._watched = self._ends.setdefault(large[-1].versions, []), _Unchanged(deferred)
        reasons.append(reason)
        return len(reasons) <= _PASSES_TO_SPLIT

    def note_backward(self) -> None:
        """Never split if the script writes first. A graph would read that, where eager may not."""
        watched, self._watched = self._watched, None
        if watched and not watched.holds():
            self._script_writes = True
            self._ends.clear()

    def note_whole_pass(self) -> None:
        self._ends.clear()

    def reason_to_split_after(self, call: Call) -> str | None:
        reasons = self._ends.get(call.versions, [])
        return reasons[0] if len(reasons) >= _PASSES_TO_SPLIT and "graph" in self._techniques else None

    def _is_most_of_the_model(self, call: Call) -> bool:
        return sum(map(Tensor.numel, call.parameters)) > self._half_the_model

    def forward(
        self, deferred: Deferred, layouts: dict[int, Layout], per_token: dict[str, Tensor]
    ) -> dict[int, Tensor]:
        """Replay the tape's forward graph, and return its wanted values. It may raise Refusal."""
        outputs = {slot: layouts[slot] for slot in deferred.wanted if slot >= 0}
        known = self._refusals.setdefault(deferred.calls[-1].versions, {})
        if deferred.wanted not in known:
            known[deferred.wanted] = self._refusal(deferred, outputs)
        if refusal := known[deferred.wanted]:
            raise Refusal(refusal)
        step = self._with_stand_in_loss(deferred, list(outputs), per_token)
        with self._techniques.suspended(["head"]):  # the script gets real logits
            planned, packing = self._tapes.checked(step)
            tape = dataclasses.replace(planned, calls=planned.calls[:-1], wanted=tuple(outputs))
            with self._tapes.set_up(packing, None):
                graph = self._runner.split_graph(tape)
        self._memory.after_pass(is_split=True)
        if "graph" not in self._techniques:
            raise Refusal(self._techniques.reasons()["graph"])
        for name, reason in graph.unused.items():
            self._techniques.mark_unused(name, reason)
        random_state = Snapshot([], self._device, None)
        replayed = _Pass(self._runner, graph, tape.inputs, _Unchanged(tape), random_state, outputs)
        values = _ModelNode.apply(replayed, *graph.leaves)
        uploads = {slot: deferred.inputs[-1 - slot].on(self._device) for slot in deferred.wanted if slot < 0}
        return dict(zip(outputs, values, strict=True)) | uploads

    def _with_stand_in_loss(self, deferred: Deferred, slots: list[int], per_token: dict[str, Tensor]) -> Step:
        inputs, length = list(deferred.inputs), None
        if per_token:
            rows, length = next(iter(per_token.values())).shape[:2]
            own = torch.ones(rows, length, 1, device="cpu")
            inputs.append(Input(own, upload=True, in_batch=True))
            per_token, slots = per_token | {"own positions": own}, [-len(inputs), *slots]
        blanks = [torch.empty(0, device="cpu") for _ in slots]
        arguments = flatten(((*([] if per_token else [None]), *blanks), {}), {})
        call = Call(_stand_in_loss, arguments, tuple(slots), Flags.now(self._device.type))
        call = self._runner.tree.appended(deferred.calls, call, inputs, length)
        loss = call.outputs[0].slot
        key = (call, (loss,), loss, (), (backend_flags(), Modes.now(self._device)))
        return Step(Deferred([*deferred.calls, call], inputs, (loss,), key), loss, (loss,), per_token)

    def _refusal(self, deferred: Deferred, outputs: dict[int, Layout]) -> str | None:
        """Why the tape cannot be one node of the script's graph, or None. It runs once in eager mode."""
        # With more, one may feed another, be left out of the loss, or get a backward pass of its own.
        if (count := sum(layout[-1] for layout in outputs.values())) != 1:
            return f"separate graphs need one output with a gradient, and the script holds {count}"
        last = deferred.calls[-1]
        before = [(tensor, tensor.clone()) for tensor in last.state]
        with self._tapes.eager_forward(deferred, outputs) as values:
            if last.written or not all(torch.equal(tensor, earlier) for tensor, earlier in before):
                return "the model updates a buffer, so its forward pass could not run again if it had to"
        others = [*(given.tensor for given in deferred.inputs), *last.state, *_parameters(deferred)]
        storages = set(map(storage_id, values.values())).difference(map(storage_id, others))
        if len(storages) < len(outputs) or any(0 in layout[1] for layout in outputs.values()):
            return "an output of the model shares its memory, and a copy would not"
        return None if any(value.grad_fn for value in values.values()) else "no output comes from a parameter"


def _parameters(deferred: Deferred) -> list[Tensor]:
    return [param for call in deferred.calls for param in call.parameters]
