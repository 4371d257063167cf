"""The technique `update` inside a script: our Adam kernel runs just before the optimizer's own step.

That step then finds no gradients, and so does nothing. The script's wrappers around it, such as a
scheduler's or a GradScaler's, run as usual.
"""

import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stepbench.axes.optimizer import params_of
from stepbench.fast.failure_reason import reason_for
from stepbench.fast.ops import adam
from stepbench.meters.clock import on_device

_SAMPLE = 4096  # elements of each checked parameter
_ROUNDOFFS, _SHARE_OF_CHANGE = 8, 2e-4  # the tolerance, as in `results/differences.py`
_FUSED = "the script's optimizer is fused already"


class Update:
    """Takes over the steps of torch's unfused Adam and AdamW."""

    def __init__(self, device: torch.device, own_hooks: Collection[object]) -> None:
        """`own_hooks` are the global step hooks that are not the script's."""
        self._device, self._own_hooks = device, own_hooks
        self._kernels = weakref.WeakKeyDictionary[Optimizer, adam.AccumulatedAdam]()
        self.failure: str | None = None  # why it is off for good
        self.is_checking = False  # an optimizer of our own is stepping

    def unsupported_reason(self, optimizer: Optimizer) -> str | None:
        """Why this optimizer's own step must run, whatever its parameters are."""
        if reason := self.failure or adam.unsupported_reason(optimizer, (), self._own_hooks):
            return reason
        return (
            _FUSED if any(group["fused"] or group["capturable"] for group in optimizer.param_groups) else None
        )

    def step(self, optimizer: Optimizer) -> Callable[[], None] | str:
        """Update, and hide the gradients. Returns the function that puts them back, or why nothing ran."""
        gradients = {param: param.grad for param in params_of(optimizer) if param.grad is not None}
        kernel = self._kernels.get(optimizer)
        if not (kernel and kernel.serves(list(gradients))):
            if reason := self._prepare(optimizer, gradients):
                return reason
            kernel = self._kernels[optimizer]
        with torch.no_grad(), on_device(self._device):
            kernel.step(gradients, 1.0, None)
        return hide(gradients)

    def _prepare(self, optimizer: Optimizer, gradients: dict[Tensor, Tensor]) -> str | None:
        """Build and check the kernel for these parameters. Returns why there can be none."""
        plain = (type(p) is nn.Parameter and p.device == self._device for p in gradients)
        if not gradients or not all(plain) or any(gradient.is_sparse for gradient in gradients.values()):
            return "the optimizer has no gradient, a sparse one, or a parameter that is sharded or elsewhere"
        if reason := adam.unsupported_reason(optimizer, gradients, self._own_hooks):
            return reason
        self.is_checking = True
        try:
            with on_device(self._device):
                agrees = self._agrees(optimizer, gradients)
                # Through a proxy, so that the script can still free its optimizer.
                kernel = adam.AccumulatedAdam(weakref.proxy(optimizer), list(gradients))
            if agrees:
                self._kernels[optimizer] = kernel
            else:
                self.failure = "the check failed with it: its update differs from the optimizer's own"
        except Exception as error:
            self.failure = reason_for(error)
        finally:
            self.is_checking = False
        return self.failure

    def _agrees(self, optimizer: Optimizer, gradients: dict[Tensor, Tensor]) -> bool:
        """Compare the two updates on copies of the start of each group's largest parameter."""
        ours, theirs = (_sample_of(optimizer, gradients) for _ in range(2))
        params = params_of(ours)
        before = [param.detach().float().clone() for param in params]
        theirs.step()
        with torch.no_grad():
            adam.AccumulatedAdam(ours, params).step(
                {p: p.grad for p in params if p.grad is not None}, 1.0, None
            )
        for start, seen, expected in zip(before, params, params_of(theirs), strict=True):
            roundoff, change = torch.finfo(seen.dtype).eps / 2, (expected.detach() - start).norm()
            tolerance = _ROUNDOFFS * roundoff * (start.norm() / 2 + change) + _SHARE_OF_CHANGE * change
            if (seen.detach().float() - expected.detach()).norm().nan_to_num(torch.inf) > tolerance:
                return False
        return True


def hide(gradients: dict[Tensor, Tensor]) -> Callable[[], None]:
    """Clear each parameter's `.grad`. Returns the function that puts them back."""
    for param in gradients:
        param.grad = None

    def put_back() -> None:
        for param, gradient in gradients.items():
            param.grad = gradient

    return put_back


def _sample_of(optimizer: Optimizer, gradients: dict[Tensor, Tensor]) -> Optimizer:
    def sample(tensor: Tensor) -> Tensor:
        return tensor.detach().flatten()[:_SAMPLE].clone() if tensor.ndim else tensor.detach().clone()

    groups: list[dict[str, Any]] = []
    states: dict[Tensor, dict[str, Tensor]] = {}
    for group in optimizer.param_groups:
        if stepped := [param for param in group["params"] if param in gradients]:
            copy = nn.Parameter(sample(largest := max(stepped, key=Tensor.numel)))
            copy.grad = sample(gradients[largest])
            states[copy] = {key: sample(value) for key, value in optimizer.state.get(largest, {}).items()}
            groups.append(
                {key: value for key, value in group.items() if key != "param_names"} | {"params": [copy]}
            )
    made = type(optimizer)(groups)  # type: ignore[call-arg]
    made.state.update(states)
    return made
