"""Logits that are computed only if something other than cross-entropy uses them, for the technique `head`.

The last linear layer returns `LazyLogits`: a tensor subclass with the right shape and dtype, which holds only
the layer's input. Slicing rows, reshaping, casting to fp32, scaling and a tanh soft cap all give new lazy
logits. `F.cross_entropy` on them runs the fused operator. Any other use computes real logits.

So the loss is recognised by what it does, whoever wrote the model or the loss function.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

from stepbench.base.errors import UnsupportedError
from stepbench.compat import tensors
from stepbench.compat.function_mode import DisableTorchFunctionSubclass, whole_kwargs
from stepbench.fast.kernels.arguments import Options
from stepbench.fast.ops.cross_entropy import RowsFor, linear_cross_entropy
from stepbench.fast.ops.gradients import Gradients
from stepbench.introspection.trees import map_tensors
from stepbench.runtime.patching import around_autograd_functions, replaced

_DESCRIPTIVE = {"shape", "size", "dim", "ndim", "dtype", "numel", "is_floating_point", "__len__"}
_OWN = {"device", "is_cuda", "requires_grad"}
_RESHAPING = {"view", "reshape", "flatten", "contiguous"}
_POWERS = {"mul": 1, "__mul__": 1, "__rmul__": 1, "div": -1, "__truediv__": -1}


def find_head(modules: Sequence[nn.Module]) -> nn.Linear | None:
    """The `nn.Linear` with the most outputs, among those with more outputs than inputs.

    None if there is none, or if its `forward` has been replaced.
    """
    layers = [m for m in modules if type(m) is nn.Linear and m.out_features > m.in_features]
    widest = max(layers, key=lambda layer: layer.out_features, default=None)
    return widest if widest and "forward" not in vars(widest) else None


class Head:
    """Makes the last linear layer return lazy logits during one pass, and notes what became of them."""

    def __init__(
        self, layer: nn.Linear, gradients: Gradients | None, capacity: RowsFor, saves_memory: bool
    ) -> None:
        self.layer, self.gradients, self.capacity = layer, gradients, capacity
        self.saves_memory = saves_memory
        self.fused = self.came_first = False
        self._families: list[weakref.ref[_Family]] = []
        self.needed_by: str | None = None  # what first asked for real logits

    @contextlib.contextmanager
    def deferring(self, blocks_have_run: Callable[[], bool]) -> Iterator[None]:
        """Patch the layer for the context.

        If it is called before the blocks, it is not the model's head, and it runs as usual. Compiled blocks
        could not take lazy inputs.
        """

        def forward(input: Tensor) -> Tensor:
            self.came_first = not blocks_have_run()
            return nn.Linear.forward(self.layer, input) if self.came_first else self._forward(input)

        def apply(function: Any, real_apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if any(isinstance(arg, LazyLogits) for arg in args):
                args = with_real_logits(args, function.__name__)
            return real_apply(*args, **kwargs)

        with replaced(self.layer, "forward", forward), around_autograd_functions(apply):
            yield

    def compute_kept(self) -> None:
        """Compute the logits that the user still holds, before the update changes the layer's weight."""
        for family in filter(None, [reference() for reference in self._families]):
            family.compute()

    def _forward(self, hidden: Tensor) -> Tensor:
        layer, device_type, grad = self.layer, hidden.device.type, torch.is_grad_enabled()
        cast = torch.is_autocast_enabled(device_type)
        dtype = torch.get_autocast_dtype(device_type) if cast else layer.weight.dtype
        usual = hidden.ndim > 1 and hidden.numel() and hidden.shape[-1] == layer.in_features
        if not usual or layer.weight.dtype == torch.float64 or not (cast or hidden.dtype == dtype):
            return functional.linear(hidden, layer.weight, layer.bias)

        def compute() -> Tensor:
            with torch.set_grad_enabled(grad), torch.autocast(device_type, dtype if cast else None, cast):
                return functional.linear(hidden, layer.weight, layer.bias)

        like = torch.empty((*hidden.shape[:-1], layer.out_features), dtype=dtype, device="meta")
        family = _Family(self, hidden, tensors.version(hidden))
        self._families.append(weakref.ref(family))
        return LazyLogits(family, hidden, like, Options(layer.out_features, dtype), compute)


@dataclasses.dataclass
class _Family:
    """One output of the layer, with all the lazy logits that were derived from it."""

    head: Head
    hidden: Tensor
    version: int
    members: list["weakref.ref[LazyLogits]"] = dataclasses.field(default_factory=list)
    computed: bool = False

    def require_unchanged(self) -> None:
        if tensors.version(self.hidden) != self.version:
            raise UnsupportedError("the last layer's input is overwritten before the loss")

    def compute(self) -> None:
        """Compute every member, in the order in which they were made.

        It must be all at once, because the next operation may write into a member that another is a copy of.
        """
        if not self.computed:
            self.require_unchanged()
            self.computed = True
            for member in [reference() for reference in self.members]:
                if member is not None:
                    member.value = member.compute()


def _escaped(*_: object) -> NoReturn:
    """Raise, because lazy logits have reached code that `__torch_function__` does not see."""
    raise UnsupportedError("the logits go to compiled or C++ code before `head` has computed them")


