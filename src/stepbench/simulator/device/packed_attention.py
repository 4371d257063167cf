"""The FLOPs of attention over packed sequences, which follow from their offsets and not from shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from stepbench.compat.dispatch import arguments_by_name, op_name

# Each operator's argument that describes the sequences, and its matmuls.
_OPERATORS = {
    "attend": ("tiles", 2),
    "attend_backward": ("tiles", 4),
    "_flash_attention_forward": ("cum_seq_q", 2),
    "_flash_attention_backward": ("cum_seq_q", 4),
}


def flops(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], is_known: Callable[[torch.Tensor], bool]
) -> int | None:
    """Return the FLOPs over each sequence's whole score matrix, or None for any other call."""
    if op_name(func) not in _OPERATORS:
        return None
    (name, matmuls), given = _OPERATORS[op_name(func)], arguments_by_name(func, args, kwargs)
    if (sequences := given[name]) is None or not is_known(sequences):
        return None
    # A row of `tiles` begins with its sequence's start and length.
    lengths = sequences[:, :2].unique(dim=0)[:, 1] if name == "tiles" else sequences.diff()
    heads, head_dim = given["query"].shape[1], given["query"].shape[-1]
    return int(2 * matmuls * heads * head_dim * lengths.long().square().sum())
