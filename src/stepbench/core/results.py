"""The results format. docs/results.schema.json is generated from these classes."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from stepbench.core.extras import import_extra
from stepbench.core.files import write_atomically
from stepbench.core.graphed import Graph
from stepbench.core.limits import RESULTS_BYTES
from stepbench.core.profiled import Profile
from stepbench.core.record import Record
from stepbench.core.redaction import without_secrets
from stepbench.core.tuned import Tuning
from stepbench.core.watched import Watch

FORMAT = 1

Variant = dict[str, Any]
Status = Literal["ok", "oom", "unsupported", "timeout", "crashed", "error"]
Verdict = Literal["faster", "slower", "same", "unclear"]
Fits = Literal["yes", "no", "marginal"]
SINGLE_PROCESS = "single-process"
PHASES = ("forward", "backward", "optimizer")
KINDS = ("parameters", "gradients", "optimizer_state", "activations", "temporaries")
GATHERED, BUCKETS = RANK_KINDS = ("gathered", "buckets")  # in an estimate with --parallel


class Timing(Record):
    """Milliseconds, with a 95% interval. A single sample has no interval."""

    median: float
    low: float | None = None
    high: float | None = None


class ModuleMemory(Record):
    """What a module holds at the peak, without its children."""

    name: str
    """With * for a layer's number: the figures are of all layers together."""
    held_bytes: int
    by_kind: dict[str, int]


class Memory(Record):
    peak_bytes: int | None = None
    """The peak of live tensor memory in a steady step; under CUDA graphs, during capture."""
    reserved_bytes: int | None = None
    """What PyTorch's CUDA allocator held."""
    process_bytes: int | None = None
    """NVML's figure for the process, or peak RSS on a CPU."""
    by_phase: dict[str, int | None] = Field(default_factory=dict)
    """The peak within each phase."""
    by_kind: dict[str, int | None] = Field(default_factory=dict)
    """Each kind of tensor at its largest. They do not all exist at once."""
    peak_phase: str | None = None
    """In an estimate, the phase in which the peak falls."""
    at_peak: dict[str, int] | None = None
    """In an estimate, each kind of tensor at the moment of the peak. They add up to it."""
    modules: list[ModuleMemory] | None = None
    """In an estimate, those that hold the most at the peak."""


class Remedy(Record):
    """A change that makes an estimated row fit."""

    changes: Variant
    peak_bytes: int
    process_bytes: int
    same_mathematics: bool


class Speedup(Record):
    """A ratio of throughputs: above 1 is faster than the baseline."""

    speedup: float | None = None
    low: float | None = None
    high: float | None = None
    verdict: Verdict = "unclear"


class Comparison(Speedup):
    baseline: str
    """The id of the baseline row."""
    rounds: int = 0
    """Rounds in which both rows ran."""
    phases: dict[str, Speedup] = Field(default_factory=dict)
    memory_saved: float | None = None
    """1 - peak_bytes / the baseline's peak_bytes."""
    advice: str | None = None
    """What would settle an unclear verdict."""


class Difference(Record):
    """How far a quantity is from another row's, relative to its size, in the tensor nearest to failing."""

    reference: str
    """The id of that row, or single-process for one process on a parallel row's global batch."""
    error: float | None
    """Null where it is not finite."""
    tolerance: float
    tensor: str | None = None
    typical_tolerance: float | None = None
    """The median over tensors: about the smallest fault that the check would have seen."""
    norm_tolerance: float | None = None
    """The same for a fault in a tensor's norm."""


class Check(Record):
    verdict: Literal["match", "mismatch", "non-finite", "skipped"]
    reason: str | None = None
    loss: Difference | None = None
    gradients: Difference | None = None
    update: Difference | None = None


class Compilation(Record):
    cold_s: float | None = None
    """Seconds that warm-up took beyond as many steady steps, with empty compiler caches."""
    warm_s: float | None = None
    """The same with filled caches."""
    graphs: int
    graph_breaks: int
    break_even_steps: int | None = None
    """Steps after which a cold start has caught up with the same variant uncompiled."""


