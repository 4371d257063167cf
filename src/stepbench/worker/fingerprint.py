"""A fresh step's loss, gradients and update, reduced to what other processes can compare.

It spoils the model. docs/check.md gives the method.
"""

import contextlib
import itertools
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from stepbench.axes import optimizer
from stepbench.axes.compile import uses_dynamo
from stepbench.axes.phases import has_backward
from stepbench.axes.precision import PRECISIONS, dtypes
from stepbench.core.errors import summary
from stepbench.core.files import short_digest
from stepbench.core.results import Fingerprint, Variant
from stepbench.core.sketch_table import Table, distances, encode
from stepbench.meters import dropout, exact_sums, shards
from stepbench.meters.sketch import Noise
from stepbench.worker.rank_workload import seed_everything
from stepbench.worker.step import Step
from stepbench.workloads.trees import tensors_in

# One pass each. Scaling the loss by other than a power of two rounds the backward pass afresh. That
# shows errors which moving the weights does not, such as a long sum that stalls in 16 bits.
_NOISE_SCALES = (0.6875, 0.9375, 0.5625)
# fp32 kernels differ by much more than one rounding: by the order of long sums, for one.
_FINEST_ROUNDOFF = 2**-17
_LOSS_SCALES = [2.0**power for power in range(16, -33, -4)]
_WAKE_SIZE = 0.02
_UPDATES = 2  # the second brings in momentum and the other running averages
# With a small learning rate, the update and the weight decay would vanish in the weights' rounding.
_LEARNING_RATE_FACTOR = 1000


def _begin(step: Step, precision: str, noise: Noise, batches: Any) -> tuple[Fingerprint, list[torch.Tensor]]:
    named = {name: w for name, w in step.weights.items() if w.is_floating_point() or w.is_complex()}
    weights, inputs = list(named.values()), tensors_in(batches)
    result = Fingerprint(
        names=list(named),
        sizes=[weight.numel() for weight in weights],
        trainable=[position for position, weight in enumerate(weights) if weight.requires_grad],
        start=encode(noise.sketch(dict(enumerate([*weights, *filter(torch.is_floating_point, inputs)])))),
        batch_digest=_digest([tensor for tensor in inputs if not tensor.is_floating_point()]),
        weight_roundoff=max((torch.finfo(weight.dtype).eps / 2 for weight in weights), default=0.0),
        compute_roundoff=max(PRECISIONS[precision].roundoff, _FINEST_ROUNDOFF),
    )
    return result, weights


def take_update_fingerprint(step: Step, variant: Variant, seed: int) -> Fingerprint:
    """The update alone, and the plain loop's beside it."""
    noise, own = Noise(step.device, seed), step.optimizer
    result, weights = _begin(step, variant["precision"], noise, step.batch)
    step.optimizer = optimizer.build(
        weights, variant["optimizer"], variant["optimizer_arg"], "loop", step.device
    )
    result.loop_update = encode(_update(step, dict(enumerate(weights)), noise))
    step.optimizer = own
    result.update = encode(_update(step, dict(enumerate(weights)), noise))
    return result


def take_fingerprint(step: Step, variant: Variant, seed: int, batches: Any = None) -> Fingerprint:
    """`batches` are those of all ranks."""
    noise, precision = Noise(step.device, seed), variant["precision"]
    result, weights = _begin(step, precision, noise, batches or step.batch)
    trainable = {position: weights[position] for position in result.trainable}

    for module in step.modules:
        dropout.zero_rates(module)
    # The long sums, over vocabulary and tokens, are in backward. In forward the switch would recompile.
    if dtypes(precision) != (torch.float32, None):
        eager_on_cpu = step.device.type == "cpu" and not uses_dynamo(variant["compile"])
        step.around_backward = exact_sums.in_products_and_norms if eager_on_cpu else exact_sums.in_products
    # A weight of zeros, such as LoRA's B, makes the gradients behind it zero whether right or wrong.
    for position, weight in enumerate(weights):
        if not step.team.any(shards.own_part(weight).any()):
            noise.rewrite(weight, f"wake {position}", lambda _, normal: normal * _WAKE_SIZE)
    _record_passes(result, _Pass(step, trainable, noise, seed), weights, noise)
    if step.optimizer:
        try:
            result.update = encode(_update(step, trainable, noise))
        except RuntimeError as error:
            result.update_note = summary(error, 120)
    return result


