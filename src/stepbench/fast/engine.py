"""Computing the gradients of one batch, with exactly one call of the user's loss function.

Usually the call is *deferred*: the function runs on placeholder tensors while its torch calls are recorded on
a tape, and `TapeRunner` then runs the tape, as a CUDA graph if it can. Where deferring would gain nothing,
the function runs on real tensors.
"""

import contextlib
import copy
import gc
from collections.abc import Callable, Collection, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from stepbench.base.errors import UnsupportedError
from stepbench.compat import flags
from stepbench.compat.autograd_graph import accumulator_is_held, gradient_hooks, post_accumulate_hooks
from stepbench.fast import failure_reason
from stepbench.fast.compiler.regions import Outside
from stepbench.fast.cudagraph.tape_runner import TapeRunner
from stepbench.fast.forward_backward import Finish, ForwardBackward, Outcome, detached, split_loss
from stepbench.fast.recording.deferral import Deferral, Deferred
from stepbench.fast.recording.placeholder import WORKAROUND, Placeholder
from stepbench.fast.techniques import CHANGE_AUTOGRAD, Techniques, requiring
from stepbench.fast.techniques.technique import Requires
from stepbench.fast.unpadding.planner import Planner
from stepbench.fast.unpadding.ragged import MASK, per_token_tensors
from stepbench.introspection.trees import map_tensors, tensors_in
from stepbench.meters.clock import Mark
from stepbench.runtime.batches import needs_upload

_UNDEFERRED_CALLS = 100  # calls that are not deferred, after one that got neither a graph nor compiled blocks
_NO_TAPE = "the model's Python has to run on real tensors"


