"""Replaying the model's forward and backward pass separately, for a script that needs values in between.

TRL reads its metrics before `backward`, as many scripts read their loss. The tape then ends with the model's
call. Its forward graph runs at once, and the script goes on with real tensors. To autograd, the model is one
node, whose backward pass is the second graph.

The loss is not known, so the script may use any output at any position. For the planner and the check, the
tape therefore ends with a stand-in loss that depends on all of them. `unpad` then computes the batch's own
padding too, and only gives it a bucket's shapes.
"""

import dataclasses
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepbench.base.errors import UnsupportedError
from stepbench.compat import autograd_graph
from stepbench.compat.dispatch import storage_id
from stepbench.compat.flags import Modes, backend_flags
from stepbench.compat.tensors import version
from stepbench.fast.boost.tapes import LastingRefusal, Refusal, Step, Tapes
from stepbench.fast.cudagraph.split_graph import SplitGraph, corner
from stepbench.fast.cudagraph.tape_runner import TapeRunner
from stepbench.fast.forward_backward import ForwardBackward
from stepbench.fast.recording.deferral import Deferred
from stepbench.fast.recording.lengths import Versions
from stepbench.fast.recording.tape import Call, Input, Layout
from stepbench.runtime.flattening import flatten
from stepbench.runtime.state.undo import Snapshot

_PASSES_TO_SPLIT = 2  # in a row that need values. One alone may be for a rare log line
_SECOND_DERIVATIVE = (
    "the script takes a second derivative of a pass that ran as CUDA graphs. "
    "Run `stepbench boost --without graph,unpad,head,compile`."
)
_BATCH_CHANGED = "the script has changed its batch in place before the backward pass of an earlier model call"

Reach = dict[int, set[Tensor]]  # for each differentiable output, the parameters that its gradient reaches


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


class _Pass(NamedTuple):
    """What one forward replay leaves for its backward pass."""

    runner: TapeRunner
    graph: SplitGraph
    inputs: list[Input]
    versions: list[int]  # of the inputs
    random_state: Snapshot
    layouts: dict[int, Layout]  # of the outputs, as the script gets them
    reach: Reach

    def replay_forward(self) -> dict[int, Tensor]:
        self.runner.activations_of = self.random_state
        return self.graph.forward(self.inputs)

    def backward(self, of_outputs: dict[int, Tensor]) -> dict[Tensor, Tensor]:
        """The gradients that eager would give. The forward pass runs again if its activations are gone."""
        if self.runner.activations_of is not self.random_state:
            if self.versions != [version(given.tensor) for given in self.inputs]:
                raise UnsupportedError(_BATCH_CHANGED)
            now = Snapshot([], next(iter(of_outputs.values())).device, None)
            self.random_state.restore()
            self.replay_forward()
            now.restore()
        self.runner.activations_of = None
        found = self.graph.backward(of_outputs, self.random_state)
        if len(of_outputs) < len(self.reach):  # the rest must get None, and not zeros
            reached = set().union(*(self.reach[slot] for slot in of_outputs))
            found = {param: gradient for param, gradient in found.items() if param in reached}
        copies = torch._foreach_mul(list(found.values()), 1) if found else ()
        return dict(zip(found, copies, strict=True))


class _ModelNode(torch.autograd.Function):
    """The model's call in the script's autograd graph, from its parameters to its outputs."""

    @staticmethod
    def forward(ctx: Any, replayed: _Pass, *params: Tensor) -> tuple[Tensor, ...]:
        values, outputs = replayed.replay_forward(), {}
        for slot, (shape, strides, *_) in replayed.layouts.items():
            outputs[slot] = values[slot].new_empty_strided(shape, strides).copy_(corner(values[slot], shape))
        ctx.mark_non_differentiable(*(value for slot, value in outputs.items() if slot not in replayed.reach))
        ctx.set_materialize_grads(False)
        # As a saved tensor it is freed by the backward pass, so a loss that is kept does not keep the graphs.
        holder = torch.empty(0, device="cpu")
        vars(holder)["replayed"] = replayed
        ctx.save_for_backward(holder, *params)
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *of_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError(_SECOND_DERIVATIVE)
        holder, *params = ctx.saved_tensors
        replayed: _Pass = holder.replayed
        given = {slot: g for slot, g in zip(replayed.layouts, of_outputs, strict=True) if g is not None}
        found = replayed.backward(given) if given else {}
        return None, *map(found.get, params)


