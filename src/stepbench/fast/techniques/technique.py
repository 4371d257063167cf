"""The `Technique` record, and what its functions are given."""

import enum
from collections.abc import Callable, Container
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from stepbench.fast.compiler.regions import Outside, Regions
from stepbench.fast.config import StepConfig
from stepbench.fast.ops.cross_entropy import RowsFor
from stepbench.fast.ops.gradients import Gradients
from stepbench.fast.ops.packing import Packing


class Requires(enum.Flag):
    """What a technique requires of the machine, the model or the loss function. Combine them with `|`."""

    GPU = enum.auto()  # an NVIDIA GPU
    TRITON = enum.auto()  # Triton, if the step runs on a GPU
    HOPPER = enum.auto()  # a GPU of the H100's generation
    PLAIN_PARAMS = enum.auto()  # no tensor subclasses, and no communication that the step does not control
    NO_GRAD_HOOKS = enum.auto()  # on any parameter
    # The technique builds another autograd graph than eager mode does. So the loss function must not call
    # `backward` or `autograd.grad`, or put hooks on activations.
    OWN_AUTOGRAD = enum.auto()


@dataclass
class Pass:
    """One forward and backward pass, as a technique sees it."""

    enabled: Container[str]  # the names of the techniques that are on
    eager_modules: list[nn.Module]  # the modules outside the regions that `compile` would compile
    gradients: Gradients
    regions: Regions | None  # None if `compile` is off
    outside: Outside
    shapes_vary: bool  # the batches so far have differed in shape
    packing: Packing | None  # None unless `unpad` has rewritten the tape
    capacity: RowsFor  # how many rows of logits `head` computes
    is_checkpointed: bool = False
    before_backward: list[Callable[[], None]] = field(default_factory=list)  # `apply` may add callbacks
    state: dict[str, Any] = field(default_factory=dict)  # what `apply` keeps for `unused_reason`, by name


@dataclass(frozen=True)
class Technique:
    """One optimization of `compile_step`. Each reason is a clause that can follow "left out: "."""

    name: str
    """As users write it in `without=`."""
    summary: str
    """What it does, in one line."""
    fallback_order: int
    """After a failure, techniques are turned off one at a time, lowest first. The cheap to lose are low."""
    requires: Requires = Requires(0)  # noqa: RUF009
    needs: tuple[str, ...] = ()
    """The techniques without which it has no effect."""
    is_offered: Callable[[StepConfig], bool] = lambda config: True
    """Whether this step has it at all. If not, it is off, and no report mentions it."""
    unsuited_reason: Callable[[StepConfig], str | None] = lambda config: None
    """Why the model's layers rule it out. Like `is_offered`, it is called again when a layer is replaced."""
    unsupported_reason: Callable[[StepConfig, Container[str]], str | None] = lambda config, enabled: None
    """Why this step can never use it. It is called once, with the names of the techniques still enabled."""
    apply: Callable[[Pass], AbstractContextManager[object]] | None = None
    """A context that puts it in place for one pass. A graph's replay does not enter it."""
    unused_reason: Callable[[Pass], str | None] | None = None
    """Why it had no effect on a pass that has just finished. It stays enabled for the next."""