class Engine:
    """Chooses, for each batch, between deferring the loss function and running it directly."""

    def __init__(self, techniques: Techniques) -> None:
        self._config, self._device, self._techniques = techniques.config, techniques.config.device, techniques
        self.fwd_bwd = ForwardBackward(techniques)
        self._tapes = TapeRunner(self.fwd_bwd, self._before_pass, self._before_capture)
        self.drop_graphs = self._tapes.drop_graphs
        self._planner = Planner(techniques, self._tapes.tree, self.drop_graphs)
        self._first_shapes: list[torch.Size] | None = None
        self._shapes: list[torch.Size] = []
        self._undeferred_until = 0  # the number of the last call that is not to be deferred

    @property
    def settled(self) -> bool:
        """Whether more calls with the batches so far would have nothing left to record or capture."""
        return self._tapes.tree.is_settled and self._planner.settled

    def run(self, batch: Any, autocast: torch.dtype | None, mark: Mark) -> Outcome:
        """Run the forward and backward pass on one batch. The loss function is called exactly once."""
        self._tapes.begin_call()
        self._shapes = [tensor.shape for tensor in tensors_in(batch)]

        def forward(batch: Any) -> tuple[Tensor, Any]:
            # The loss function may pop its labels from a dict that the caller will pass again.
            given = copy.copy(batch) if isinstance(batch, MutableMapping) else batch
            with torch.enable_grad(), flags.autocast(self._device.type, autocast):
                returned = self._config.loss_fn(self._config.model, given)
            for key, value in given.items() if given is not batch else ():
                if value is not batch.get(key):
                    batch[key] = value
            return split_loss(returned)

        self._techniques.mark_unused("unpad", _NO_TAPE)
        if not self._may_defer():
            self._before_pass()
            with self._suggesting_workaround():
                outcome = self.fwd_bwd.run(lambda: forward(self._on_device(batch)), mark=mark)
        else:
            outcome = self._run_deferred(forward, batch, mark)
        for name, reason in outcome.unused.items():
            self._techniques.mark_unused(name, reason)
        return outcome

    def _may_defer(self) -> bool:
        """Whether to record this call on a tape.

        That is useful even without graphs: if a technique fails, a tape can run again, and the user's Python
        cannot. Under FSDP, a rank that ran anything again would wait alone in a collective.
        """
        if self._config.sharding:
            return False
        if self._tapes.keeps_changing or self._tapes.calls <= self._undeferred_until:
            return False
        if flags.Modes.now(self._device).saved_tensor_hooks or torch.is_anomaly_enabled():
            self._techniques.mark_unused("graph", "anomaly detection or a saved-tensor hook is on")
            return False
        return any(name in self._techniques for name in ("graph", "unpad", *CHANGE_AUTOGRAD))

    def _run_deferred(self, forward: Callable[[Any], tuple[Tensor, Any]], batch: Any, mark: Mark) -> Outcome:
        """Record the loss function and run its tape. If it needs a real value midway, it goes on eagerly."""
        opened: list[Finish] = []
        per_token = per_token_tensors(batch) if "unpad" in self._techniques else {}

        def materialize(deferred: Deferred, reason: str, disables: Collection[str], outside: Outside) -> Any:
            for name in ("graph", "unpad"):
                self._techniques.mark_unused(name, reason)
            self._techniques.disable(disables, reason)
            # The model has set something up in its first call. The next would compile again, without padding.
            if not self._tapes.tree.is_settled and MASK in per_token and not per_token[MASK].all():
                self._techniques.mark_unused("compile", reason)
                stack.enter_context(self._techniques.suspended(["compile"]))
            values, finish = self._tapes.open_pass(deferred, stack, outside)
            opened.append(finish)
            return values

        deferral = Deferral(self._tapes.tree, self._device, materialize, per_token.values())
        with contextlib.ExitStack() as stack:
            stack.callback(deferral.slots.abandon)
            with self._suggesting_workaround(lambda: bool(opened)):
                loss, extras = deferral.run(forward, batch)
                deferred = deferral.finish(loss)
                if deferred is None:
                    outcome = opened[0](loss, extras, mark)
            if deferred:
                slot: int = loss.tape_slot  # type: ignore[attr-defined]
                if "unpad" in self._techniques:
                    deferred, self.fwd_bwd.packing = self._planner.plan(deferred, per_token)
                    stack.callback(setattr, self.fwd_bwd, "packing", None)
                outcome = self._tapes.run(deferred, slot, mark)
                deferral.slots.fill({**outcome.extras, slot: outcome.loss})
                outcome.loss, outcome.extras = loss, detached(extras)
        self._tapes.end_call()
        self._note_unguarded(deferral.unguarded, outcome)
        return outcome

    def _note_unguarded(self, modules: dict[nn.Module, str], outcome: Outcome) -> None:
        """Handle compiled blocks that had no guard, given as `modules` with the reason for each.

        The Python of such a block ran, so its operators are on the tape one by one and are not compiled. That
        is worth it only if the tape became a graph. Otherwise the next calls are not deferred.
        """
        regions = self.fwd_bwd.compiled_modules if modules and "compile" in self._techniques else ()
        if reasons := [modules[module] for module in regions if module in modules]:
            if len(reasons) == len(regions):
                why = f"{reasons[0]}, so its Python runs in every call"
                outcome.unused = outcome.unused | {"compile": why}
            if not outcome.replayed:
                self._undeferred_until, self._tapes.tree.is_settled = (
                    self._tapes.calls + _UNDEFERRED_CALLS,
                    False,
                )

    @contextlib.contextmanager
    def _suggesting_workaround(self, applies: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Add the `without=` workaround to errors that a technique may have caused.

        It is for the parts of a step that cannot be run a second time without that technique.
        """
        try:
            yield
        except Exception as error:
            if applies() and any(name in self._techniques for name in CHANGE_AUTOGRAD):
                if type(error) is UnsupportedError and WORKAROUND not in str(error):
                    raise UnsupportedError(f"{error}. {WORKAROUND}") from error
                if failure_reason.arose_in_backward(error):
                    error.add_note(f"A plain loop may not have this error. {WORKAROUND}")
            raise

    def _on_device(self, batch: Any) -> Any:
        """Move the batch to the device, unless only a part of it is on the CPU."""
        if not needs_upload(tensors_in(batch), self._device):
            return batch
        return map_tensors(lambda tensor: tensor.to(self._device), batch)

    def _before_pass(self) -> None:
        """Catch up with changes to the batch shapes, the model and its parameters. A replay skips this."""
        self._note_shapes()
        self.fwd_bwd.follow_structure()
        self._disable_for_params()

    def _before_capture(self, leaves: Collection[Tensor]) -> None:
        """Free dead autograd graphs and CUDA graphs. The first would break a capture, and both hold memory.

        A full collection takes as long as the capture, so a further bucket gets one only if it may need it.
        """
        gc.collect(1)
        if not self._tapes.has_graphs or any(map(accumulator_is_held, leaves)):
            gc.collect()

    def _note_shapes(self) -> None:
        self._first_shapes = self._first_shapes or self._shapes
        self.fwd_bwd.shapes_vary |= self._shapes != self._first_shapes

    def _disable_for_params(self) -> None:
        """Disable the techniques that would bypass something that acts on the parameters' gradients."""
        params, distributed = self._config.trainable(), torch.distributed
        if not self._config.replicas and distributed.is_available() and distributed.is_initialized():
            unmet, why = Requires.PLAIN_PARAMS, "torch.distributed is on, so other ranks may use gradients"
        elif any(type(param) not in (Tensor, nn.Parameter, Placeholder) for param in params):
            unmet, why = Requires.PLAIN_PARAMS, "a parameter is a tensor subclass"
        elif any(gradient_hooks(param) or post_accumulate_hooks(param) for param in params):
            unmet, why = Requires.NO_GRAD_HOOKS, "a parameter has a gradient hook"
        else:
            return
        if "graph" in self._techniques:  # only once, because it waits for the GPU
            self.drop_graphs()
        self._techniques.disable(requiring(unmet), why)