class SplitPasses:
    """Learns after which call a script needs real values, and runs the tapes that end there."""

    def __init__(self, fwd_bwd: ForwardBackward, runner: TapeRunner, tapes: Tapes) -> None:
        self._fwd_bwd, self._runner, self._tapes = fwd_bwd, runner, tapes
        self._techniques, self._device = fwd_bwd.techniques, fwd_bwd.device
        self._half_the_model = sum(param.numel() for param in fwd_bwd.model.parameters()) // 2
        self._ends = weakref.WeakKeyDictionary[Versions, list[str]]()  # the reason in each pass so far
        self._reach = weakref.WeakKeyDictionary[Versions, dict[Hashable, Reach | str]]()

    def note_cut_short(self, calls: list[Call], reason: str) -> bool:
        """Note that the script needs real values after these calls. Returns whether to split there soon."""
        large = [call for call in calls if call.guard and self._is_most_of_the_model(call)]
        if not large or "graph" not in self._techniques:
            return False
        reasons = self._ends.setdefault(large[-1].versions, [])
        reasons.append(reason)
        return len(reasons) <= _PASSES_TO_SPLIT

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
        reach = self._reach_of(deferred, outputs)
        step = self._with_stand_in_loss(deferred, list(outputs), per_token)
        with self._techniques.suspended(["head"]):  # the script gets real logits
            planned, packing = self._tapes.checked(step)
            if "graph" not in self._techniques:
                raise Refusal(self._techniques.reasons()["graph"])
            tape = dataclasses.replace(planned, calls=planned.calls[:-1], wanted=tuple(outputs))
            with self._tapes.set_up(packing, None):
                graph = self._runner.split_graph(tape)
        for name, reason in graph.unused.items():
            self._techniques.mark_unused(name, reason)
        versions = [version(given.tensor) for given in tape.inputs]
        random_state = Snapshot([], self._device, None)
        replayed = _Pass(self._runner, graph, tape.inputs, versions, random_state, outputs, reach)
        values = _ModelNode.apply(replayed, *_trained(deferred))
        uploads = {slot: deferred.inputs[-1 - slot].on(self._device) for slot in deferred.wanted if slot < 0}
        return dict(zip(outputs, values, strict=True)) | uploads

    def _with_stand_in_loss(self, deferred: Deferred, slots: list[int], per_token: dict[str, Tensor]) -> Step:
        inputs, last, own, length = list(deferred.inputs), deferred.calls[-1], None, None
        if per_token:
            rows, length = next(iter(per_token.values())).shape[:2]
            own = torch.ones(rows, length, 1, device="cpu")
            inputs.append(Input(own, upload=True, in_batch=True))
            per_token, slots = per_token | {"own positions": own}, [-len(inputs), *slots]
        blanks = [torch.empty(0, device="cpu") for _ in slots]
        arguments = flatten(((*([] if per_token else [None]), *blanks), {}), {})
        call = Call(_stand_in_loss, arguments, tuple(slots), last.flags)
        call = self._runner.tree.appended(deferred.calls, call, inputs, length)
        loss = call.outputs[0].slot
        key = (call, (loss,), loss, (), (backend_flags(), Modes.now(self._device)))
        return Step(Deferred([*deferred.calls, call], inputs, (loss,), key), loss, (loss,), per_token)

    def _reach_of(self, deferred: Deferred, outputs: dict[int, Layout]) -> Reach:
        known = self._reach.setdefault(deferred.calls[-1].versions, {})
        if (key := tuple(outputs)) not in known:
            known[key] = self._inspect(deferred, outputs)
        if isinstance(reach := known[key], str):
            raise LastingRefusal(reach)
        return reach

    def _inspect(self, deferred: Deferred, outputs: dict[int, Layout]) -> Reach | str:
        """Run the tape once in eager mode. Returns what each output reaches, or why it cannot be split."""
        last = deferred.calls[-1]
        before = [(tensor, tensor.clone()) for tensor in last.state]
        with self._tapes.eager_forward(deferred, outputs) as values:
            if last.written or not all(torch.equal(tensor, earlier) for tensor, earlier in before):
                return "the model updates a buffer, so its forward pass could not run again if it had to"
        if len(values) < len(outputs):
            return "the script holds the key-value cache. Try `use_cache=False`"
        others = [*(given.tensor for given in deferred.inputs), *last.state, *_read(deferred)]
        storages = set(map(storage_id, values.values())).difference(map(storage_id, others))
        if len(storages) < len(outputs) or any(0 in layout[1] for layout in outputs.values()):
            return "an output of the model shares its memory, and a copy would not"
        trained = set(_trained(deferred))
        reach = {slot: trained & {*autograd_graph.leaves([v])} for slot, v in values.items() if v.grad_fn}
        if not reach:
            return "no output of the model needs a gradient"
        # A reentrant checkpoint hides its parameters from the graph.
        nodes = autograd_graph.upstream(value.grad_fn for value in values.values())
        if len(reach) > 1 and any("Checkpoint" in node.name() for node in nodes):
            return "the model has several outputs, and a reentrant checkpoint"
        return reach


def _read(deferred: Deferred) -> list[Tensor]:
    return list(dict.fromkeys(param for call in deferred.calls for param in call.parameters))


def _trained(deferred: Deferred) -> list[Tensor]:
    """The leaves that get the tape's gradients."""
    params = {param: None for call in deferred.calls for param, trains in call.parameters.items() if trains}
    return list(params | {given.tensor: None for given in deferred.inputs if given.tensor.requires_grad})
