"""What `watch` adds to a row."""

from typing import Literal

from pydantic import Field

from stepbench.results.record import Record

Cause = Literal[
    "loader", "epoch start", "copy", "padding", "gpu waits", "launches", "saving", "evaluation", "other"
]


class Growth(Record):
    """The trend of one kind of memory, read at the end of each measured step."""

    of: Literal["tensors", "heap", "resident"]
    """What is measured: live tensors on the GPU, malloc's heap, or resident memory without mapped files."""
    verdict: Literal["growing", "steady", "unclear", "slight"]
    """`slight` is a rise too slow to matter: under 1 GB in 100,000 steps."""
    bytes_per_step: float | None = None
    """Null where there are too few steps to tell."""
    first_bytes: int
    last_bytes: int


class Straggler(Record):
    """A rank that the others wait for."""

    late_ms: float
    """The mean time per step by which it is later than a typical rank."""
    phase: str
    """The phase in which it loses the most time."""


class Loader(Record):
    """The DataLoader that feeds training."""

    workers: int
    epoch_start_ms: float
    """The mean time per step spent waiting for the first batch of an epoch. It is a part of data."""
    suggested_workers: int | None = None
    """As many as would keep up with the step, or as this machine has cores for."""


class Bottleneck(Record):
    """A cause of lost time, with an estimate of what its remedy would gain."""

    cause: Cause
    saved_ms: float
    """The mean time per step that the remedy would save at best."""
    speedup: float
    """The speedup of training from that, with the evaluation between the steps included."""


class Watch(Record):
    """The summary of a watched script.

    Means and shares cover all measured steps, even if the row keeps fewer samples.
    """

    exit_status: int | None
    """The script's exit status, or 128 + n after signal n. Null while it is `running`."""
    ending: Literal["finished", "stopped", "failed", "killed", "running"]
    """`stopped` means by --steps, and `killed` by a signal. A rank may still be `running` at the report."""
    exception: str | None = None
    """The exception that the script did not catch."""
    steps: int = 0
    """The number of measured steps. The next three fields count steps that were not measured."""
    warmup_steps: int = 0
    compiling_steps: int = 0
    """Steps after warm-up in which torch.compile compiled."""
    skipped_steps: int = 0
    """Steps whose update a loss scaler skipped."""
    mean_step_ms: float | None = None
    mean_ms: dict[str, float | None] = Field(default_factory=dict)
    """Each phase's mean time.

    They add up to the mean step. All are null on an accelerator other than CUDA.
    """
    shares: dict[str, float | None] = Field(default_factory=dict)
    """Each phase's share of the step. They add up to 1."""
    host_data_ms: float | None = None
    """The mean time per step that Python waited for batches. A GPU may have been busy meanwhile."""
    no_grad_ms: float | None = None
    """The mean time per step in passes without gradients that count as forward, such as a teacher's."""
    evaluation_ms: float | None = None
    """The total time of evaluation, which is not part of any step."""
    compiling_ms: float | None = None
    """The total time of the compiling steps."""
    peak_with_evaluation_bytes: int | None = None
    """The GPU's peak, where evaluation took it above the row's."""
    gpu_busy: float | None = None
    """The mean share of the time in which the GPU ran a kernel of any process, according to NVML."""
    evaluation_between_steps_ms: float | None = None
    """The part of evaluation_ms that came between measured steps."""
    other_parts_ms: dict[str, float] = Field(default_factory=dict)
    """What the mean `other` consists of.

    The keys are copy, saving, logging and zero_grad, and for the rest of the script's code the phase that it
    follows, as in `after optimizer`.
    """
    saving_ms: float | None = None
    """The total time of saving tensors to files, in the measured steps and the evaluation between them."""
    copy_ms: float | None = None
    """The mean time per step of the script's copies to the GPU, on the training stream."""
    copied_bytes: int | None = None
    """The mean bytes per step in those copies."""
    gpu_waits_ms: dict[str, float] | None = None
    """The mean time per step that Python waited for the GPU outside the model, by source line."""
    loader: Loader | None = None
    why_no_flops: str | None = None
    """Why the row has no flops_per_step."""
    bottlenecks: list[Bottleneck] = Field(default_factory=list)
    """The causes that cost 5% of the time or more, the costliest first."""
    gpu_growth: Growth | None = None
    host_growth: Growth | None = None
    straggler: Straggler | None = None

    def has_phases(self) -> bool:
        return any(ms is not None for ms in self.mean_ms.values())
