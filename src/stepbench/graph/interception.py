"""What a step does that the dispatcher does not see, caught for as long as it is traced."""

import contextlib
import copy
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils import _foreach_utils

from stepbench.fast.patching import replaced
from stepbench.graph import operators, update
from stepbench.graph.averaging import Averaging
from stepbench.graph.guards import is_constant
from stepbench.graph.recorder import Recorder

_BACKWARDS = (Tensor.backward, torch.autograd.backward)
_PAST_THE_DISPATCHER = (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)


class Interception(TorchFunctionMode):
    def __init__(self, recorder: Recorder, averaging: Averaging | None) -> None:
        super().__init__()
        self._recorder, self._averaging = recorder, averaging
        self.backwards = 0
        self.cleared_first = False  # the gradients, before the first backward pass
        self.scalers: dict[torch.amp.GradScaler, dict[int, Any]] = {}  # with their own notes on optimizers

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.tolist:
            return self._recorder.answer(func, args, {})
        if func in _PAST_THE_DISPATCHER:
            self._recorder.refuse("hands a tensor to NumPy or another library.")
        if func is Tensor.data_ptr and isinstance(args[0], FakeTensor):
            self._recorder.refuse(
                "takes a tensor's address, as a bare Triton kernel does. Use a custom operator."
            )
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            with self._recorder.aside():
                old, new = (self._recorder.value_of(tensor).storage for tensor in args)
            return None if old is new else self._recorder.refuse("replaces `.data`. Use copy_().")
        if func == Tensor.grad.__set__ and args[1] is None:  # type: ignore[union-attr]
            self.cleared_first |= not self.backwards
        if self._averaging and func == Tensor.grad.__get__:  # type: ignore[union-attr]
            self._averaging.settle()
        result = func(*args, **(kwargs or {}))
        if func in _BACKWARDS:
            self.backwards += 1
            self._note_gradients()
            if self._averaging:
                self._averaging.after_backward()
        return result

    def _note_gradients(self) -> None:
        recorder = self._recorder
        with recorder.aside():
            found = [leaf.grad for leaf in recorder.leaves if leaf.grad is not None]
            recorder.program.gradients.update(recorder.value_of(one).storage for one in found)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for owner, name, stand_in in self._stand_ins():
                stack.enter_context(mock.patch.object(owner, name, stand_in))
            stack.enter_context(register_optimizer_step_pre_hook(self._refuse_other_optimizer))
            if masks := sys.modules.get("transformers.masking_utils"):
                stack.enter_context(replaced(masks, "is_tracing", self._may_vary))
            yield

    def _refuse_other_optimizer(self, *_: Any) -> None:
        self._recorder.refuse("steps another optimizer than the one that was given.")

    def _may_vary(self, tensor: Tensor | None = None) -> bool:
        """transformers builds every mask for fake tensors, even where positions alone prove it idle."""
        with self._recorder.aside():
            return tensor is not None and not is_constant(
                self._recorder.program, self._recorder.value_of(tensor)
            )

    def _stand_ins(self) -> Iterator[tuple[object, str, Any]]:
        # Checkpointing saves and restores the random state, so the graph must too.
        cpu, device = torch.device("cpu"), self._recorder.program.device
        for owner in (torch, torch.random):
            yield owner, "get_rng_state", lambda: operators.random_state(cpu)
            yield owner, "set_rng_state", lambda state: operators.set_random_state(state, cpu)
        if device.type == "cuda":
            yield torch.cuda, "get_rng_state", lambda *_, **__: operators.random_state(device)
            yield (
                torch.cuda,
                "set_rng_state",
                lambda state, *_, **__: operators.set_random_state(state, device),
            )

        for cls in (nn.Module, torch.optim.Optimizer):
            yield cls, "zero_grad", self._clearing(cls.zero_grad)
        # Or clipping would take one tensor at a time, which it does not in eager.
        yield (
            _foreach_utils,
            "_foreach_supported_types",
            [*_foreach_utils._foreach_supported_types, FakeTensor],
        )
        yield torch.distributions.Distribution, "_validate_args", False  # it reads values
        yield torch.amp.GradScaler, "scale", self._scaling(torch.amp.GradScaler.scale)
        yield torch.optim.lr_scheduler.LRScheduler, "step", self._refuse_scheduler

    def _refuse_scheduler(self, *_: Any, **__: Any) -> None:
        raise update.scheduling()

    def _clearing(self, zero_grad: Any) -> Any:
        def stand_in(owner: Any, set_to_none: bool = True) -> None:
            self.cleared_first |= not self.backwards
            zero_grad(owner, set_to_none)

        return stand_in

    def _scaling(self, scale: Any) -> Any:
        def stand_in(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
            if scaler.is_enabled():
                if scaler not in self.scalers:
                    self.scalers[scaler] = notes = scaler._per_optimizer_states
                    scaler._per_optimizer_states = copy.copy(notes)
                    scaler._per_optimizer_states.clear()
                if scaler._scale is None:  # it must outlive the trace
                    with self._recorder.aside():
                        scaler._lazy_init_scale_growth_tracker(self._recorder.program.device)
            return scale(scaler, outputs)

        return stand_in
