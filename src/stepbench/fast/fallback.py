"""Finding the technique that a failure is due to, and going on without it."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import torch

from stepbench.fast.blame import reason_for
from stepbench.fast.techniques import Techniques

T = TypeVar("T")

# The least costly to lose, and to try without, come first.
_SUSPECTS = ("fuse", "update", "head", "masks", "overlap", "direct", "attend", "merge", "compile", "graph")


def with_fallback(techniques: Techniques, attempt: Callable[[], T], plainly: Callable[[], object]) -> T:
    """Both callables leave no trace when they fail. `plainly` leaves none at all."""
    suspects = [name for name in _SUSPECTS if name in techniques]
    try:
        return attempt()
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError) or not suspects:
            raise
        reason = reason_for(error)

    # If this fails too, the error is the user's. It may need more memory, which says nothing.
    with techniques.suspended(suspects), contextlib.suppress(torch.OutOfMemoryError):
        plainly()

    for blamed in [*([name] for name in suspects if techniques.can_act(name)), suspects]:
        try:
            with techniques.suspended(blamed):
                result = attempt()
        except Exception:
            if blamed is suspects:
                raise
        else:
            break
    for name in blamed:
        techniques.leave_out(name, reason)
    return result
