"""torch's Adam and AdamW inside a CUDA graph, on the user's own optimizer state.

torch's fused kernel would have the betas baked into the graph, and needs gradients of the weights' type.
"""

import math
from collections.abc import Collection, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import optimizer as optimizer_module

from stepbench.axes.optimizer import weights_of
from stepbench.fast.gradients import ByWeight
from stepbench.fast.products import ACCESS_BYTES, Factors

_CLASSES = (torch.optim.Adam, torch.optim.AdamW)
_SWITCHES = ("amsgrad", "maximize", "differentiable")
_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_AVERAGES = ("exp_avg", "exp_avg_sq")

_Sources = dict[Tensor, tuple[Tensor, tuple[int, ...]]]  # a gradient or its left factor, and the line's end


def obstacle(optimizer: torch.optim.Optimizer, weights: Iterable[Tensor]) -> str | None:
    if type(optimizer) not in _CLASSES:
        return f"{type(optimizer).__name__} is not torch's Adam or AdamW, so it runs itself"
    if step_is_replaced(optimizer):
        return "the optimizer's step has been replaced, so it runs itself"
    if any(step_hooks(optimizer)):
        return "the optimizer has hooks, so it runs itself"
    for group in optimizer.param_groups:
        if switches := [key for key in _SWITCHES if group[key]]:
            return f"the optimizer runs itself, for its {switches[0]}"
        if any(isinstance(beta, Tensor) for beta in group["betas"]):
            return "the optimizer runs itself, for its betas that are tensors"
    if len({bool(group["fused"] or group["capturable"]) for group in optimizer.param_groups}) > 1:
        return "the optimizer's groups differ in where they count their steps"
    for weight in weights:
        averages = [optimizer.state[weight][key] for key in _AVERAGES if optimizer.state.get(weight)]
        if (
            weight.dtype not in _TYPES
            or not _is_dense(weight)
            or not all(_alike(weight, a) for a in averages)
        ):
            return "a weight or its state has an unusual type or layout, so the optimizer runs itself"
    return None


def step_is_replaced(optimizer: torch.optim.Optimizer) -> bool:
    """By anything but a scheduler's wrapper."""
    own = vars(optimizer).get("step")
    return bool(own) and (not hasattr(own, "_wrapped_by_lr_sched") or hasattr(own, "get_compiler_config"))


def step_hooks(optimizer: torch.optim.Optimizer) -> list[dict[int, Any]]:
    return [
        optimizer._optimizer_step_pre_hooks,
        optimizer._optimizer_step_post_hooks,
        optimizer_module._global_optimizer_pre_hooks,
        optimizer_module._global_optimizer_post_hooks,
    ]


def baked_in(optimizer: torch.optim.Optimizer, with_update: bool) -> list[object]:
    """What a graph takes for granted about an optimizer. Loading a checkpoint replaces its state."""
    found: list[object] = [*weights_of(optimizer)]
    if with_update and type(optimizer) in _CLASSES:
        states = [optimizer.state.get(weight) for weight in found]  # type: ignore[call-overload]
        found += [state.get(key) for state in states if state for key in _AVERAGES]
        found += [group[key] for group in optimizer.param_groups for key in _SWITCHES]
        found += [len(group["params"]) for group in optimizer.param_groups]
        found += [id(vars(optimizer).get("step")), any(step_hooks(optimizer))]
    return found


def _is_dense(weight: Tensor) -> bool:
    dense = weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)
    return dense and weight.data_ptr() % ACCESS_BYTES == 0


def _same_order(weight: Tensor, other: Tensor) -> bool:
    strides = zip(weight.shape, weight.stride(), other.stride(), strict=True)
    return other.data_ptr() % ACCESS_BYTES == 0 and all(one == two or size == 1 for size, one, two in strides)


def _alike(weight: Tensor, state: Tensor) -> bool:
    same = (state.shape, state.dtype, state.device) == (weight.shape, weight.dtype, weight.device)
    return same and _same_order(weight, state)


class _Kernel(Protocol):
    def blocks_of(self, weight: Tensor, /) -> int: ...

    def launch(
        self, tables: tuple[Tensor, ...], blocks: range, weight: torch.dtype, source: torch.dtype, /
    ) -> None: ...


