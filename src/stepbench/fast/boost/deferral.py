"""Recording a script from its call of the model to its `backward`, which lie in different places."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stepbench.compat.function_mode import DisableTorchFunction
from stepbench.compat.modules import uncompiled
from stepbench.fast.boost.returned_caches import ReturnedCaches
from stepbench.fast.failure_reason import reason_for
from stepbench.fast.recording.call_tree import CallTree
from stepbench.fast.recording.deferral import Deferral, Materialize
from stepbench.fast.recording.interception import RUN
from stepbench.fast.recording.slots import Slots
from stepbench.fast.recording.tape import Call
from stepbench.fast.techniques import CHANGE_AUTOGRAD
from stepbench.fast.unpadding.ragged import per_token_tensors
from stepbench.introspection.source_lines import caller
from stepbench.introspection.structure import transformers_models
from stepbench.introspection.trees import tensors_in
from stepbench.runtime.patching import replaced_in_class

_MAX_CALLS = 5000  # on a tape. A script that never calls `backward` must not record without end


def named_arguments(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A model call's arguments by name, as a collator would give them. A dict among them is unpacked."""
    named = dict(kwargs)
    if args:
        is_wrapper = "base_model" in dict(module.named_children())  # peft's
        owner = next(iter(transformers_models(module) if is_wrapper else ()), module)
        named |= zip(list(inspect.signature(type(owner).forward).parameters)[1:], args, strict=False)
    for value in args:
        named |= value if isinstance(value, Mapping) else {}
    return named


class _ScriptSlots(Slots):
    """Slots for a batch that has no container: labels may reach the loss without entering the model."""

    def __init__(self, device: torch.device, arguments: Any, per_token: dict[str, Tensor]) -> None:
        super().__init__(device, per_token.values())
        self._in_batch = {id(tensor): tensor for tensor in tensors_in(arguments)}
        self._named = per_token
        self._batch_size = next((len(tensor) for tensor in self._in_batch.values() if tensor.ndim), None)

    def assign(self, tensor: Any) -> int:
        is_data = type(tensor) is Tensor and tensor.ndim and not tensor.requires_grad
        is_new = is_data and id(tensor) not in self._in_batch and self.find(tensor) is None
        if is_new and len(tensor) == self._batch_size and tensor.device == self._device:
            self._in_batch[id(tensor)] = tensor
            if tensor.shape[:2] == (self.rows, self.length):
                self._per_token.add(id(tensor))
                self._named[f"labels {len(self._named)}"] = tensor
        return super().assign(tensor)


class ScriptDeferral(Deferral):
    """A `Deferral` that is open from `start` to `stop`. A fault of ours in it only ends the recording."""

    def __init__(
        self,
        tree: CallTree,
        device: torch.device,
        materialize: Materialize,
        named: dict[str, Any],
        arguments: Any,
        reason_to_end: Callable[[Call], str | None],
    ) -> None:
        """`arguments` are those of the model's call, and `named` has them by name if `unpad` may use them.

        The tape is materialized after a module's call for which `reason_to_end` gives a reason.
        """
        super().__init__(tree, device, materialize, ())
        self.per_token = per_token_tensors(named)
        self.slots = _ScriptSlots(device, arguments, self.per_token)
        self.caches, self._reason_to_end, self.has_ended_early = ReturnedCaches(), reason_to_end, False
        self._open = contextlib.ExitStack()

    def start(self, on_backward: Callable[[Tensor], bool]) -> None:
        """Begin to record. `on_backward(loss)` gets a plain `loss.backward()`, and says if it has run it."""
        real_backward, thread = Tensor.backward, threading.get_ident()

        def backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            if threading.get_ident() != thread:
                real_backward(loss, *args, **kwargs)
                return
            try:
                given = (
                    inspect.signature(real_backward).bind(loss, *args, **kwargs).arguments if args else kwargs
                )
                options = [name for name, value in given.items() if value is not None and value is not False]
                if options := [name for name in options if name != "self"]:
                    needs_eager = CHANGE_AUTOGRAD if "create_graph" in options else ()
                    self.materialize(f"{caller()} passes `{options[0]}` to backward", needs_eager)
            finally:
                self.stop()
            if not on_backward(loss):
                real_backward(loss, *args, **kwargs)

        self._open.enter_context(self._interception.watching())
        self._open.enter_context(replaced_in_class(Tensor, "backward", backward))
        for cls in (
            torch.optim.Optimizer,
            nn.Module,
        ):  # the tape's gradients come later, so this need not wait
            self._open.enter_context(replaced_in_class(cls, "zero_grad", _unrecorded(cls.zero_grad)))

    def stop(self) -> None:
        """Stop recording, and remove all patches. The tape is still to be run."""
        self._open.close()
        self._end_recording()

    @property
    def modes_have_changed(self) -> bool:
        """Whether the script is now under another stream or mode than at the start. Ask it after `stop`."""
        return self._modes != self._modes.now(self._device)

    def on_function(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func in (torch.autograd.grad, torch.autograd.backward):
            needs_eager = CHANGE_AUTOGRAD if kwargs.get("create_graph") else ()
            return self.materialize(f"{caller()} calls `torch.autograd.{func.__name__}`", needs_eager)
        if len(self._calls) > _MAX_CALLS:
            return self.materialize(f"the script makes over {_MAX_CALLS} torch calls without a backward pass")
        return self._or_materialize(super().on_function, func, args, kwargs)

    def on_module(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if uncompiled(module) is not module:  # the module inside it is recorded
            return RUN
        result = self._or_materialize(super().on_module, module, args, kwargs)
        if result is not RUN:
            self.caches.note(self._calls[-1], result)
            if reason := self._reason_to_end(self._calls[-1]):
                self.has_ended_early = True
                self.materialize(reason)
        return result

    def on_autograd_function(self, cls: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self._or_materialize(super().on_autograd_function, cls, args, kwargs)

    def _or_materialize(self, handle: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return handle(*arguments)
        except Exception as error:  # if it is the script's own, the real call raises it again
            if self.is_materialized:
                raise
            reason = f"{caller()} could not be recorded: {reason_for(error)}"
        return self.materialize(reason)

    def empty_caches(self) -> bool:
        """Take the placeholders out of the key-value caches. False if the script needs some of them."""
        return self.caches.empty(self._calls) and self.caches.slots.isdisjoint(self.slots.wanted())

    def materialize(self, reason: str, disables: Collection[str] = ()) -> object:
        try:
            return super().materialize(reason, disables)
        finally:
            self.slots.abandon()


def _unrecorded(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with DisableTorchFunction():
            return method(*args, **kwargs)

    return call
