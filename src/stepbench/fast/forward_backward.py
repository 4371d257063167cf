"""One real forward and backward pass, with the techniques in place. Warm-up and capture also use it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from stepbench.base.errors import UnsupportedError
from stepbench.compat import autograd_graph
from stepbench.compat.autograd_graph import RUN_BACKWARD, post_accumulate_hooks
from stepbench.compat.inductor import LikeEager
from stepbench.fast.compiler.backend import Rewrites
from stepbench.fast.compiler.match_attention import sdpa_flags
from stepbench.fast.compiler.match_linear import sizes_suit_fp8
from stepbench.fast.compiler.regions import Outside, Regions, choose_regions, regions_within_units
from stepbench.fast.config import is_checkpointed
from stepbench.fast.ops import fp8
from stepbench.fast.ops.gradients import Gradients, GradsByParam
from stepbench.fast.ops.lazy_logits import with_real_logits
from stepbench.fast.ops.packing import Packing
from stepbench.fast.recording.capacity import Capacity
from stepbench.fast.recording.host_syncs import HostSyncMode
from stepbench.fast.recording.placeholder import Placeholder
from stepbench.fast.techniques import CHANGE_AUTOGRAD, TECHNIQUES, Techniques
from stepbench.fast.techniques.technique import Pass
from stepbench.introspection.trees import map_tensors
from stepbench.meters.clock import Mark, no_mark
from stepbench.runtime.cuda import SideStream
from stepbench.runtime.patching import replaced, same_under_capture
from stepbench.runtime.state.python_state import CodeSnapshot, PythonState
from stepbench.workloads.workload import scalar_loss


@dataclass
class Outcome:
    """The result of one micro-batch."""

    loss: Tensor
    extras: Any
    gradients: GradsByParam
    grad_norm: Tensor | None = None
    updated: bool = False  # then `gradients` has only parameters that the optimizer does not hold
    replayed: bool = False
    unused: dict[str, str | None] = field(default_factory=dict)  # by technique: why it had no effect


Finish = Callable[[Tensor, Any, Mark], Outcome]
_EXTRAS = "loss_fn's extra outputs"


class ForwardBackward:
    """Runs passes over the model, and keeps its compiled blocks from one pass to the next."""

    def __init__(self, techniques: Techniques) -> None:
        self.techniques, self.config = techniques, techniques.config
        self.model, self.device = self.config.model, self.config.device
        self._parts: list[nn.Module] = []
        self.compiled_modules: list[nn.Module] = []
        self._outside: list[nn.Module] = []
        self._is_checkpointed = False
        self._code = CodeSnapshot([])
        self._regions: dict[Hashable, Regions] = {}
        self._capacity = Capacity()
        self.shapes_vary = False
        self.like_eager = LikeEager()
        self.packing: Packing | None = None  # for the tape that is being run
        self.around_backward: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        self.around_pass: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        self.before_backward: Callable[[], None] = lambda: None
        # If set, it runs the backward pass from the loss, and returns the gradients that it has not stored.
        self.own_backward: Callable[[Tensor], GradsByParam] | None = None
        # If set, it gets the extras before the backward pass, and returns one more factor for the loss.
        self.weigh: Callable[[Any], Tensor | float] | None = None
        # The loss is multiplied by this. It is a GPU tensor, so that a graph sees a GradScaler's changes.
        self.loss_factor = torch.ones((), dtype=torch.float32, device=self.device)

    def follow_structure(self) -> None:
        """Choose the techniques and blocks again, if a module, a method or checkpointing has changed."""
        parts, patched = list(self.model.modules()), self._code.change()
        was_checkpointed, self._is_checkpointed = self._is_checkpointed, is_checkpointed(parts)
        if parts == self._parts and not patched and self._is_checkpointed == was_checkpointed:
            return
        self.techniques.follow_layers()
        modules = (regions_within_units if self.config.sharding else choose_regions)(self.model)
        if modules != self.compiled_modules or patched:
            self.compiled_modules, self._regions = modules, {}
        forwards = (inspect.unwrap(inspect.getattr_static(cls, "forward")) for cls in set(map(type, parts)))
        functions = {fn.__code__: fn.__globals__ for fn in forwards if inspect.isfunction(fn)}
        self._code = PythonState(self.device, {"model": self.model}, functions).code
        inside = {part for region in modules for part in region.modules()}
        self._parts, self._outside = parts, [part for part in parts if part not in inside]

    def lowered_dtypes(self, regions: list[nn.Module], dtypes: set[torch.dtype]) -> set[torch.dtype]:
        """The `dtypes` of an eager pass, and FP8 if that was asked for and these regions can run in it."""
        shapes = (param.shape for region in regions for param in region.parameters() if param.ndim == 2)
        is_16_bit = any(dtype.itemsize == 2 for dtype in dtypes)
        may_lower = self.config.fp8 and self.techniques.can_act("fp8") and is_16_bit
        is_lowered = may_lower and any(sizes_suit_fp8(*sorted(shape)) for shape in shapes)
        return {*dtypes, fp8.VALUES} if is_lowered else dtypes

    def side_stream(self) -> SideStream:
        """Where weight gradients are computed: on a second stream with `overlap`, otherwise at once."""
        gpu = self.config.gpu
        return gpu.side_stream() if gpu and "overlap" in self.techniques else SideStream()

    def run(
        self,
        forward: Callable[[], tuple[Tensor, Any]],
        gradients: Gradients | None = None,
        host_syncs: HostSyncMode | None = None,
        mark: Mark = no_mark,
    ) -> Outcome:
        """Run `forward()`, which returns the loss and its extras, and then the backward pass.

        `host_syncs` is given for a warm-up or a capture.
        """
        outside = host_syncs.outside if host_syncs else contextlib.nullcontext
        with contextlib.ExitStack() as stack:
            if host_syncs:
                stack.enter_context(same_under_capture(drop_masks="masks" in self.techniques))
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            finish = stack.enter_context(self.begin(gradients, outside, host_syncs))
            with host_syncs.watching() if host_syncs else contextlib.nullcontext():
                loss, extras = with_real_logits(forward(), _EXTRAS)
            return finish(loss, extras, mark)

    @contextlib.contextmanager
    def begin(
        self, gradients: Gradients | None, outside: Outside, host_syncs: HostSyncMode | None = None
    ) -> Iterator[Finish]:
        """Put the techniques in place for a forward pass. Yields the function that runs its backward pass."""
        gradients, techniques = gradients or Gradients(SideStream()), self.techniques
        regions = self.current_regions()
        active = [TECHNIQUES[name] for name in techniques if techniques.can_act(name)]
        packing = self.packing if "unpad" in techniques else None
        capacity = functools.partial(self._capacity.rows, host_syncs, gradients, packing)
        facts = self.shapes_vary, packing, capacity, self._is_checkpointed
        current = Pass(techniques, self._outside, gradients, regions, outside, *facts)

        def finish(loss: Tensor, extras: Any, mark: Mark) -> Outcome:
            with torch.enable_grad(), torch.autocast(self.device.type, enabled=False):
                loss, extras = with_real_logits((loss, extras), _EXTRAS)
                extras = detached(extras)
                for hook in current.before_backward:
                    hook()
                mark("forward")
                self.before_backward()
                gradients.in_backward = True
                found = self._backward(loss * self.weigh(extras) if self.weigh else loss, gradients)
            mark("backward")
            if regions:
                techniques.details["compile"] = regions.describe()
                for name, reason in regions.failures.items():
                    techniques.disable([name], reason)
            unused = {tech.name: tech.unused_reason(current) for tech in active if tech.unused_reason}
            return Outcome(loss.detach(), extras, found, unused=unused)

        with contextlib.ExitStack() as stack:
            stack.callback(gradients.stream.join)
            stack.enter_context(self.around_pass())
            if any(name in techniques for name in CHANGE_AUTOGRAD):
                stack.enter_context(_refusing_double_backward(gradients))
            for technique in active:
                if technique.apply:
                    stack.enter_context(technique.apply(current))
            yield finish

    def _backward(self, loss: Tensor, gradients: Gradients) -> GradsByParam:
        """Run the backward pass, and return its gradients. `.grad` is left as it was."""
        if self.own_backward:
            with self.around_backward():
                return self.own_backward(loss * self.loss_factor)
        # The loss may use parameters that neither the model nor the optimizer holds.
        params = list(dict.fromkeys([*self.config.trainable(), *autograd_graph.leaves([loss])]))
        with _stashed_gradients(params) as separate:
            with self.around_backward():
                (loss * self.loss_factor).backward()
            return {p: grad for p, grad in gradients.collect(separate).items() if p.requires_grad}

    def current_regions(self) -> Regions | None:
        """The compiled blocks for the FX passes and SDPA flags that are on now. None without `compile`."""
        if "compile" not in self.techniques:
            return None
        rewrites = Rewrites(*(name in self.techniques for name in Rewrites._fields))
        if (key := (rewrites, self.like_eager, sdpa_flags())) not in self._regions:
            self._regions[key] = Regions(
                self.model, self.compiled_modules, rewrites, self.like_eager, self.config.fp8
            )
        return self._regions[key]


def split_loss(returned: Any) -> tuple[Tensor, Any]:
    """Split what `loss_fn` returned into the scalar loss and its extras."""
    loss: Any = returned
    extras: Any = None
    if isinstance(returned, Mapping) and "loss" in returned:
        loss, extras = returned["loss"], {key: value for key, value in returned.items() if key != "loss"}
    elif isinstance(returned, tuple) and returned:
        loss, extras = returned[0], returned[1] if len(returned) == 2 else returned[1:]
    return scalar_loss(loss), extras


def detached(tree: Any) -> Any:
    """Detach every tensor in a nested container. Placeholders stay as they are."""
    return map_tensors(lambda t: t if isinstance(t, Placeholder) else t.detach(), tree)


def _refusing_double_backward(gradients: Gradients) -> contextlib.AbstractContextManager[None]:
    """Make `create_graph=True` in the loss function an error.

    Some parameters bypass autograd, so a second-order gradient would silently miss them.
    """
    run = getattr(torch.autograd, RUN_BACKWARD)

    def checked(outputs: Any, seeds: Any, retain: bool, create_graph: bool, *args: Any, **kwargs: Any) -> Any:
        if create_graph and not gradients.in_backward and not torch.compiler.is_compiling():
            raise UnsupportedError("the loss function takes gradients itself, with `create_graph`")
        return run(outputs, seeds, retain, create_graph, *args, **kwargs)

    return replaced(torch.autograd, RUN_BACKWARD, checked)


@contextlib.contextmanager
def _stashed_gradients(params: list[Tensor]) -> Iterator[list[Tensor]]:
    """Clear each `.grad` for the context, and restore it afterwards. Yields the parameters so cleared.

    A parameter with a post-accumulate hook keeps an existing `.grad`, because the hook must see the total.
    """
    earlier = {p: p.grad for p in params if p.grad is None or not post_accumulate_hooks(p)}
    for param in earlier:
        param.grad = None
    try:
        yield list(earlier)
    finally:
        for param, gradient in earlier.items():
            param.grad = gradient
