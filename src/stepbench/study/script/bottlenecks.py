"""What slows a script besides its model's arithmetic, and about how much each remedy would save.

Each estimate takes one cause away, and leaves the rest of the step as it was measured. So they do not add up.
"""

import math
import os
from collections.abc import Iterator

from stepbench.results.row import Row
from stepbench.results.watch import Bottleneck, Cause, Watch

_MIN_SHARE = 0.05  # of the training time
_MIN_IDLE = 0.15  # of the step. NVML is too coarse for less


def bottlenecks(row: Row, watch: Watch) -> list[Bottleneck]:
    """Return the causes that are worth a remedy, the costliest first."""
    if not watch.has_phases() or not watch.mean_step_ms:
        return []
    whole_ms = watch.mean_step_ms + (watch.evaluation_between_steps_ms or 0) / watch.steps
    found = [
        Bottleneck(cause=cause, saved_ms=ms, speedup=whole_ms / (whole_ms - ms))
        for cause, ms in _savings(row, watch, watch.mean_step_ms)
        if _MIN_SHARE * whole_ms <= ms < whole_ms
    ]
    return sorted(found, key=lambda bottleneck: -bottleneck.saved_ms)


def _savings(row: Row, watch: Watch, step_ms: float) -> Iterator[tuple[Cause, float]]:
    ms = {phase: mean or 0.0 for phase, mean in watch.mean_ms.items()}
    parts, saving_ms = watch.other_parts_ms, (watch.saving_ms or 0) / watch.steps
    passes_ms = ms["forward"] + ms["backward"]
    yield from _loading(watch, step_ms, ms["data"])
    yield "copy", watch.copy_ms or 0.0
    yield "saving", saving_ms
    saved_in_evaluation = saving_ms - parts.get("saving", 0.0)
    yield "evaluation", (watch.evaluation_between_steps_ms or 0) / watch.steps - saved_in_evaluation

    idle_ms = 0.0 if watch.gpu_busy is None else passes_ms + ms["optimizer"] - watch.gpu_busy * step_ms
    if idle_ms >= _MIN_IDLE * step_ms:
        yield "launches", idle_ms
    else:  # shorter kernels help only a GPU that is kept busy
        yield "padding", passes_ms * (row.observed.get("padding") or 0)

    # Without its waits, Python would do this work while the GPU is still busy.
    own_code_ms = sum(part for name, part in parts.items() if name not in ("copy", "saving"))
    hidden_ms = min(sum((watch.gpu_waits_ms or {}).values()), own_code_ms + ms["data"])
    yield "gpu waits", hidden_ms
    if watch.mean_ms["forward"] is not None and own_code_ms > hidden_ms:  # else the model is a part of it
        yield "other", own_code_ms


def _loading(watch: Watch, step_ms: float, data_ms: float) -> Iterator[tuple[Cause, float]]:
    if not (loader := watch.loader):
        return
    restart_ms = loader.epoch_start_ms if loader.workers else 0.0
    yield "epoch start", restart_ms
    if not (waited_ms := data_ms - restart_ms) > 0 or step_ms <= data_ms:
        return
    # The time that one process takes for a step's batches. Workers that are waited for are always busy.
    loading_ms = loader.workers * (step_ms - restart_ms) or watch.host_data_ms or waited_ms
    needed = max(math.ceil(loading_ms / (step_ms - data_ms)), loader.workers + 1)
    loader.suggested_workers = max(min(needed, _cores()), loader.workers)
    remaining_ms = max(0.0, loading_ms / loader.suggested_workers - (step_ms - data_ms))
    has_room = loader.suggested_workers > loader.workers
    yield "loader", waited_ms - remaining_ms if has_room else waited_ms


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
