"""Warming up a tape, capturing it as a CUDA graph, and replaying that graph.

A graph replays its kernels on fixed addresses, and its capture must not synchronize with the CPU. So each
tape first runs for real (`warm_up`), which shows what it needs. The caller undoes that run. `CapturedGraph`
then runs the tape again, under capture.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stepbench.base.errors import UnsupportedError
from stepbench.fast.forward_backward import ForwardBackward, Outcome
from stepbench.fast.ops import adam, tables
from stepbench.fast.ops.gradients import EarlyUpdate, Gradients
from stepbench.fast.ops.weighted_sum import WeightedSum
from stepbench.fast.recording.host_syncs import RecordedSyncs, SyncPlayer, SyncRecorder
from stepbench.fast.recording.probe import Probe
from stepbench.fast.recording.tape import Input
from stepbench.introspection.trees import clone_together
from stepbench.meters.clock import Mark
from stepbench.runtime.batches import load

_MAX_COPIED_BYTES = 2**24
BRANCH_CHANGED = "the forward pass branches on a value that compiled code has changed"

# From a tape's inputs to its loss, and to the other results that Python holds.
Forward = Callable[[Sequence[Tensor]], tuple[Tensor, dict[int, Tensor]]]


class StaticInputs:
    """Decides which inputs of a tape the graph reads in place, and which are copied into its buffers.

    Parameters, large tensors and tensors that the step writes to are read in place. A batch is always copied,
    and whatever the step writes into it is copied back.
    """

    def __init__(self, inputs: Sequence[Input], probe: Probe, device: torch.device) -> None:
        self._device = device
        self._written = {_address(tensor) for tensor in (*probe.effects.written, *probe.buffers)}
        self._in_place = {at: inp.tensor.data_ptr() for at, inp in enumerate(inputs) if self._is_static(inp)}
        self._copied = [at for at in range(len(inputs)) if at not in self._in_place]
        self._copied_back = [at for at in self._copied if self._is_written(inputs[at])]
        self._written -= {_address(inputs[at].tensor) for at in self._copied_back}
        self._in_place = {at: ptr for at, ptr in self._in_place.items() if inputs[at].tensor.device == device}

    def _is_written(self, given: Input) -> bool:
        return not given.upload and _address(given.tensor) in self._written

    def _is_static(self, given: Input) -> bool:
        tensor = given.tensor
        if given.upload or (given.in_batch and tensor.device == self._device):
            return False
        is_param = tensor.requires_grad or isinstance(tensor, nn.Parameter)
        is_large = tensor.nbytes > _MAX_COPIED_BYTES
        return is_param or is_large or tensor.device != self._device or self._is_written(given)

    def match(self, inputs: Sequence[Input]) -> bool:
        """Whether a graph made for the first inputs can take these, which have the same layouts.

        Tensors that are read in place must have the same addresses. A copied one must not share its memory
        with a tensor that is written.
        """
        if any(inputs[at].tensor.data_ptr() != address for at, address in self._in_place.items()):
            return False
        if any(self._is_written(inputs[at]) for at in self._copied):
            return False
        addresses = [_address(inp.tensor) for inp in inputs if not inp.upload] if self._copied_back else []
        return all(addresses.count(_address(inputs[at].tensor)) == 1 for at in self._copied_back)

    def make(self, inputs: Sequence[Input]) -> tuple[list[Tensor], list[Tensor]]:
        """Allocate the graph's buffers. Returns all the tensors to run the tape on, and those buffers."""
        copies = {at: inputs[at].tensor.to(self._device, copy=True) for at in self._copied}
        # Aliases, since a tape may give a buffer an autograd history, as `total += loss` does.
        given = [copies[at].detach() if at in copies else inp.tensor for at, inp in enumerate(inputs)]
        return given, list(copies.values())

    def load(self, copies: list[Tensor], inputs: Sequence[Input]) -> None:
        """Fill the graph's buffers before a replay."""
        for copy, at in zip(copies, self._copied, strict=True):
            load(copy, inputs[at].tensor)

    def copy_back(self, copies: list[Tensor], inputs: Sequence[Input]) -> None:
        """After a replay, pass the step's in-place writes on to the user's batch."""
        for at in self._copied_back:
            inputs[at].tensor.copy_(copies[self._copied.index(at)])


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


@dataclass
class WarmupResult:
    """What the capture needs to know, as learned from the warm-up."""

    static: StaticInputs
    buffers: list[Tensor]
    cpu_rng_calls: list[Callable[[], object]]
    recorded: RecordedSyncs
    gradient_dtypes: dict[Tensor, torch.dtype]
    # Parameters that may be updated as soon as their one deferred matmul or sum has run.
    ready_early: set[Tensor]
    fusable: set[Tensor]  # weights whose matmul suits the kernel of `fuse`
    unsupported_reason: str | None

    def drop_temporary_leaves(self, captured: Outcome) -> None:
        """Forget the leaves that each pass makes anew, such as the embeddings under LoRA with checkpointing.

        Nothing reads their gradients, and each graph would keep two of them alive.
        """
        lasting = self.gradient_dtypes.keys() & captured.gradients.keys()
        self.gradient_dtypes = {leaf: kind for leaf, kind in self.gradient_dtypes.items() if leaf in lasting}
        captured.gradients = {leaf: grad for leaf, grad in captured.gradients.items() if leaf in lasting}

    def allows(self, inputs: Sequence[Input], device: torch.device) -> bool:
        """Whether its graph is valid for these inputs: their addresses fit, and its value guards pass."""
        if not self.static.match(inputs):
            return False
        guards = self.recorded.value_guards
        return not guards.calls or guards.check([*(inp.tensor for inp in inputs), *self.buffers], device)


