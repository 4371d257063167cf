"""A set-up that has been tried."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from stepbench.axes import uses_compiler
from stepbench.core.results import Row, Variant
from stepbench.study.grid import Planned
from stepbench.study.tuning.space import Choice

_LATER_SHARE = 0.5  # of a first process, which also inspects, and checks or compiles; until one is seen


def is_costly(variant: Variant) -> bool:
    return uses_compiler(variant) or variant["compile"] == "fx"


@dataclass(eq=False)
class Trial:
    choice: Choice
    planned: Planned
    row: Row
    excess: str | None = None  # over the memory that is allowed
    seconds: list[float] = field(default_factory=list)  # that its processes took in this run

    @property
    def can_win(self) -> bool:
        return self.row.status == "ok" and not (self.excess or self.row.failed_check)

    @property
    def is_too_large(self) -> bool:
        killed = self.row.status == "crashed" and "SIGKILL" in (self.row.reason or "")
        return self.row.status == "oom" or killed or bool(self.excess)

    @property
    def is_costly(self) -> bool:
        return is_costly(self.planned.variant)

    @property
    def first_s(self) -> float:
        """A resumed trial has only its own samples to go by."""
        if self.seconds or not self.row.processes:
            return next(iter(self.seconds), 0.0)
        process = self.row.processes[0]
        return 2 * (sum(process.warmup_ms) + sum(process.step_ms)) / 1000

    @property
    def later_s(self) -> float:
        return max(self.seconds[1:], default=self.first_s * _LATER_SHARE)


def path(baseline: Trial, winner: Trial) -> Iterator[Choice]:
    """The set-ups between them, a change at a time. Compiling comes last, so that they are cheap to try."""
    choice = baseline.choice
    for name in sorted(
        choice, key=lambda name: (name == "compile", name == "batch", name != "checkpointing")
    ):
        if choice[name] != winner.choice[name]:
            choice = choice | {name: winner.choice[name]}
            yield choice
