"""The messages between the parent and a worker."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field

from stepbench.core.gpus import Target
from stepbench.core.model_spec import Kind, ModelSpec
from stepbench.core.results import Fingerprint, Row, Status, Variant
from stepbench.core.settings import Settings
from stepbench.core.torchrun import Torchrun


class MachineJob(BaseModel):
    """Find out what planning needs to know from torch, and reject what cannot work."""

    task: Literal["machine"] = "machine"
    settings: Settings
    optimizers: list[str]
    optimizer_args: list[dict[str, Any]]
    copy_rate: bool = False
    torchrun: Torchrun | None = None
    target: Target | None = None  # stands in for this machine's device


class ModelJob(BaseModel):
    """The same for one model."""

    task: Literal["model"] = "model"
    settings: Settings
    model: ModelSpec
    sets: list[dict[str, Any]]
    fed: bool  # whether it needs inputs and a loss
    target: Target | None = None


class DoctorJob(BaseModel):
    task: Literal["doctor"] = "doctor"


class _OfARow(BaseModel):
    settings: Settings
    id: str
    model: ModelSpec
    variant: Variant


class _ForRanks(_OfARow):
    """Under torchrun, where the ranks meet."""

    torchrun: Torchrun | None = None
    number: int = 0  # of its announcement


class RowJob(_ForRanks):
    """One process of one row. The task `check` takes the fingerprint and times nothing."""

    task: Literal["time", "check"] = "time"
    inspect: bool = True  # also measure what is the same in every round: memory, kernels, FLOPs
    fingerprint: bool = False
    cold: bool = True  # the row's compiler caches are still empty
    cache: str | None = None  # names compiler caches to use in place of the row's own
    allocator_bytes: int | None = None  # the most that the timed step may take of a GPU


class EstimateJob(_OfARow):
    task: Literal["estimate"] = "estimate"
    target: Target


class GraphJob(_OfARow):
    task: Literal["graph"] = "graph"


class ProfileJob(_ForRanks):
    task: Literal["profile"] = "profile"
    given: list[str]  # the axes, and
    flags: list[str]  # the settings, that a remedy's command must repeat


StepJob = RowJob | ProfileJob


class Announcement(BaseModel):
    job: StepJob | None  # None ends the command
    modules: list[str] = Field(default_factory=list)  # worth importing once for all workers
    number: int = 0


class AnnounceJob(BaseModel):
    task: Literal["announce"] = "announce"
    torchrun: Torchrun
    announcement: Announcement


class ListenJob(BaseModel):
    task: Literal["listen"] = "listen"
    torchrun: Torchrun


Job = MachineJob | ModelJob | DoctorJob | StepJob | EstimateJob | GraphJob | AnnounceJob | ListenJob


class ModelFacts(BaseModel):
    defaults: dict[str, Any]  # for each shape axis that the model takes
    set_keys: list[str] | None  # None: any key
    digest: str  # of the file or config that defines it
    is_function: bool = False
    may_bring_optimizer: bool = False
    max_seq: int | None = None
    max_seq_key: str | None = None
    attention: str | None = None
    attention_names: list[str] = Field(default_factory=list)  # those that transformers knows
    module_names: list[str] | None = None  # None: not known before the model is built


class Described(BaseModel):
    kind: Kind  # a bare name's is settled now
    facts: list[ModelFacts]  # one for each of the job's sets
    imported: list[str]  # worth importing once for all workers


class OptimizerFacts(BaseModel):
    arguments: list[str]
    implementations: list[str]  # on this device, best first


class Room(BaseModel):
    """How many ranks can run here."""

    most: int
    limit: str  # why no more
    usual: int = 1


class Facts(BaseModel):
    device: str
    bf16: bool
    gpu: Target | None = None
    room: Room | None = None  # an estimate has no limit
    environment: dict[str, Any]
    optimizers: dict[str, OptimizerFacts]


@dataclass(frozen=True)
class Context:
    """What an axis may consult to settle its value for one row."""

    model_name: str
    model: ModelFacts
    facts: Facts
    given: frozenset[str]  # the axes that the user named


class Finding(BaseModel):
    """One line of `stepbench doctor`."""

    name: str
    ok: bool
    detail: str


class Outcome(BaseModel):
    status: Status = "ok"
    reason: str | None = None
    bad_input: bool = False
    log: str | None = None
    facts: Facts | None = None
    described: Described | None = None
    findings: list[Finding] = Field(default_factory=list)
    row: Row | None = None
    fingerprint: Fingerprint | None = None
    code: str | None = None
    announcement: Announcement | None = None
