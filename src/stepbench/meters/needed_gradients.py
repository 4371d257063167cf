"""Which part of a backward node's matmuls is needed, for nodes that compute the gradients of frozen inputs.

Autograd's own formulas skip those gradients. Fused attention does not, nor do torchao's FP8 linear layer and
transformers' fallback for a grouped matmul. Model FLOPs leave them out.
"""

import re
from collections.abc import Sequence
from typing import Any

from stepbench.compat.low_precision import FP8_MATMUL_NODE

_LINEAR = re.compile(f"{FP8_MATMUL_NODE}|grouped_mm_fallback")
_ATTENTION = re.compile(r"ScaledDotProduct\w*Attention")


def needed_gradients(node: Any) -> list[bool] | None:
    """Return whether each tensor input needs a gradient, or None unless the node computes them all."""
    if node is None or not (_LINEAR.search(node.name()) or _ATTENTION.match(node.name())):
        return None
    return [source is not None for source, _ in node.next_functions]


def of_linear(flops: int, needed: Sequence[bool]) -> int:
    """Return the needed share of FLOPs in a linear layer's backward. Its two gradients cost the same."""
    return flops * sum(needed[:2]) // 2


def of_attention(scores: int, qk_dim: int, v_dim: int, needed: Sequence[bool]) -> int:
    """Return the needed FLOPs of attention's backward. `needed` is of the query, key, value and any bias."""
    query, key, value, *bias = needed
    needs_scores = query or key or any(bias)
    return 2 * scores * (qk_dim * (query + key) + v_dim * (value + needs_scores))