def warm_up(
    fwd_bwd: ForwardBackward, forward: Forward, inputs: Sequence[Input], static: StaticInputs, probe: Probe
) -> WarmupResult:
    """Run the tape's forward and backward pass for real, and record its host syncs and gradient dtypes.

    This also compiles and autotunes all kernels, which cannot be done under capture.
    """
    buffers, gpu = list(probe.buffers), fwd_bwd.config.gpu
    assert gpu
    with gpu.own_stream():
        given, _ = static.make(inputs)
        # A branch on a parameter's value cannot become a guard, so parameters are not offered as sources.
        sources = [torch.empty(0) if tensor.requires_grad else tensor for tensor in given]
        recorder = SyncRecorder(fwd_bwd.device, [*sources, *buffers])
        gradients = Gradients(fwd_bwd.side_stream(), any_dtype=True)
        found = fwd_bwd.run(lambda: forward(given), gradients, recorder).gradients
    is_sparse = any(grad.is_sparse for grad in found.values())
    reason = "a gradient is sparse" if is_sparse else recorder.unsupported_reason
    dtypes = {param: gradient.dtype for param, gradient in found.items()}
    seen = (static, buffers, probe.effects.cpu_rng_calls, recorder.recorded())
    # The backward pass may read a weight that is used twice after the first of its gradients.
    ready_early = {param for param in gradients.from_one_matmul if probe.effects.uses(param) <= 1}
    return WarmupResult(*seen, dtypes, ready_early, gradients.fusable, reason)


@dataclass
class Update:
    """The optimizer step to capture, for the technique `update`."""

    optimizer: adam.GraphedAdam
    params: set[Tensor]
    early: EarlyUpdate | None


@dataclass
class Replayed(Outcome):
    """The result of a replay."""

    weighted_sum: WeightedSum | None = None  # if there is one, `gradients` may have a narrower dtype


class CapturedGraph:
    """The CUDA graph of one tape. Creating it does the capture.

    With `accumulates`, its gradients are meant for a `WeightedSum`, which each replay hands out.
    """

    def __init__(
        self,
        fwd_bwd: ForwardBackward,
        forward: Forward,
        inputs: Sequence[Input],
        warmup: WarmupResult,
        update: Update | None,
        accumulates: bool,
        mark: Mark,
    ) -> None:
        gpu = fwd_bwd.config.gpu
        assert gpu
        self._gpu, self._device, self._warmup, self._update = gpu, fwd_bwd.device, warmup, update
        self._accumulates = accumulates
        self.has_value_guards = bool(warmup.recorded.value_guards.calls)
        if not self.matches(inputs):
            raise UnsupportedError(BRANCH_CHANGED)
        given, self._copies = warmup.static.make(inputs)
        self._replay: Callable[[], None]
        self._replay, self._outcome = gpu.capture(lambda: self._record(fwd_bwd, lambda: forward(given), mark))
        self._owns_gradients = True
        self.unused = self._outcome.unused
        self._weighted_sum = WeightedSum(self._outcome.gradients) if accumulates else None
        if update:
            update.optimizer.upload()

    def _record(self, fwd_bwd: ForwardBackward, forward: Callable[[], Any], mark: Mark) -> Outcome:
        """The work that is captured: forward, backward, and the update if there is one."""
        mark("capture")
        update, any_dtype = self._update, self._update is not None or self._accumulates
        gradients = Gradients(fwd_bwd.side_stream(), any_dtype, update.early if update else None)
        player = SyncPlayer(self._device, self._warmup.recorded)
        with torch.compiler.set_stance("fail_on_recompile"):
            outcome = fwd_bwd.run(forward, gradients, player, mark)
        player.require_same_operators()
        self._warmup.drop_temporary_leaves(outcome)
        if update:
            rest = {p: outcome.gradients.pop(p) for p in list(outcome.gradients) if p in update.params}
            outcome.grad_norm = update.optimizer.clip_and_launch(rest, fwd_bwd.config.max_grad_norm)
            outcome.updated = True
            mark("optimizer")
        elif self._accumulates:
            for param, gradient in outcome.gradients.items():
                outcome.gradients[param] = tables.in_order(param, gradient)
        return outcome

    def matches(self, inputs: Sequence[Input]) -> bool:
        return self._warmup.allows(inputs, self._device)

    def replay(self, inputs: Sequence[Input]) -> Replayed:
        """Run the graph. The gradients are valid until any graph's next replay, and the rest are copies."""
        self._warmup.static.load(self._copies, inputs)
        if self._update:
            self._update.optimizer.advance()
        self._replay()
        self._warmup.static.copy_back(self._copies, inputs)
        for advance_rng in self._warmup.cpu_rng_calls:
            advance_rng()
        outcome = self._outcome
        if self._owns_gradients:  # for the first update only, so that the allocator's peak counts them
            borrowed = {param: self._gpu.borrow(gradient) for param, gradient in outcome.gradients.items()}
            self._outcome, self._owns_gradients = dataclasses.replace(outcome, gradients=borrowed), False
        loss, extras, norm = clone_together((outcome.loss, outcome.extras, outcome.grad_norm))
        gradients = dict(outcome.gradients)
        return Replayed(
            loss, extras, gradients, norm, outcome.updated, True, outcome.unused, self._weighted_sum
        )
