"""What the ranks settle before each call. Any of them may have traced anew since the last."""

import zlib

import torch

from stepbench.core.errors import UsageError
from stepbench.fast.replicas import Replicas


def digest(sent: list[object]) -> int:
    return zlib.crc32(repr(sent).encode())


def agree(replicas: Replicas, buckets_digest: int, device: torch.device) -> None:
    """All-reduces that differ would hang, or add one weight's gradient to another's."""
    digests, are_equal = zip(*replicas.gather([buckets_digest, replicas.are_equal], device), strict=True)
    if other := next((rank for rank, one in enumerate(digests) if one != digests[0]), None):
        raise UsageError(
            f"the graphs of ranks 0 and {other} give gradients to other weights, or in another order, so "
            "they cannot be averaged. Trace the same step on every rank, or use compile_step."
        )
    replicas.are_equal = all(are_equal)
    replicas.begin_step()
