"""The script's time is cut into segments that follow each other without a gap."""

from dataclasses import dataclass, field
from typing import Literal

# A `call` is of a module or a compiled function. Only what follows it shows whether it was training.
Kind = Literal["data", "call", "backward", "optimizer", "other", "unwatched"]
Phase = Literal["data", "forward", "backward", "optimizer", "other", "evaluation", "unwatched"]


@dataclass(slots=True, eq=False)
class Segment:
    kind: Kind
    source: int = 0  # the id of the loader, or of the first callee
    grad: bool = True  # whether gradients are on; for a backward pass, whether it adds to .grad
    training: bool | None = None  # a module's mode; None for a compiled function
    callees: set[int] = field(default_factory=set)
    opens: bool = False  # the loader began an epoch
    exhausted: bool = False  # the loader had no more
    compiled: bool = False  # torch.compile compiled meanwhile
    phase: Phase | None = None
    host_ms: float = 0.0
    ms: float | None = None  # on the GPU's timeline if there is one, and then known only later
