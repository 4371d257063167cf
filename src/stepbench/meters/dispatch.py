"""What a dispatch mode asks of an operator and its arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that an operator writes to."""
    declared = func._schema.arguments
    given = {**dict(zip((argument.name for argument in declared), args, strict=False)), **kwargs}
    targets = [given.get(one.name) for one in declared if one.alias_info and one.alias_info.is_write]
    return [one for one in tree_leaves(targets) if isinstance(one, Tensor) and one.layout == torch.strided]


def has_mask(indices: Sequence[Tensor | None]) -> bool:
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)


def talks_to_ranks(func: Any) -> bool:
    return "c10d" in func.namespace
