"""A tape's forward and backward pass as two CUDA graphs, between which the caller computes its own loss.

They are one capture that is cut in two, so the backward graph finds the activations where the forward graph
left them. Those lie in the memory pool that all graphs share, so any other replay in between overwrites them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepbench.base.errors import UnsupportedError
from stepbench.fast.cudagraph.capture import BRANCH_CHANGED, Forward, WarmupResult
from stepbench.fast.forward_backward import ForwardBackward, Outcome
from stepbench.fast.ops.gradients import Gradients
from stepbench.fast.ops.lazy_logits import with_real_logits
from stepbench.fast.recording.host_syncs import SyncPlayer
from stepbench.fast.recording.tape import Input, Tape
from stepbench.runtime.patching import replaced
from stepbench.runtime.state.undo import Snapshot

_BUFFER = -1  # its key among a pass's extras, where the outputs have their slots
_TOLERANCE = 0.05  # relative, between two runs of the same kernels. Other dropout masks give far more


class _GivenGradient(torch.autograd.Function):
    """A stand-in for the loss, whose backward pass hands the output the gradient in a buffer."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, buffer: Tensor) -> Tensor:
        ctx.buffer = buffer
        return output.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.buffer, None


def without_loss(tape: Tape, slots: Sequence[int]) -> Forward:
    """A forward pass for a tape that ends with these outputs, of which one needs a gradient.

    Its extras are the outputs by slot, and a buffer of zeros for that gradient.
    """

    def forward(inputs: Sequence[Tensor]) -> tuple[Tensor, dict[int, Tensor]]:
        values = with_real_logits(tape.run(inputs, slots), "the script")
        (output,) = (value for value in values.values() if value.requires_grad)
        buffer = torch.zeros_like(output)
        return _GivenGradient.apply(output, buffer), values | {_BUFFER: buffer}

    return forward


class SplitGraph:
    """The two graphs of a forward pass that `without_loss` has made. Creating it does the capture."""

    def __init__(
        self, fwd_bwd: ForwardBackward, forward: Forward, inputs: Sequence[Input], warmup: WarmupResult
    ) -> None:
        gpu = fwd_bwd.config.gpu
        assert gpu
        self._device, self._warmup = fwd_bwd.device, warmup
        if not self.matches(inputs):
            raise UnsupportedError(BRANCH_CHANGED)
        given, self._copies = warmup.static.make(inputs)

        def record(cut: Any) -> Outcome:
            player = SyncPlayer(self._device, warmup.recorded)
            with torch.compiler.set_stance("fail_on_recompile"), replaced(fwd_bwd, "before_backward", cut):
                outcome = fwd_bwd.run(lambda: forward(given), Gradients(fwd_bwd.side_stream()), player)
            player.require_same_operators()
            # A graph gets the generator's state only if it draws, and a checkpoint's draws do not count.
            torch.rand((), device=self._device)
            return outcome

        (self._forward, self._backward), outcome = gpu.capture_parts(record)
        self.unused = outcome.unused
        self._values = {slot: gpu.borrow(value) for slot, value in outcome.extras.items()}
        self._buffer = self._values.pop(_BUFFER)
        warmup.drop_temporary_leaves(outcome)
        self.leaves = list(outcome.gradients)
        self._gradients = [gpu.borrow(outcome.gradients[leaf]) for leaf in self.leaves]

    def matches(self, inputs: Sequence[Input]) -> bool:
        return self._warmup.allows(inputs, self._device)

    def forward(self, inputs: Sequence[Input]) -> dict[int, Tensor]:
        """Replay the forward pass. The outputs are valid until any graph's next replay."""
        self._warmup.static.load(self._copies, inputs)
        self._forward()
        for advance_rng in self._warmup.cpu_rng_calls:
            advance_rng()
        return self._values

    def backward(self, gradient: Tensor, random_state: Snapshot) -> list[Tensor]:
        """Replay the backward pass. The gradients of `leaves` are valid until any graph's next replay.

        `random_state` is the one before `forward`, from which a checkpoint draws its dropout masks again. The
        gradient may be smaller than the output, and the rest is then zero.
        """
        corner(self._buffer, gradient.shape).copy_(gradient)
        with random_state.generator_rewound():
            self._backward()
        return self._gradients

    def agrees_with(self, fwd_bwd: ForwardBackward, forward: Forward, inputs: Sequence[Input]) -> bool:
        """Whether the two replays give the gradients of one plain pass, with dropout on.

        That rests on how torch hands random numbers to graphs, so it is tried and not assumed.
        """
        before = Snapshot([], self._device, None)
        seed = torch.randn_like(self._buffer) / self._buffer.numel() ** 0.5
        before.restore()
        self.forward(inputs)
        found = self.backward(seed, before)
        before.restore()

        def seeded() -> tuple[Tensor, dict[int, Tensor]]:
            loss, values = forward([given.on(self._device) for given in inputs])
            values[_BUFFER].copy_(seed)
            return loss, values

        expected = fwd_bwd.run(seeded).gradients
        before.restore()
        pairs = [(a.float(), expected[leaf].float()) for a, leaf in zip(found, self.leaves, strict=True)]
        errors = torch.stack([torch.stack([(a - b).norm(), b.norm()]) for a, b in pairs]).norm(dim=0)
        return bool(errors[0] <= _TOLERANCE * errors[1])


def corner(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The first elements of each dimension, which are the batch's own if the tensor has a bucket's sizes."""
    return tensor[tuple(map(slice, shape))]