class GraphedAdam:
    """The update of one graph: `launch` during the capture, `upload` after it, `advance` before a replay."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        kinds: dict[Tensor, torch.dtype],
        fused: Collection[Tensor] = (),
    ) -> None:
        """`kinds` has the type of each gradient. Those of `fused` may come as their factors."""
        from stepbench.fast.kernels import adam, product_adam

        self._plain, self._fused, self._optimizer = adam, product_adam.tiling_for(fused), optimizer
        groups = {w: number for number, group in enumerate(optimizer.param_groups) for w in group["params"]}
        self._places = {weight: (position, groups[weight]) for position, weight in enumerate(kinds)}
        for weight in kinds:
            self._make_state(weight, groups[weight])
        self._lines: list[adam.Line] = []
        self._blocks = 0

        # Made before the capture, so that they lie outside the memory that graphs share.
        like = next(iter(kinds))
        blocks = sum(map(adam.blocks_of, kinds)) + sum(map(self._fused.blocks_of, fused))
        self._table = like.new_zeros((len(kinds), len(adam.Line._fields)), dtype=torch.int64)
        self._owners = like.new_zeros(blocks, dtype=torch.int32)
        self._groups = like.new_zeros((len(optimizer.param_groups), 8), dtype=torch.float64)
        self._steps = like.new_zeros(len(kinds), dtype=torch.float32)
        self._one = like.new_ones((), dtype=torch.float32)
        for kernel, weights in ((adam, kinds), (self._fused, fused)):
            for types in {(weight.dtype, kinds[weight]) for weight in weights}:
                kernel.launch(self._tables(self._one), range(0), *types)  # compiles it

    def _make_state(self, weight: Tensor, number: int) -> None:
        """As torch does in a first step."""
        state: dict[str, Tensor] = self._optimizer.state[weight]
        if not state:
            group = self._optimizer.param_groups[number]
            device = weight.device if group["fused"] or group["capturable"] else "cpu"
            state["step"] = torch.zeros((), dtype=torch.float32, device=device)
            state.update({key: torch.zeros_like(weight) for key in _AVERAGES})

    def _tables(self, scale: Tensor) -> tuple[Tensor, ...]:
        return self._table, self._owners, self._groups, self._steps, scale

    def launch(self, gradients: ByWeight, scale: Tensor | None = None) -> None:
        sources: _Sources = {}
        for weight, gradient in gradients.items():
            if not _same_order(weight, gradient):
                gradient = torch.empty_like(weight, dtype=gradient.dtype).copy_(gradient)
            sources[weight] = gradient, ()
        self._launch(self._plain, sources, self._one if scale is None else scale)

    def launch_products(self, factors: dict[Tensor, Factors]) -> None:
        sources: _Sources = {
            weight: (left, (right.data_ptr(), *right.shape, left.stride(0), right.stride(0)))
            for weight, (left, right) in factors.items()
        }
        self._launch(self._fused, sources, self._one)

    def _launch(self, kernel: _Kernel, sources: _Sources, scale: Tensor) -> None:
        by_types: dict[tuple[torch.dtype, torch.dtype], list[Tensor]] = {}
        for weight, (source, _) in sources.items():
            by_types.setdefault((weight.dtype, source.dtype), []).append(weight)
        for types, weights in by_types.items():
            first = self._blocks
            for weight in weights:
                source, rest = sources[weight]
                tensors = (weight, *(self._optimizer.state[weight][key] for key in _AVERAGES), source)
                line = (*map(Tensor.data_ptr, tensors), weight.numel(), self._blocks, *self._places[weight])
                self._lines.append(self._plain.Line(*line, *rest))
                self._blocks += kernel.blocks_of(weight)
            kernel.launch(self._tables(scale), range(first, self._blocks), *types)
        # If the backward pass still needs one of these weights, autograd now refuses.
        torch.autograd.graph.increment_version(list(sources))

    def clip_and_launch(self, gradients: ByWeight, max_grad_norm: float | None) -> Tensor | None:
        norm, factor = (None, None) if max_grad_norm is None else _clipping(gradients, max_grad_norm)
        self.launch(gradients, factor)
        return norm

    def upload(self) -> None:
        """The gradients' addresses are known only now, and nothing has run yet."""
        self._table.copy_(torch.tensor(self._lines, device="cpu"))
        starts = torch.tensor([*(line.first_block for line in self._lines), self._blocks], device="cpu")
        self._owners[: self._blocks] = torch.repeat_interleave(starts.diff().int())

    def advance(self) -> None:
        """Count a step, and send the hyperparameters as a scheduler may have left them."""
        counters = [self._optimizer.state[weight]["step"] for weight in self._places]
        torch._foreach_add_(counters, 1)
        _send(torch.stack(counters), self._steps)
        groups = self._optimizer.param_groups
        _send(
            torch.tensor(list(map(_hyperparameters, groups)), dtype=torch.float64, device="cpu"), self._groups
        )
        for number, group in enumerate(groups):
            if isinstance(group["lr"], Tensor):
                _send(group["lr"].detach().reshape(()), self._groups[number, 0])
        torch.autograd.graph.increment_version(list(self._places))
        vars(self._optimizer)["_opt_called"] = True  # or a scheduler warns that it ran first


def _hyperparameters(group: dict[str, Any]) -> list[float]:
    rate = 0.0 if isinstance(group["lr"], Tensor) else group["lr"]
    logarithms = [math.log(beta) if beta else -math.inf for beta in group["betas"]]
    decay = (0.0, group["weight_decay"]) if group["decoupled_weight_decay"] else (group["weight_decay"], 0.0)
    return [rate, *group["betas"], *logarithms, group["eps"], *decay]


def _send(source: Tensor, target: Tensor) -> None:
    """Without waiting for the GPU."""
    if target.is_cuda and not source.is_cuda:
        source = source.to(target.dtype).pin_memory()
    target.copy_(source, non_blocking=True)


def _clipping(gradients: ByWeight, limit: float) -> tuple[Tensor, Tensor]:
    """The norm, and the factor that `clip_grad_norm_` would apply."""
    norms: list[Tensor] = []
    for dtype in _TYPES:
        if alike := [gradient for gradient in gradients.values() if gradient.dtype == dtype]:
            norms += torch._foreach_norm(alike, 2, dtype=torch.float32)
    norm = torch.linalg.vector_norm(torch.stack(norms))
    return norm, (limit / (norm + 1e-6)).clamp(max=1.0)