def _digest(tensors: list[torch.Tensor]) -> str:
    return short_digest(b"".join(tensor.detach().to_dense().cpu().numpy().tobytes() for tensor in tensors))


class _Pass:
    """Forward and backward from the same buffers and random state every time."""

    def __init__(self, step: Step, trainable: dict[int, torch.Tensor], noise: Noise, seed: int) -> None:
        self._step, self._noise, self._seed = step, noise, seed
        self._trainable = trainable if has_backward(step.phases) else {}
        self._buffers = [(buffer, buffer.clone()) for buffer in step.buffers()]
        self._scales = _LOSS_SCALES if step.scaler else [1.0]
        self.mode: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        self.random_draws: str | None = None

    def __call__(self, factor: float = 1.0) -> tuple[float, Table]:
        while True:
            loss, gradients = self._run(self._scales[0] * factor)
            if np.isfinite(gradients).all() or not np.isfinite(loss) or len(self._scales) == 1:
                return loss, gradients
            self._scales = self._scales[1:]

    def _run(self, scale: float) -> tuple[float, Table]:
        step = self._step
        for buffer, start in self._buffers:
            if buffer.shape == start.shape and not torch.equal(buffer, start):
                buffer.detach().copy_(start)
        seed_everything(self._seed)
        before = dropout.random_state(step.device)
        with self.mode:
            step.compute_gradients(loss_scale=scale)
        after = dropout.random_state(step.device)
        self.random_draws = after if step.team.any(after != before) else None
        loss = step.global_loss()
        gradients = self._noise.sketch(
            {position: weight.grad for position, weight in self._trainable.items()}
        )
        step.clear_gradients()
        return loss, gradients / scale


def _record_passes(result: Fingerprint, run: _Pass, weights: list[torch.Tensor], noise: Noise) -> None:
    """The loss and gradients, and how far they move when the weights move by a rounding error."""
    passes = [run()]
    if run.random_draws:
        run.mode = dropout.NoDropoutCalls()
        passes = [run()]
    result.random_draws = run.random_draws
    size = result.compute_roundoff / 2
    for index, factor in enumerate(_NOISE_SCALES):
        for position, weight in enumerate(weights):
            noise.rewrite(
                weight, f"shake {index} {position}", lambda w, normal: (normal * size).add_(1).mul_(w)
            )
        passes.append(run(factor))

    losses, tables = zip(*passes, strict=True)
    if np.isfinite(losses[0]):
        result.loss, result.loss_noise = losses[0], _typical(np.diff(losses))[0]
    if len(tables[0]):
        result.gradients = encode(tables[0])
        result.gradient_noise = _typical(list(itertools.starmap(distances, itertools.pairwise(tables))))
        result.norm_noise = _typical(np.diff([table[:, 0] for table in tables], axis=0))


def _typical(moves: ArrayLike) -> list[float]:
    """The root mean square over the passes. A pass that overflowed earns no tolerance."""
    spread = np.nan_to_num(np.sqrt(np.mean(np.square(moves), axis=0)), nan=0.0, posinf=0.0)
    return [float(f"{value:.3g}") for value in np.atleast_1d(spread)]


def _update(step: Step, trainable: dict[int, torch.Tensor], noise: Noise) -> Table:
    """What the optimizer does to weights and gradients that are the same in every row.

    The lines hold the norm of the updated weights, then the projections of the change.
    """
    assert step.optimizer is not None
    for group in step.optimizer.param_groups:
        if group.get("lr") is not None:
            group["lr"] = group["lr"] * _LEARNING_RATE_FACTOR
    for position, weight in trainable.items():
        noise.rewrite(weight, f"weight {position}", lambda _, normal: (normal / 10).bfloat16())
    before = noise.sketch(trainable)
    for index in range(_UPDATES):
        for position, weight in trainable.items():
            if weight.grad is None:
                weight.grad = torch.empty_like(weight)
            # Kept away from zero, where Adam's division magnifies rounding and fp16 underflows.
            noise.rewrite(
                weight.grad,
                f"gradient {index} {position}",
                lambda _, normal: (normal + normal.sign() / 2).bfloat16(),
            )
        step.update(scaled=False)
        step.clear_gradients()
    change = noise.sketch(trainable)
    change[:, 1:] -= before[:, 1:]
    return change
