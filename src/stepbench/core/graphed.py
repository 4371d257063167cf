"""What `graph` adds to a row."""

from typing import Literal

from pydantic import Field

from stepbench.core.record import Record

Role = Literal["traced", "update", "recompute", "offload", "communicate", "bookkeeping"]


class GraphNode(Record):
    """One operator. Its time and scratch memory are measured with it running alone."""

    name: str
    """As in the graph's code."""
    operator: str
    phase: str
    module: str
    role: Role
    time_ms: float | None
    """Null where it could not run alone."""
    made_bytes: int
    """Of its results. A view or a write in place makes none."""
    scratch_bytes: int


class GraphTensor(Record):
    """One storage, with all its views. Uses are positions among the graph's nodes."""

    name: str
    kind: Literal["parameter", "buffer", "batch", "optimizer_state", "gradient", "activation", "temporary"]
    size_bytes: int
    shape: list[int]
    dtype: str
    module: str | None = None
    made_at: int | None = None
    """Null for the graph's inputs, which are live throughout."""
    freed_at: int | None = None
    last_forward_use: int | None = None
    """Null for an activation that is recomputed, or has come back from the host."""
    first_backward_use: int | None = None
    idle_ms: float | None = None
    """The nodes' time between those two."""


class Graph(Record):
    """The whole step as one graph. Peaks and the timeline are predictions."""

    peak_bytes: int
    peak_at: int
    """The position of the node in which the peak falls."""
    at_peak: dict[str, int]
    """Each kind of tensor at that moment. They add up to the peak."""
    time_ms: float
    """The sum over the nodes."""
    planning_s: float
    """What tracing and fitting the budget took."""
    budget_bytes: int | None = None
    plain_peak_bytes: int
    """The peak without a budget."""
    recomputed_ms: float = 0.0
    early_update: bool = False
    """Whether weights are updated, and their gradients freed, during the backward pass."""
    offloaded_bytes: int = 0
    timeline: list[int] = Field(repr=False)
    """The live bytes while each node runs."""
    nodes: list[GraphNode] = Field(repr=False)
    tensors: list[GraphTensor] = Field(repr=False)
    code_file: str | None = None
    """From the folder of the results."""
