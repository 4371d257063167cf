"""Sum what a step spends around its passes: the parts of "other", copies, waits, saving and the loader."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from stepbench.script.timeline.segments import Segment
from stepbench.spec.watch_protocol import STEP_PHASES

_AFTER = {phase: f"after {phase}" for phase in STEP_PHASES}


def _sums() -> defaultdict[str, float]:
    return defaultdict(float)


@dataclass(slots=True)
class Overheads:
    """The sums of one step, in milliseconds. `StepReport` describes them."""

    other: defaultdict[str, float] = field(default_factory=_sums)
    copies: defaultdict[str, float] = field(default_factory=_sums)
    waits: defaultdict[str, float] = field(default_factory=_sums)
    copied_bytes: int = 0
    saving_ms: float = 0.0
    epoch_start_ms: float = 0.0
    workers: int | None = None

    def add(self, segment: Segment, ms: float, after: str) -> None:
        """Add a segment that took `ms` of the step. `after` is the latest phase that was not other."""
        place = _AFTER[after] if segment.phase == "other" else str(segment.phase)
        # A GPU may still work on earlier kernels as the segment begins. Only its last `ms` then count.
        rest = ms
        for name, began_ms, ended_ms in segment.activities:
            own = min(rest, max(0.0, ended_ms - max(began_ms, segment.host_ms - ms)))
            self.saving_ms += own if name == "saving" else 0.0
            if segment.phase == "other":
                self.other[name] += own
                rest -= own
        if segment.phase == "other":
            self.other[place] += rest
        elif segment.phase == "data":
            self.workers = segment.workers
            self.epoch_start_ms += ms if segment.opens or segment.is_first else 0.0
        elif segment.phase in ("evaluation", "unwatched"):
            return
        for copy in segment.copies:
            self.copies[place] += copy.ms or 0.0
            self.copied_bytes += copy.nbytes
            if (waited := copy.host_ms - (copy.ms or 0.0)) > 0:  # a blocking copy first waits for the GPU
                self.waits[copy.line] += waited
        for line, waited in segment.waits:
            self.waits[line] += waited

    def fields(self, saw_transfers: bool) -> dict[str, Any]:
        """The fields of a `StepReport`."""
        transfers = {"copies": self.copies, "copied_bytes": self.copied_bytes, "waits": self.waits}
        loader = {"workers": self.workers, "epoch_start_ms": self.epoch_start_ms}
        return {
            "other": self.other,
            "saving_ms": self.saving_ms,
            **loader,
            **(transfers if saw_transfers else {}),
        }
