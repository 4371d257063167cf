"""What `tune` adds to the results."""

from typing import TYPE_CHECKING, Any

from pydantic import Field

from stepbench.core.record import Record

if TYPE_CHECKING:
    from stepbench.core.results import Row


class Contribution(Record):
    """One step from the baseline towards the winner, by the trials on either side of it."""

    changes: dict[str, Any]
    row: str
    """The id of the trial after it."""
    speedup: float
    memory_saved: float | None = None


class Tuning(Record):
    """What `tune` found beside the winner. The results' rows are its trials."""

    space: dict[str, list[Any]]
    """The values of each axis that was searched."""
    set_ups: int
    defaults: str
    """The id of the set-up with each axis's first value."""
    baseline: str | None = None
    """The same, or if that does not run and fit, the id of the first trial that does."""
    final: list["Row"] = Field(default_factory=list)
    """The baseline and the leader, measured again in fresh processes."""
    proven: bool = False
    """Whether that was completed, in more than one round."""
    job_s: dict[str, float] = Field(default_factory=dict)
    """With --train-steps, the time of the whole job under each of those two."""
    contributions: list[Contribution] = Field(default_factory=list)
    frontier: list[str] = Field(default_factory=list)
    """The ids of the trials that no other beats in both time and peak, from the fastest on."""
    over_cap: list[str] = Field(default_factory=list)
    """The ids of the trials that ran, but took more memory than was allowed."""
    lost: dict[str, str] = Field(default_factory=dict)
    """Why, by id."""
    skipped: dict[str, str] = Field(default_factory=dict)
    """Why a value was not tried together with the leader's others."""
    training_arguments: dict[str, Any] | None = None
    not_in_trainer: list[str] = Field(default_factory=list)
    """The parts of the winner that TrainingArguments cannot express."""
    script: str | None = None
    """The file of --emit."""


def needs_check(row: "Row") -> bool:
    """Of a proof's rows, all but an uncompiled baseline, which is what others are held to."""
    return bool(row.versus_baseline) or row.variant["compile"] != "off"


def is_unchecked(row: "Row") -> bool:
    return needs_check(row) and row.check.verdict == "skipped"