class Rank(Record):
    rank: int
    host: str
    device: str
    step_ms: Timing | None = None
    work_ms: Timing | None = None
    """Its forward and backward passes with communication switched off, so that it waits for no other."""
    peak_bytes: int | None = None
    reserved_bytes: int | None = None
    process_bytes: int | None = None


class RankSamples(Record):
    step_ms: list[float]
    passes_ms: list[float] | None = None
    """The forward and backward passes, begun on all ranks together."""
    work_ms: list[float] | None = None
    """The same without communication. The two lists are taken in turn."""


class Scaling(Record):
    """Throughput as a share of the world size times one rank's."""

    one_rank: str
    """The id of that row."""
    efficiency: float
    low: float | None = None
    high: float | None = None


class Process(Record):
    """The raw samples of one process, in milliseconds. With several ranks, those of the slowest."""

    round: int = 0
    pid: int | None = None
    cold: bool | None = None
    """Whether it started with empty compiler caches."""
    warmup_ms: list[float] = Field(default_factory=list)
    step_ms: list[float]
    forward_ms: list[float] | None = None
    backward_ms: list[float] | None = None
    optimizer_ms: list[float] | None = None
    data_ms: list[float] | None = None
    other_ms: list[float] | None = None
    updates: int | None = None
    """Timed steps in which the optimizer really updated the weights."""
    other_cpu_cores: float | None = None
    """CPU cores that other processes kept busy meanwhile."""
    yardstick_ms: float | None = None
    """On a CPU, the time of a fixed piece of Python right after the steps. It shows the host's speed."""
    gpu_clock_mhz: int | None = None
    gpu_throttle: list[str] | None = None
    ranks: list[RankSamples] | None = None


class Fingerprint(Record):
    """What the numerical check compares. Each table is base64 of little-endian float32, a line a tensor."""

    names: list[str]
    sizes: list[int]
    trainable: list[int]
    """The positions in `names` of the lines of `gradients` and `update`."""
    start: str
    """The starting weights, then the batch's floating-point tensors: norm and projections."""
    batch_digest: str
    weight_roundoff: float
    compute_roundoff: float
    random_draws: str | None = None
    """A digest of the random state after a pass that still drew random numbers with dropout off."""
    loss: float | None = None
    loss_noise: float | None = None
    gradients: str | None = None
    gradient_noise: list[float] | None = None
    norm_noise: list[float] | None = None
    update: str | None = None
    loop_update: str | None = None
    """In `optim`, the update of the plain loop from the same weights and gradients."""
    update_note: str | None = None
    """Why there is no update."""
    single: "Fingerprint | None" = None
    """With --parallel, that of one uncompiled process which takes each rank's batch in turn."""
    single_note: str | None = None
    """Why there is none."""


