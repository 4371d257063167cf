"""What a watched script's process tells the parent: lines of JSON, each `[topic, content]`, on a pipe."""

from typing import Literal, NamedTuple

ORDERS = "STEPBENCH_WATCH"  # the environment variable that holds the Orders
DEFAULT_WARMUP = 3
STEP_PHASES = ("data", "forward", "backward", "optimizer", "other")

PROTECTION = "STEPBENCH_PROTECT"  # the one that holds the Protection, which the script's subprocesses inherit

Topic = Literal[
    "started",
    "described",
    "step",
    "processes",
    "warning",
    "totals",
    "inspected",
    "boosted",
    "stopping",
    "ended",
]
StepKind = Literal["measured", "warmup", "compiling", "skipped", "evaluating"]


class Protection(NamedTuple):
    """Where a script may write while it is only being measured."""

    scratch: str  # what it writes anywhere else goes into this folder
    writable: list[str]  # its caches and its temporary folder


class Orders(NamedTuple):
    """The parent's instructions to the watched process. `pipe` is the file descriptor to report on."""

    pipe: int
    steps: int | None
    warmup: int | None
    python_path: str | None  # the user's own PYTHONPATH
    is_rank: bool  # whether torchrun started it
    inspects: bool = False  # one more step runs, under a profiler
    boosts: bool = False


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
    gpu_busy: float | None = None  # these two are NVML's, and are read only a few times a second
    power_w: float | None = None
    loaded: int = 0  # the samples that loaders gave
    rows: int = 0  # the samples that the model got, where its input shows that
    tokens: int = 0
    positions: int | None = None  # tokens and padding, if there was a mask
    shapes: dict[str, list[int]] | None = None  # of the inputs of the first training call
