"""Logits that are computed only when something other than cross-entropy asks for them.

So the loss is recognised by what is done to the last layer's output, whoever wrote the model or the loss.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

from stepbench.core.errors import UnsupportedError
from stepbench.fast.cross_entropy import Options, linear_cross_entropy
from stepbench.fast.gradients import Gradients
from stepbench.fast.patching import replaced
from stepbench.workloads.trees import map_tensors

_DESCRIPTIVE = {"shape", "size", "dim", "ndim", "dtype", "numel", "is_floating_point", "__len__"}
_OWN = {"device", "is_cuda", "requires_grad"}
_RESHAPING = {"view", "reshape", "flatten", "contiguous"}
_POWERS = {"mul": 1, "__mul__": 1, "__rmul__": 1, "div": -1, "__truediv__": -1}


def find_head(modules: Sequence[nn.Module]) -> nn.Linear | None:
    """The widest layer, if it widens its input."""
    layers = [one for one in modules if type(one) is nn.Linear and one.out_features > one.in_features]
    widest = max(layers, key=lambda layer: layer.out_features, default=None)
    return widest if widest and "forward" not in vars(widest) else None


class Head:
    """One pass's use of the layer."""

    def __init__(self, layer: nn.Linear, gradients: Gradients | None) -> None:
        self.layer, self.gradients = layer, gradients
        self.fused = self.came_first = False
        self._families: list[weakref.ref[_Family]] = []
        self.needed_by: str | None = None  # what first asked for real logits

    def deferring(self, blocks_have_run: Callable[[], bool]) -> contextlib.AbstractContextManager[None]:
        """A layer before the blocks is no head, and they could not be compiled for lazy inputs."""

        def forward(input: Tensor) -> Tensor:
            self.came_first = not blocks_have_run()
            return nn.Linear.forward(self.layer, input) if self.came_first else self._forward(input)

        return replaced(self.layer, "forward", forward)

    def compute_kept(self) -> None:
        """Logits that outlive the forward pass would later be computed from updated weights."""
        for family in filter(None, [reference() for reference in self._families]):
            family.compute()

    def _forward(self, hidden: Tensor) -> Tensor:
        layer, kind, grad = self.layer, hidden.device.type, torch.is_grad_enabled()
        cast = torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if cast else layer.weight.dtype
        usual = hidden.ndim > 1 and hidden.numel() and hidden.shape[-1] == layer.in_features
        if not usual or layer.weight.dtype == torch.float64 or not (cast or hidden.dtype == dtype):
            return functional.linear(hidden, layer.weight, layer.bias)

        def compute() -> Tensor:
            with torch.set_grad_enabled(grad), torch.autocast(kind, dtype if cast else None, cast):
                return functional.linear(hidden, layer.weight, layer.bias)

        like = torch.empty((*hidden.shape[:-1], layer.out_features), dtype=dtype, device="meta")
        family = _Family(self, hidden, hidden._version)
        self._families.append(weakref.ref(family))
        return _Logits(family, hidden, like, Options(layer.out_features, dtype), compute)


@dataclasses.dataclass
class _Family:
    """One output of the layer, and all that was derived from it."""

    head: Head
    hidden: Tensor
    version: int
    members: list["weakref.ref[_Logits]"] = dataclasses.field(default_factory=list)
    computed: bool = False

    def require_unchanged(self) -> None:
        if self.hidden._version != self.version:
            raise UnsupportedError("the last layer's input is overwritten before the loss")

    def compute(self) -> None:
        """All at once and in order, since the next operation may write into one that others copy."""
        if not self.computed:
            self.require_unchanged()
            self.computed = True
            for member in [reference() for reference in self.members]:
                if member is not None:
                    member.value = member.compute()


def _escaped(*_: object) -> NoReturn:
    raise UnsupportedError("the logits go to code that needs real ones")


