"""What `profile` adds to a row. Times and counts are for one step."""

from typing import Literal

from stepbench.core.record import Record

Kind = Literal[
    "matrix product",
    "attention",
    "normalisation",
    "elementwise",
    "optimizer",
    "copy",
    "communication",
    "other",
]


class KernelTime(Record):
    """A GPU's kernel or, on a CPU, an operator without the operators that it calls."""

    name: str
    kind: Kind
    operator: str | None = None
    """The one that launches most of its time. Null within a CUDA graph."""
    calls: int
    ms: float


class ModuleTime(Record):
    """A module without its children."""

    name: str
    """With * for a layer's number: the figures are of all layers together."""
    forward_ms: float
    backward_ms: float


class Synchronisation(Record):
    """The host waits for the GPU. On a CPU: it reads a tensor's value, for which it would."""

    line: str
    code: str | None = None
    calls: int
    in_own_code: bool = False
    """Else in an installed library."""


class Diagnosis(Record):
    rule: str
    """Such as launch-bound."""
    finding: str
    evidence: str
    command: str
    """It tests the remedy."""


class Profile(Record):
    unit: Literal["kernel", "operator"]
    kernel_ms: float
    """The sum over the kernels. Those that overlap on several streams all count."""
    busy_ms: float
    """The time in which any of them ran."""
    profiled_step_ms: float
    """The step under the profiler, which slows the host."""
    idle_share: float | None
    """1 - busy_ms / the row's step_ms, which is measured without the profiler. Null on a CPU."""
    launches: int
    """The host's calls that start work: a CUDA graph counts once. On a CPU, the outermost operators."""
    by_phase: dict[str, float]
    by_kind: dict[str, float]
    kernels: list[KernelTime]
    modules: list[ModuleTime]
    synchronisations: list[Synchronisation]
    diagnoses: list[Diagnosis]
    memory_snapshot: str | None = None
    """The file for pytorch.org/memory_viz."""
