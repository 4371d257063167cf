"""Model FLOPs: the products that the mathematics needs, whichever kernels do them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_FUSED_ATTENTION = "_scaled_dot_product"


class FlopCounter(TorchDispatchMode):
    """Unlike torch's own counter, it counts fused attention and experts, and never recomputation."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.in_backward = False
        self.saw_sdpa = False
        self.saw_grouped_product = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        # The math kernel has a softmax of its own.
        self.saw_sdpa |= name.startswith(_FUSED_ATTENTION) or name == "_safe_softmax"
        self.saw_grouped_product |= "grouped_mm" in name
        # Autograd runs with gradients off, and turns them on only to recompute a checkpoint.
        if not (self.in_backward and torch.is_grad_enabled()):
            self.flops += product_flops(func, args, kwargs, result)
        return result


def product_flops(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    name = func.overloadpacket.__name__
    if name.startswith(_FUSED_ATTENTION):
        return _attention_flops(args, backward=name.endswith("_backward"))
    if name == "convolution_backward":
        return _convolution_backward_flops(args)
    if "grouped_mm" in name:  # torch's, or transformers' stand-in, whose backward gives both gradients
        return _grouped_flops(*args[:2]) * (2 if name.endswith("backward") else 1)
    formula = flop_registry.get(func.overloadpacket)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


def _attention_flops(args: Sequence[Any], backward: bool) -> int:
    """As eager attention does it: two products forward and four backward, over the full square."""
    query, key, value = args[1:4] if backward else args[:3]
    scores = query.shape[:-1].numel() * key.shape[-2]
    return int((4 if backward else 2) * scores * (query.shape[-1] + value.shape[-1]))


def _convolution_backward_flops(args: Sequence[Any]) -> int:
    """Each gradient costs what the forward pass does. torch's formula forgets `groups` in one."""
    output_gradient, inputs, weight, transposed, wanted = *args[:3], args[7], args[10]
    forward = 2 * (inputs if transposed else output_gradient).numel() * weight.shape[1:].numel()
    return int(forward * sum(wanted[:2]))


def _grouped_flops(left: torch.Tensor, right: torch.Tensor) -> int:
    """A plain matrix is shared out among the groups, so only a pair of stacks multiplies by their number."""
    groups = len(left) if left.ndim == right.ndim == 3 else 1
    return 2 * groups * left.shape[-2:].numel() * right.shape[-1]
