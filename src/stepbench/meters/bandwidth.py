"""How fast the device copies its own memory: the ceiling for a step that only streams tensors."""

import statistics

import torch

from stepbench.meters.clock import Mark, StepClock

_BYTES = {"cuda": 2**30, "cpu": 2**28}  # far beyond the caches
_COPIES = 9


def copy_gb_per_s(device: torch.device) -> float | None:
    """Bytes read and bytes written both count. None if the device has no room."""
    try:
        source = torch.ones(_BYTES[device.type] // 4, dtype=torch.float32, device=device)
        target = source.clone()
    except torch.OutOfMemoryError:
        return None

    def copy(mark: Mark) -> None:
        target.copy_(source)

    clock = StepClock(device)
    clock.run(copy, _COPIES)
    return 2 * source.nbytes / statistics.median(clock.read()["step"]) / 1e6