class Row(Record):
    """One variant of one model. A figure that was not measured is None."""

    id: str
    model: str
    variant: Variant
    source: Literal["measured", "estimated"] = "measured"
    status: Status = "ok"
    reason: str | None = None
    warnings: list[str] = Field(default_factory=list)
    parameters: int | None = None
    trainable_parameters: int | None = None
    step_ms: Timing | None = None
    forward_ms: Timing | None = None
    backward_ms: Timing | None = None
    optimizer_ms: Timing | None = None
    data_ms: Timing | None = None
    """In `watch`, the wait for a step's batches."""
    other_ms: Timing | None = None
    """In `watch`, the rest of a step."""
    interval: Literal["across-processes", "within-process"] | None = None
    memory: Memory = Field(default_factory=Memory)
    versus_baseline: Comparison | None = None
    ranks: list[Rank] | None = None
    """With --parallel. The row's own times are then the slowest rank's, and its memory the fullest one's."""
    communication_ms: Timing | None = None
    """What communication adds to a step, beyond the slowest rank's own work."""
    scaling: Scaling | None = None
    straggler: int | None = None
    """The rank that the others wait for."""
    check: Check = Field(default_factory=lambda: Check(verdict="skipped"))
    observed: dict[str, Any] = Field(default_factory=dict)
    """What really ran."""
    samples_per_step: int | None = None
    """This, the other counts and the rates are of all ranks together."""
    tokens_per_step: int | None = None
    """Padding does not count."""
    flops_per_step: int | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    tflops_per_s: float | None = None
    mfu: float | None = None
    """Model FLOP/s as a share of the devices' dense peak."""
    bytes_per_step: int | None = None
    """The least memory traffic of an optimizer's step."""
    gb_per_s: float | None = None
    share_of_copy_rate: float | None = None
    """gb_per_s over the environment's copy_gb_per_s."""
    kernel_launches: int | None = None
    """GPU kernels in a step, those within CUDA graphs included."""
    trace: str | None = None
    """The file of the row's Chrome trace."""
    power_w: float | None = None
    energy_j: float | None = None
    """Per step, for the whole of each rank's GPU."""
    warmup_ms: list[float] | None = None
    """The latency of each warm-up call in the first process."""
    compilation: Compilation | None = None
    processes: list[Process] = Field(default_factory=list)
    fingerprint: Fingerprint | None = Field(default=None, repr=False)
    fits: Fits | None = None
    """In an estimate, whether the whole process fits the target GPU."""
    max_batch: int | None = None
    """With --max-batch, the largest batch that is sure to fit; 0 if none is."""
    min_gpus: int | None = None
    """With --min-gpus, the fewest ranks that are sure to fit; 0 if no number is."""
    remedies: list[Remedy] | None = None
    """Where an estimate is not sure to fit, the least invasive changes that make it."""
    floor_ms: float | None = None
    """In an estimate, the step time that the target's datasheet rates allow at best. No prediction."""
    graph: Graph | None = None
    """In `graph`, the analysis of the step."""
    profile: Profile | None = None
    """In `profile`, where the step's time goes, and why."""
    watch: Watch | None = None
    """In `watch`, how the script ended, and whether its memory grows."""
    log: str | None = None
    """The end of a failed process's output."""

    @property
    def failed_check(self) -> bool:
        return self.check.verdict in ("mismatch", "non-finite")


class GeometricMean(Speedup):
    """One variant over several models. The speedup is null for the baseline's."""

    variant: Variant
    rows: list[str]
    """The ids of the rows that it is the mean of, one for each model."""
    step_ms: float


Tuning.model_rebuild()  # now that there is a Row


class Results(Record):
    """The rows of one command, with the environment they were measured in."""

    format: int = FORMAT
    command: str
    command_line: list[str] | None = None
    """The words of a command that runs it again, with what --config held. Secrets are left out."""
    environment: dict[str, Any] = Field(default_factory=dict)
    settings: dict[str, Any] = Field(default_factory=dict)
    rows: list[Row]
    geometric_means: list[GeometricMean] = Field(default_factory=list)
    best: Row | None = None
    """From `tune`, the winner. It is the baseline if nothing beats that."""
    tuning: Tuning | None = None
    unfinished: list[str] = Field(default_factory=list)
    """The ids of the rows that --resume would go on with."""

    def save(self, path: str | Path) -> None:
        """Write them as JSON, without secrets. The file is replaced in one step, never half written."""
        write_atomically(Path(path), without_secrets(self).model_dump_json(indent=1) + "\n", RESULTS_BYTES)

    def to_pandas(self) -> Any:
        """A DataFrame with a line for each row, and the columns of `stepbench report --out FILE.csv`."""
        from stepbench.report.records import records

        return import_extra("pandas", "to_pandas").DataFrame(records(self))

    def _repr_html_(self) -> str:
        from stepbench.report.page.html import notebook_table

        return notebook_table(self)
