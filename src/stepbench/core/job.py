"""The messages between the parent and a worker."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field

from stepbench.core.model_spec import ModelSpec
from stepbench.core.results import Fingerprint, Row, Status, Variant
from stepbench.core.settings import Settings


class DescribeJob(BaseModel):
    """Find out what planning needs to know from torch, and reject what cannot work."""

    task: Literal["describe"] = "describe"
    settings: Settings
    models: list[ModelSpec]
    sets: list[dict[str, Any]]
    optimizers: list[str]
    optimizer_args: list[dict[str, Any]]


class DoctorJob(BaseModel):
    task: Literal["doctor"] = "doctor"


class RowJob(BaseModel):
    """One process of one row. The task `check` takes the fingerprint and times nothing."""

    task: Literal["time", "check"] = "time"
    settings: Settings
    id: str
    model: ModelSpec
    variant: Variant
    inspect: bool = True  # also measure what is the same in every round: memory, kernels, FLOPs
    fingerprint: bool = False
    cold: bool = True  # the row's compiler caches are still empty


Job = DescribeJob | DoctorJob | RowJob


class ModelFacts(BaseModel):
    defaults: dict[str, Any]  # for each shape axis that the model takes
    set_keys: list[str] | None  # None: any key
    digest: str  # of the file or config that defines it
    is_function: bool = False
    max_seq: int | None = None
    max_seq_key: str | None = None
    attention: str | None = None
    module_names: list[str] | None = None  # None: not known before the model is built


class OptimizerFacts(BaseModel):
    arguments: list[str]
    implementations: list[str]  # on this device, best first


class Facts(BaseModel):
    device: str
    bf16: bool
    environment: dict[str, Any]
    models: dict[str, list[ModelFacts]]  # one for each of the job's sets
    optimizers: dict[str, OptimizerFacts]
    attention_names: list[str] | None  # None: transformers was not needed
    imported: list[str] = Field(default_factory=list)  # worth importing once for all workers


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
    findings: list[Finding] = Field(default_factory=list)
    row: Row | None = None
    fingerprint: Fingerprint | None = None
