"""What a watched script's process tells the parent: lines of JSON, each `[topic, content]`, on a pipe."""

from typing import Literal, NamedTuple

ORDERS = "STEPBENCH_WATCH"  # the environment variable that holds the Orders
DEFAULT_WARMUP = 3
STEP_PHASES = ("data", "forward", "backward", "optimizer", "other")

PROTECTION = "STEPBENCH_PROTECT"  # the one that holds the Protection, which the script's subprocesses inherit
SIMULATION_ORDERS = "STEPBENCH_SIMULATE"  # the one that holds the SimulationOrders, for `estimate`

Topic = Literal[
    "started",
    "described",
    "step",
    "processes",
    "workers",
    "warning",
    "totals",
    "inspected",
    "attention",
    "counted",
    "boosted",
    "updates",
    "estimated",
    "stopping",
    "ended",
]
StepKind = Literal["measured", "warmup", "compiling", "skipped", "evaluating"]


Guard = Literal["landlock", "preload", "off"]  # what refuses the writes that are not redirected
WRITTEN_FOLDER = "upper"  # within `Protection.changes`. It has each written file at its own absolute path


class Protection(NamedTuple):
    """Where a script may write while it is only being measured. All paths are free of symbolic links."""

    changes: str  # what it writes anywhere else goes into this folder
    writable: list[str]
    caches: list[str]  # writable for the libraries that keep them
    guard: Guard
    is_simulated: bool  # its weights have no values, so no cache may keep what it computes

    def unguarded(self) -> list[str]:
        """Where native code may write. The GPU's driver and shared memory need the last three."""
        return [*self.writable, *self.caches, "/dev", "/proc", "/tmp/nvidia-mps"]


class Orders(NamedTuple):
    """The parent's instructions to the watched process. `pipe` is the file descriptor to report on."""

    pipe: int
    steps: int | None
    warmup: int | None
    python_path: str | None  # the user's own PYTHONPATH
    is_rank: bool  # whether torchrun started it
    is_trial: bool = False  # its few steps stand for a long run
    inspects: bool = False  # one more step runs, under a profiler
    boosts: bool = False
    trace: str | None = None  # a few more steps run, and leave a `ScriptTrace` in this file


class StepReport(NamedTuple):
    """The times and memory of one step of the script."""

    kind: StepKind
    phases_ms: list[float | None]  # as in STEP_PHASES; None for a phase that was not seen
    host_data_ms: float
    no_grad_ms: float  # a part of forward
    evaluation_ms: float  # since the step before; no part of this one
    compiled: bool
    host_bytes: int
    peak_rss_bytes: int
    heap_bytes: int | None = None  # on a CPU, where malloc tells
    live_bytes: int | None = None  # these three are the CUDA allocator's
    peak_bytes: int | None = None
    reserved_bytes: int | None = None
    loaded: int = 0  # the samples that loaders gave
    rows: int = 0  # the samples that the model got, where its input shows that
    tokens: int = 0
    positions: int | None = None  # tokens and padding, if there was a mask
    shapes: dict[str, list[int]] | None = None  # of the inputs of the first training call
    pairs: int = 0  # the sum of each example's squared length
    elements: int = 0  # of the model's first input
    calls: int = 0  # training calls of any model
    passes: int = 0  # backward passes that add to the gradients
    other: dict[str, float] | None = None  # as `Watch.other_parts_ms`, but copies are still in their places
    saving_ms: float = 0.0  # in the step or in the evaluation before it
    workers: int | None = None  # of the training loader
    epoch_start_ms: float = 0.0  # the part of data until an epoch's first batch
    copies: dict[str, float] | None = None  # ms by place. These three are observed only in some steps
    copied_bytes: int = 0
    waits: dict[str, float] | None = None  # ms that Python waited for the GPU, by source line


class FlopRates(NamedTuple):
    """What turns the work in a `StepReport` into FLOPs, or why that is `unknown`."""

    per_token: float = 0.0
    per_pair: float = 0.0
    per_element: float = 0.0
    calls: int = 0  # in the pass that was counted
    dtype: str | None = None  # of most FLOPs
    unknown: str | None = None