class _Logits(Tensor):
    value: Tensor

    @staticmethod
    def __new__(cls, family: _Family, hidden: Tensor, like: Tensor, *_: object) -> "_Logits":
        trained = hidden.requires_grad or any(p.requires_grad for p in family.head.layer.parameters())
        return Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            dtype=like.dtype,
            device=hidden.device,
            requires_grad=trained and torch.is_grad_enabled(),
        )

    def __init__(
        self, family: _Family, hidden: Tensor, like: Tensor, options: Options, compute: Callable[[], Tensor]
    ) -> None:
        self.family, self.hidden, self.like, self.options, self.compute = (
            family,
            hidden,
            like,
            options,
            compute,
        )
        family.members.append(weakref.ref(self))
        with torch._C.DisableTorchFunctionSubclass():
            if self.requires_grad:  # a custom autograd function would send its gradient here
                self.register_hook(_escaped)

    __torch_dispatch__: Any = classmethod(_escaped)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if args and isinstance(first := args[0], _Logits) and not first.family.computed:
            if name in _DESCRIPTIVE:
                return func(first.like, *args[1:], **kwargs)
            if name in _OWN:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args)
            if first.requires_grad == torch.is_grad_enabled():
                is_loss = func is functional.cross_entropy
                found = (
                    first._loss(*args[1:], **kwargs) if is_loss else first._derive(name, func, args, kwargs)
                )
                if found is not None:
                    return found
        args, kwargs = with_real_logits((tuple(args), kwargs), name)
        return func(*args, **kwargs)

    def _derive(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """Carry the operation over to the layer's input or to the options, where that is exact."""
        hidden, like, options, rest = self.hidden, self.like, self.options, tuple(args[1:])
        if kwargs:
            return None
        if name == "to" and rest == (hidden.device,):
            return self
        if name == "float" or (name == "to" and rest == (torch.float32,)):
            like = like.float()
        elif name in _POWERS and len(rest) == 1 and isinstance(rest[0], int | float) and rest[0]:
            factor = rest[0] ** _POWERS[name]
            changed: dict[str, Any] = (
                {"scale": options.scale * factor} if options.cap is None else {"cap": options.cap * factor}
            )
            options = dataclasses.replace(options, **changed)
        elif name == "tanh" and options.cap is None:
            options = dataclasses.replace(options, cap=1.0)
        elif name == "__getitem__" and _picks_rows(rest[0], like.ndim):
            like, hidden = like[rest[0]], hidden[rest[0]]
        elif name in _RESHAPING and not any(isinstance(value, Tensor | torch.dtype) for value in rest):
            like = func(like, *rest)
            if like.ndim < 2 or like.shape[-1] != options.classes:
                return None
            hidden = hidden.reshape(*like.shape[:-1], hidden.shape[-1])
        else:
            return None
        grad = torch.is_grad_enabled()

        def compute() -> Tensor:
            with torch.set_grad_enabled(grad):
                return func(self.value, *rest)  # type: ignore[no-any-return]

        return _Logits(self.family, hidden, like, options, compute)

    def _loss(
        self,
        target: Tensor,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        **others: object,
    ) -> Tensor | None:
        usual = target.dtype == torch.long and self.like.ndim == 2 and target.shape == self.like.shape[:1]
        if not usual or not len(target) or any(value is not None for value in others.values()):
            return None
        if reduction not in ("mean", "sum", "none") or target.device != self.hidden.device:
            return None
        self.family.require_unchanged()
        head = self.family.head
        options = dataclasses.replace(self.options, ignore_index=ignore_index, smoothing=label_smoothing)
        loss = linear_cross_entropy(self.hidden, head.layer, target, options, head.gradients)
        head.fused = True
        if reduction != "none":
            loss = loss.sum() / (target != ignore_index).sum() if reduction == "mean" else loss.sum()
        return loss if torch.is_autocast_enabled(loss.device.type) else loss.to(self.like.dtype)


def _picks_rows(index: object, dimensions: int) -> bool:
    """Whether an index is made of slices that leave the last dimension whole."""
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is Ellipsis or isinstance(part, slice) for part in parts):
        return False
    reaches_last = Ellipsis in parts or len(parts) == dimensions
    return not reaches_last or parts[-1] in (Ellipsis, slice(None))


def with_real_logits(tree: Any, needed_by: str) -> Any:
    def real(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, _Logits):
            return tensor
        head = tensor.family.head
        head.needed_by = head.needed_by or needed_by
        tensor.family.compute()
        return tensor.value

    return map_tensors(real, tree)
