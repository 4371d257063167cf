"""What the NVIDIA driver knows: process memory, throttling, other users of the GPU, and energy."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any

import pynvml
import torch

POWER_CAP = "power cap"  # normal under load, so recorded but not warned about
_THROTTLE_BITS = {
    0x4: POWER_CAP,
    0x8: "hardware slowdown",
    0x20: "software thermal limit",
    0x40: "hardware thermal limit",
    0x80: "power brake",
}
_POLL_S = 0.005


def _ask(query: Callable[..., Any], *args: Any) -> Any | None:
    """Call an NVML function. Returns None if this driver, GPU or container does not support it."""
    try:
        return query(*args)
    except pynvml.NVMLError:
        return None


def throttle_names(bits: int) -> list[str]:
    return [name for bit, name in _THROTTLE_BITS.items() if bits & bit]


class Gpu:
    """One GPU as NVML sees it."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    @classmethod
    def open(cls, device: torch.device) -> "Gpu | None":
        """Return the GPU behind a CUDA device. None for a CPU, or if NVML is unavailable."""
        if device.type != "cuda":
            return None
        _ask(pynvml.nvmlInit)
        # By UUID: NVML's order of devices is not CUDA's.
        uuid = torch.cuda.get_device_properties(device).uuid
        handle = _ask(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{uuid}")
        return cls(handle) if handle else None

    def driver_version(self) -> str | None:
        return _ask(pynvml.nvmlSystemGetDriverVersion)

    def used_bytes(self) -> int | None:
        """Return the memory that all processes use, without what the driver reserves."""
        info = _ask(pynvml.nvmlDeviceGetMemoryInfo, self._handle, pynvml.nvmlMemory_v2)
        return int(info.used) if info else None

    def process_bytes(self) -> int | None:
        """Return this process's GPU memory.

        None in a container whose process ids the driver does not know.
        """
        return next((entry.usedGpuMemory for entry in self._processes() if entry.pid == os.getpid()), None)

    def other_processes(self) -> int:
        """Count the other processes on the GPU. Call it only once this process uses CUDA.

        It subtracts one instead of comparing ids, because in a container NVML may report the host's ids.
        """
        return max(0, len(self._processes()) - 1)

    def throttle(self) -> list[str] | None:
        """Return the reasons for which the GPU's clock is being lowered."""
        bits = _ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, self._handle)
        return None if bits is None else throttle_names(bits)

    def clock_mhz(self) -> int | None:
        return _ask(pynvml.nvmlDeviceGetClockInfo, self._handle, pynvml.NVML_CLOCK_SM)

    def mean_power_w(self, work: Callable[[], object]) -> float | None:
        """Run `work`, and return the mean power that the GPU drew meanwhile.

        NVML's energy counter advances in jumps, so this measures from one jump to another. The first jump is
        skipped, because it may include time before the work.
        """
        if self._energy_mj() is None:
            return None
        jumps: list[tuple[float, int]] = []
        done = threading.Event()

        def watch() -> None:
            last = self._energy_mj()
            while not done.wait(_POLL_S):
                energy = self._energy_mj()
                if energy is not None and energy != last:
                    jumps.append((time.perf_counter(), energy))
                    last = energy

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            work()
        finally:
            done.set()
            watcher.join()
        if len(jumps) < 3:
            return None
        (start, before), (end, after) = jumps[1], jumps[-1]
        return (after - before) / 1000 / (end - start)

    def _energy_mj(self) -> int | None:
        return _ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._handle)

    def _processes(self) -> list[Any]:
        return _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, self._handle) or []
