"""Kinds of ATen operators, by how they move values along a dimension."""

from collections.abc import Sequence
from typing import Any

import torch

from stepbench.compat.dispatch import arguments_by_name, op_name
from stepbench.compat.pytree import tree_leaves


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_UNTAGGED_ELEMENTWISE = _names(
    "_to_copy alias bernoulli clone copy detach exponential fill masked_fill native_dropout where zero"
)
CONSTANTS = _names("full full_like new_full new_ones new_zeros ones ones_like scalar_tensor zeros zeros_like")
FACTORIES = CONSTANTS | _names("empty empty_strided new_empty rand randn")
RESHAPES = _names("view _unsafe_view reshape")
REORDERINGS = _names("expand permute squeeze t transpose unsqueeze")  # of whole dimensions
MATMULS = _names("addmm baddbmm bmm mm")
NORMS = _names("native_layer_norm _fused_rms_norm")  # over the last dimensions, whose sizes are args[1]
LOOKUPS = _names("embedding gather index index_select")  # in args[0]
NLL_LOSSES = _names("nll_loss_forward nll_loss2d_forward")
PRODUCTS = _names("mul bitwise_and logical_and")  # zero if either operand is


def name_of(func: Any) -> str:
    """The name under which these sets list an operator and its in-place form. Empty if it is not ATen's."""
    return op_name(func).removesuffix("_") if func.namespace == "aten" else ""


def is_elementwise(func: Any) -> bool:
    name = name_of(func)
    return torch.Tag.pointwise in func.tags or name in _UNTAGGED_ELEMENTWISE or name.endswith("_like")


def dims_of(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[int]:
    """The dimensions along which an operator such as `sum`, `softmax` or `topk` works. Empty if unknown."""
    named = arguments_by_name(func, args, kwargs)
    return [dim for dim in tree_leaves(named.get("dim", named.get("dims"))) if dim is not None]
