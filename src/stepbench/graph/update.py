"""Adam, AdamW and SGD as torch's fused operators, on the user's own optimizer state.

Their own `step` would bake the hyperparameters in, and make its state inside the trace.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from stepbench.axes.optimizer import weights_of
from stepbench.core.errors import UnsupportedError
from stepbench.fast.adam import step_hooks, step_is_replaced
from stepbench.fast.patching import replaced
from stepbench.graph import operators
from stepbench.graph.averaging import Averaging
from stepbench.graph.layouts import dense_strides
from stepbench.graph.program import Value, make_op, strides
from stepbench.graph.recorder import Recorder

aten = torch.ops.aten
MODULE = "(optimizer)"

_CLASSES = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
_SWITCHES = ("amsgrad", "maximize", "nesterov", "decoupled_weight_decay", "momentum", "dampening")


def require_traceable(optimizer: torch.optim.Optimizer) -> None:
    if type(optimizer) not in _CLASSES:
        why = f"it is {type(optimizer).__name__}, and only torch's Adam, AdamW and SGD can be"
    elif step_is_replaced(optimizer):
        why = "its step has been replaced or compiled"
    elif any(step_hooks(optimizer)):
        why = "it has hooks"
    elif any(group["differentiable"] for group in optimizer.param_groups):
        why = "it is differentiable"
    elif len(set(weights_of(optimizer))) < len(weights_of(optimizer)):
        why = "it holds a weight twice"
    else:
        return
    raise UnsupportedError(f"the optimizer cannot be traced: {why}.")


def structure(optimizer: torch.optim.Optimizer, names: set[str]) -> dict[str, object]:
    """What the operators take for granted, and the groups' values that the user's code may read by name."""
    groups = optimizer.param_groups
    readable = names - {"params", "lr"} if "param_groups" in names else set()
    read = [(key, value) for group in groups for key, value in group.items() if key in readable]
    read = [(key, id(value) if isinstance(value, Tensor) else repr(value)) for key, value in read]
    parts: dict[str, object] = {
        "list of weights": [list(map(id, group["params"])) for group in groups],
        **{f"use of {key}": [bool(group.get(key)) for group in groups] for key in _SWITCHES},
        "use of hooks": any(step_hooks(optimizer)),
        "set-up": read,
    }
    return {f"the optimizer's {name}": value for name, value in parts.items()}


class Update:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        recorder: Recorder,
        names: dict[Tensor, str],
        averaging: Averaging | None,
    ) -> None:
        self._optimizer, self._recorder, self._names = optimizer, recorder, names
        self._device, self._averaging = recorder.program.device, averaging
        self._rates = [self._add_rate(number) for number in range(len(optimizer.param_groups))]
        self._numbers: dict[tuple[int, str], Value] = {}
        self._state: dict[tuple[Tensor, str], Value] = {}
        self.steps = 0
        self.weights: set[Tensor] = set()  # those that are updated

    def unmade_bytes(self) -> int:
        """Of the state that the first call will make."""
        state = self._optimizer.state
        return sum(v.storage.size for (w, key), v in self._state.items() if state.get(w, {}).get(key) is None)

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """A step that reads a learning rate gets the graph's input too."""
        groups = self._optimizer.param_groups
        saved = [dict(group) for group in groups]
        for group, rate in zip(groups, self._rates, strict=True):
            group["lr"] = rate.example
        expected = [dict(group) for group in groups]
        try:
            with (
                replaced(self._optimizer, "step", self._step),
                replaced(self._optimizer, "_step_supports_amp_scaling", True),
            ):
                yield
            rates = {rate.storage for rate in self._rates}
            if not rates.isdisjoint(self._recorder.program.written_storages()) or any(
                group[key] is not value
                for group, values in zip(groups, expected, strict=True)
                for key, value in values.items()
            ):
                raise scheduling()
        finally:
            for group, values in zip(groups, saved, strict=False):
                group.update(values)

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self.steps += 1
        recorder, optimizer = self._recorder, self._optimizer
        if self._averaging:
            self._averaging.before_update(weights_of(optimizer))
        with recorder.aside():
            scaling = {
                key: recorder.value_of(tensor)
                for key in ("grad_scale", "found_inf")
                if (tensor := getattr(optimizer, key, None)) is not None
            }
            for number, group in enumerate(optimizer.param_groups):
                if weights := [weight for weight in group["params"] if weight.grad is not None]:
                    add = self._sgd if isinstance(optimizer, torch.optim.SGD) else self._adam
                    add(number, group, weights, scaling)
        return loss

    def _adam(self, number: int, group: dict[str, Any], weights: list[Tensor], scaling: Any) -> None:
        func = aten._fused_adamw_ if group["decoupled_weight_decay"] else aten._fused_adam_
        options = {key: self._number(number, key) for key in ("beta1", "beta2", "weight_decay", "eps")}
        options |= {key: bool(group[key]) for key in ("amsgrad", "maximize")}  # type: ignore[misc]
        counters = [self._state_of(weight, "step") for weight in weights]
        self._append(aten._foreach_add_.Scalar, (counters, 1), {}, counters)
        for weight, counter in zip(weights, counters, strict=True):
            state = [[self._state_of(weight, key)] for key in ("exp_avg", "exp_avg_sq")]
            state.append([self._state_of(weight, "max_exp_avg_sq")] if group["amsgrad"] else [])
            self._fused(func, number, weight, state, ([counter],), options | scaling)
        if "found_inf" in scaling:  # a skipped update is not counted
            skipped = [scaling["found_inf"]] * len(counters)
            self._append(aten._foreach_sub_.List, (counters, skipped), {}, counters)

    def _sgd(self, number: int, group: dict[str, Any], weights: list[Tensor], scaling: Any) -> None:
        options: dict[str, Any] = {
            k: self._number(number, k) for k in ("weight_decay", "momentum", "dampening")
        }
        options |= {key: bool(group[key]) for key in ("nesterov", "maximize")}
        options["is_first_step"] = False  # without dampening, a buffer of zeros gives the same
        if group["momentum"] and group["dampening"]:
            if scaling or self.steps > 1:
                self._recorder.refuse("uses SGD's dampening with a loss scaler, or in two updates.")
            first = functools.partial(self._is_first_step, weights)
            options["is_first_step"] = self._recorder.add_input(
                "first_step", "hyperparameter", first(), first
            )
        for weight in weights:
            state = [[self._state_of(weight, "momentum_buffer")] if group["momentum"] else []]
            self._fused(aten._fused_sgd_, number, weight, state, (), options | scaling)

    def _is_first_step(self, weights: list[Tensor]) -> bool:
        fresh = {self._optimizer.state.get(weight, {}).get("momentum_buffer") is None for weight in weights}
        if len(fresh) > 1:
            raise UnsupportedError(
                "with SGD's dampening, all of a group's weights must have a buffer, or none."
            )
        return fresh.pop()

    def _fused(
        self, func: Any, number: int, weight: Tensor, state: list[list[Value]], rest: Any, options: Any
    ) -> None:
        """One for each weight, so that each can move. They are joined again later."""
        assert weight.grad is not None
        own, gradient = self._recorder.value_of(weight), self._recorder.value_of(weight.grad)
        order = dense_strides(weight)
        if not weight.is_floating_point() or order != strides(weight) or weight.grad.dtype != weight.dtype:
            self._recorder.refuse(f"updates {self._name(weight)}, whose type or layout is unusual.")
        if strides(weight.grad) != order:  # the kernel walks memory, and ignores strides
            with self._recorder:
                gradient = self._recorder.value_of(torch.empty_like(weight).copy_(weight.grad))
        if len(order) > 1 and self._device.type == "cpu" and not self._recorder.layouts.all_confirmed:
            self._append(
                operators.require_strides, (gradient, order), {}, []
            )  # CUDA's kernel checks them itself
        self.weights.add(weight)
        targets = [own, *(value for part in state for value in part)]
        self._append(
            func.tensor_lr,
            ([own], [gradient], *state, *rest),
            {"lr": self._rates[number], **options},
            targets + [gradient] * ("grad_scale" in options),
        )

    def _append(self, func: Any, args: Any, kwargs: dict[str, Any], targets: list[Value]) -> None:
        op = make_op(func, args, kwargs, targets, phase="optimizer", module=MODULE, role="update")
        self._recorder.append(op)

    def _name(self, weight: Tensor) -> str:
        return self._names.get(weight, "held")

    def _add_rate(self, number: int) -> Value:
        dtype = torch.float32 if self._device.type == "cuda" else torch.float64
        tensor = torch.zeros((), dtype=dtype, device=self._device)

        def fetch() -> Tensor:
            rate = self._optimizer.param_groups[number]["lr"]
            return tensor.copy_(rate.detach().reshape(())) if isinstance(rate, Tensor) else tensor.fill_(rate)

        return self._recorder.add_real(f"lr_{number}", "hyperparameter", tensor, fetch)

    def _number(self, number: int, key: str) -> Value:
        def fetch() -> float:
            group = self._optimizer.param_groups[number]
            return float(group["betas"][key == "beta2"] if key.startswith("beta") else group[key])

        if (number, key) not in self._numbers:
            self._numbers[number, key] = self._recorder.add_input(
                f"{key}_{number}", "hyperparameter", fetch(), fetch
            )
        return self._numbers[number, key]

    def _state_of(self, weight: Tensor, key: str) -> Value:
        if (weight, key) not in self._state:
            name, fetch = f"{self._name(weight)}.{key}", functools.partial(self._fetch_state, weight, key)
            like = torch.empty((), dtype=torch.float32, device="meta") if key == "step" else weight
            example = self._recorder.blank(like)
            self._state[weight, key] = self._recorder.add_input(name, "optimizer_state", example, fetch)
            if (held := self._optimizer.state.get(weight, {}).get(key)) is not None:
                self._recorder.stand_for(held, self._state[weight, key])
        return self._state[weight, key]

    def _fetch_state(self, weight: Tensor, key: str) -> Tensor:
        """Loading a checkpoint replaces the state. Counters move to the device, as with fused=True."""
        state = self._optimizer.state[weight]
        held: Tensor | None = state.get(key)
        if key == "step":
            if held is None or held.device != self._device or held.dtype != torch.float32:
                held = state[key] = torch.tensor(float(held or 0), dtype=torch.float32, device=self._device)
        elif held is None:
            held = state[key] = torch.zeros_like(weight)
        elif held.shape != weight.shape:
            raise UnsupportedError(
                f"the optimizer's {key} for {self._name(weight)} has another shape than it."
            )
        elif (held.stride(), held.dtype, held.device) != (weight.stride(), weight.dtype, weight.device):
            held = state[key] = torch.empty_like(weight).copy_(held)
        return held


def scheduling() -> UnsupportedError:
    return UnsupportedError(
        "the step cannot be traced: it sets the optimizer's hyperparameters, as scheduler.step() does. "
        "Do that between the calls."
    )