class LazyLogits(Tensor):
    """Logits that have not been computed.

    `hidden` has the rows of the layer's input that they come from, and `like` is a meta tensor with their
    shape and dtype. `compute()` gives the real tensor, which is then kept in `value`.
    """

    value: Tensor

    @staticmethod
    def __new__(cls, family: _Family, hidden: Tensor, like: Tensor, *_: object) -> "LazyLogits":
        trained = hidden.requires_grad or any(p.requires_grad for p in family.head.layer.parameters())
        needs_grad = trained and torch.is_grad_enabled()
        return tensors.make_wrapper_subclass(
            cls, like.shape, dtype=like.dtype, device=hidden.device, requires_grad=needs_grad
        )

    def __init__(
        self, family: _Family, hidden: Tensor, like: Tensor, options: Options, compute: Callable[[], Tensor]
    ) -> None:
        self.family, self.hidden, self.like = family, hidden, like
        self.options, self.compute = options, compute
        family.members.append(weakref.ref(self))
        with DisableTorchFunctionSubclass():
            if self.requires_grad:  # compiled code that is given these would send its gradient here
                self.register_hook(_escaped)

    __torch_dispatch__: Any = classmethod(_escaped)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = whole_kwargs(func, args, kwargs)
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if args and isinstance(first := args[0], LazyLogits) and not first.family.computed:
            if name in _DESCRIPTIVE:
                return func(first.like, *args[1:], **kwargs)
            if name in _OWN:
                with DisableTorchFunctionSubclass():
                    return func(*args)
            if first.requires_grad == torch.is_grad_enabled():
                if func is functional.cross_entropy:
                    found = first._loss(*args[1:], **kwargs)
                else:
                    found = first._derive(name, func, args, kwargs)
                if found is not None:
                    return found
        args, kwargs = with_real_logits((tuple(args), kwargs), name)
        return func(*args, **kwargs)

    def move_into(self, target: Tensor) -> None:
        """Turn the object `target`, a placeholder that the user holds, into these lazy logits."""
        twin = LazyLogits(self.family, self.hidden, self.like, self.options, lambda: self.value)
        self.family.members[-1] = weakref.ref(target)  # type: ignore[arg-type]
        tensors.swap_contents(target, twin)
        target.__class__ = LazyLogits
        vars(target).update(vars(twin), **({"value": self.value} if self.family.computed else {}))

    def _derive(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """The lazy result of an operation, applied to `hidden` or `options`. None if that is not exact."""
        hidden, like, options, rest = self.hidden, self.like, self.options, tuple(args[1:])
        if kwargs:
            return None
        if name == "to" and rest == (hidden.device,):
            return self
        if name == "float" or (name == "to" and rest == (torch.float32,)):
            like = like.float()
        elif name in _POWERS and len(rest) == 1 and isinstance(rest[0], int | float) and rest[0]:
            factor = rest[0] ** _POWERS[name]
            if options.cap is None:
                options = dataclasses.replace(options, scale=options.scale * factor)
            else:
                options = dataclasses.replace(options, cap=options.cap * factor)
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

        return LazyLogits(self.family, hidden, like, options, compute)

    def _loss(
        self,
        target: Tensor,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        **others: object,
    ) -> Tensor | None:
        """`F.cross_entropy` by the fused operator. None for arguments that it does not support."""
        usual = target.dtype == torch.long and self.like.ndim == 2 and target.shape == self.like.shape[:1]
        if not usual or not len(target) or any(value is not None for value in others.values()):
            return None
        if reduction not in ("mean", "sum", "none") or target.device != self.hidden.device:
            return None
        self.family.require_unchanged()
        head = self.family.head
        options = dataclasses.replace(self.options, ignore_index=ignore_index, smoothing=label_smoothing)
        arguments = (self.hidden, head.layer, target, options, head.gradients, head.capacity)
        loss = linear_cross_entropy(*arguments, summed=reduction != "none", saves_memory=head.saves_memory)
        head.fused = True
        if self.like.dtype == torch.float16 and loss.is_cuda and loss.requires_grad:
            # On CUDA the log-probabilities stay in fp16, even under autocast. A GradScaler must see their
            # gradient overflow as it does in eager mode.
            share = 1 - label_smoothing
            loss.register_hook(lambda grad: torch.where((grad * share).half().isinf(), torch.inf, grad))
        if reduction == "mean":
            loss = loss / (target != ignore_index).sum()
        return loss if torch.is_autocast_enabled(loss.device.type) else loss.to(self.like.dtype)


def _picks_rows(index: object, dimensions: int) -> bool:
    """Whether an index is made of slices that leave the last dimension whole."""
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is Ellipsis or isinstance(part, slice) for part in parts):
        return False
    reaches_last = Ellipsis in parts or len(parts) == dimensions
    return not reaches_last or parts[-1] in (Ellipsis, slice(None))


def with_real_logits(tree: Any, needed_by: str) -> Any:
    """Replace the lazy logits in a nested container by real ones. `needed_by` names the cause."""

    def real(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, LazyLogits):
            return tensor
        head = tensor.family.head
        head.needed_by = head.needed_by or needed_by
        tensor.family.compute()
        return tensor.value

    return map_tensors(real, tree)
