"""The utilization and power of the script's GPU. The parent asks NVML, at no cost to the script."""

import contextlib
import time
from typing import Any

import pynvml

from stepbench.spec.watch_protocol import StepReport

_PERIOD_S = 0.2
SETTLING_S = 1.0  # a reading averages over up to this long


class GpuLoad:
    """Reads NVML as steps arrive, whenever the time that a reading covers had only measured steps."""

    def __init__(self, uuid: str | None) -> None:
        self._handle: Any = None
        self._steady_ms = self._due = 0.0
        self._sums: dict[str, tuple[float, int]] = {}
        self._latest: dict[str, float] = {}
        if uuid:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")

    def add(self, step: StepReport) -> None:
        is_steady = step.kind == "measured" and not step.evaluation_ms
        self._steady_ms = self._steady_ms + sum(ms or 0 for ms in step.phases_ms) if is_steady else 0.0
        if self._handle is None or self._steady_ms < SETTLING_S * 1000 or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _PERIOD_S
        with contextlib.suppress(pynvml.NVMLError):  # as for a MIG instance
            self._note("busy", pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu / 100)
        with contextlib.suppress(pynvml.NVMLError):
            self._note("watts", pynvml.nvmlDeviceGetPowerUsage(self._handle) / 1000)

    def mean(self, name: str) -> float | None:
        """The mean of `busy` or `watts`, if there was a reading."""
        total, count = self._sums.get(name, (0.0, 0))
        return total / count if count else None

    def only_latest(self) -> "GpuLoad":
        load = GpuLoad(None)
        load._sums = {name: (value, 1) for name, value in self._latest.items()}
        return load

    def _note(self, name: str, value: float) -> None:
        total, count = self._sums.get(name, (0.0, 0))
        self._sums[name], self._latest[name] = (total + value, count + 1), value
