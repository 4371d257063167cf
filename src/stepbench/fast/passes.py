"""One forward and backward pass, with the techniques that act within it."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from stepbench.fast import attention
from stepbench.fast.crossings import Crossings
from stepbench.fast.cuda import Cuda, Lane
from stepbench.fast.gradients import ByWeight, Gradients
from stepbench.fast.linears import Rewrites
from stepbench.fast.logits import Head, find_head, with_real_logits
from stepbench.fast.lookups import by_rows
from stepbench.fast.patching import transformers_under_capture
from stepbench.fast.products import MOST_FUSED_ROWS
from stepbench.fast.regions import Regions, choose_regions
from stepbench.fast.techniques import Techniques
from stepbench.meters.clock import Mark, no_mark
from stepbench.workloads.trees import map_tensors
from stepbench.workloads.workload import scalar_loss


@dataclass
class Outcome:
    loss: Tensor
    extras: Any
    gradients: ByWeight
    grad_norm: Tensor | None = None
    updated: bool = False  # then `gradients` has only those of weights that the optimizer does not hold
    replayed: bool = False
    idle: dict[str, str | None] = field(default_factory=dict)  # techniques that had no effect, and why


class Passes:
    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any, Any], Any],
        weights: Callable[[], list[Tensor]],
        device: torch.device,
        techniques: Techniques,
    ) -> None:
        self.model, self.loss_fn, self.weights, self.device = model, loss_fn, weights, device
        self._techniques = techniques
        self._parts: list[nn.Module] = []
        self._modules: list[nn.Module] = []  # to be compiled
        self._outside: list[nn.Module] = []
        self._regions: dict[Hashable, Regions] = {}
        self.autocast: torch.dtype | None = None
        self.shapes_vary = False
        self.around_backward: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        # On the device, so that a graph follows a loss scaler.
        self.loss_factor = torch.ones((), dtype=torch.float32, device=device)

    def follow_structure(self) -> None:
        """Layers may be replaced between steps."""
        if (parts := list(self.model.modules())) == self._parts:
            return
        if (modules := choose_regions(self.model)) != self._modules:
            self._modules, self._regions = modules, {}
        inside = {part for region in modules for part in region.modules()}
        self._parts, self._outside = parts, [part for part in parts if part not in inside]

    def lane(self, gpu: Cuda) -> Lane:
        return gpu.lane() if "overlap" in self._techniques else Lane()

    def forward(self, batch: Any) -> tuple[Tensor, Any]:
        # Without its cache, which could hand a capture the weights' casts from before it.
        with torch.autocast(self.device.type, self.autocast, self.autocast is not None, cache_enabled=False):
            returned = self.loss_fn(self.model, map_tensors(lambda tensor: tensor, batch))
        loss, extras = split_loss(returned)
        return with_real_logits((loss, extras), "loss_fn's extra outputs")  # type: ignore[no-any-return]

    def run(
        self,
        batch: Any,
        gradients: Gradients | None = None,
        crossings: Crossings | None = None,
        mark: Mark = no_mark,
    ) -> Outcome:
        """`crossings` is for a rehearsal or a capture."""
        gradients, techniques = gradients or Gradients(Lane()), self._techniques
        weights = self.weights()
        regions = self._current_regions()
        head = None
        if "head" in techniques and (layer := find_head(self._outside)):
            head = Head(layer, gradients if "direct" in techniques else None)

        with contextlib.ExitStack() as stack:
            stack.enter_context(_gradients_set_aside(weights))
            stack.callback(gradients.join)
            stack.enter_context(torch.enable_grad())
            if crossings:
                stack.enter_context(transformers_under_capture(drop_masks="masks" in techniques))
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            if regions:
                outside = crossings.outside if crossings else contextlib.nullcontext
                stack.enter_context(regions.compiled(gradients, outside, self.shapes_vary))
            if head:
                stack.enter_context(head.deferring(lambda: not regions or regions.reached))
            if "direct" in techniques:
                stack.enter_context(by_rows(self._outside, gradients))
            with crossings.watching() if crossings else contextlib.nullcontext():
                loss, extras = self.forward(batch)
            extras = map_tensors(Tensor.detach, extras)
            if head:
                head.compute_kept()
            mark("forward")
            gradients.in_backward = True
            with self.around_backward():
                (loss * self.loss_factor).backward()
            outcome = Outcome(loss.detach(), extras, gradients.collect(weights))
            mark("backward")
        outcome.idle = self._idle(regions, head, gradients)
        return outcome

    def _current_regions(self) -> Regions | None:
        if "compile" not in self._techniques:
            return None
        rewrites = Rewrites(*(name in self._techniques for name in Rewrites._fields))
        if (key := (rewrites, attention.switches())) not in self._regions:
            self._regions[key] = Regions(self.model, self._modules, rewrites)
        return self._regions[key]

    def _idle(
        self, regions: Regions | None, head: Head | None, gradients: Gradients
    ) -> dict[str, str | None]:
        idle: dict[str, str | None] = dict.fromkeys(("head", "direct", "overlap", "fuse"))
        if regions:
            self._techniques.details["compile"] = regions.describe()
            idle |= regions.idle()
        if head is None:
            idle["head"] = "no plain linear layer outside the repeated blocks widens its input"
        elif head.came_first and not head.fused:
            idle["head"] = "the widest linear layer outside the repeated blocks runs before them"
        elif not head.fused:
            went = f"go to {head.needed_by} before they reach" if head.needed_by else "do not reach"
            idle["head"] = f"the logits {went} a cross-entropy that it knows"
        if not gradients.products:
            idle["overlap"] = "it found no trained linear layer in a compiled block or before the loss"
            idle["direct"] = None if gradients.looked_up else idle["overlap"]
        if not gradients.fused:
            idle["fuse"] = f"no update is from one aligned 16-bit product over at most {MOST_FUSED_ROWS} rows"
        return idle


def split_loss(returned: Any) -> tuple[Tensor, Any]:
    loss: Any = returned
    extras: Any = None
    if isinstance(returned, Mapping) and "loss" in returned:
        loss, extras = returned["loss"], {key: value for key, value in returned.items() if key != "loss"}
    elif isinstance(returned, tuple) and returned:
        loss, extras = returned[0], returned[1] if len(returned) == 2 else returned[1:]
    return scalar_loss(loss), extras


@contextlib.contextmanager
def _gradients_set_aside(weights: list[Tensor]) -> Iterator[None]:
    earlier = [weight.grad for weight in weights]
    for weight in weights:
        weight.grad = None
    try:
        yield
    finally:
        for weight, gradient in zip(weights, earlier, strict=True):
            weight.grad = gradient
