"""What `watch` adds to a row."""

from typing import Literal

from pydantic import Field

from stepbench.core.record import Record


class Growth(Record):
    """The trend of one kind of memory, read at the end of each measured step."""

    of: Literal["tensors", "heap", "resident"]
    """Live tensors on the GPU, what malloc has handed out, or resident memory without mapped files."""
    verdict: Literal["growing", "steady", "unclear"]
    bytes_per_step: float | None = None
    """Null where there are too few steps to tell."""
    first_bytes: int
    last_bytes: int


class Straggler(Record):
    """A rank that the others wait for."""

    late_ms: float
    """The mean time a step by which it is later than a typical rank."""
    phase: str
    """Where it loses the most."""


class Watch(Record):
    """Means and shares are over all measured steps, where the row's samples may be a part of them."""

    exit_status: int | None
    """The script's own; 128 + n after signal n. Null while it is `running`."""
    ending: Literal["finished", "stopped", "failed", "killed", "running"]
    """`stopped` is by --steps, and `killed` by a signal. A rank may still be `running` at the report."""
    exception: str | None = None
    """The one that the script did not catch."""
    steps: int = 0
    """Measured steps. The next three counts are of steps that were left out."""
    warmup_steps: int = 0
    compiling_steps: int = 0
    """After warm-up, those in which torch.compile compiled."""
    skipped_steps: int = 0
    """Those whose update a loss scaler skipped."""
    mean_step_ms: float | None = None
    mean_ms: dict[str, float | None] = Field(default_factory=dict)
    """By phase. They add up to the mean step."""
    shares: dict[str, float | None] = Field(default_factory=dict)
    """By phase. They add up to 1."""
    host_data_ms: float | None = None
    """The mean time a step that Python waited for batches. A GPU may have been busy meanwhile."""
    no_grad_ms: float | None = None
    """The mean time a step in passes without gradients that count as forward, such as a teacher's."""
    evaluation_ms: float | None = None
    """In all. It is part of no step."""
    compiling_ms: float | None = None
    """The compiling steps in all."""
    peak_with_evaluation_bytes: int | None = None
    """The GPU's peak, where evaluation took it above the row's."""
    gpu_growth: Growth | None = None
    host_growth: Growth | None = None
    straggler: Straggler | None = None
