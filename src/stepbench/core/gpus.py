"""Datasheet rates of GPUs, for MFU."""

from typing import NamedTuple


class Peaks(NamedTuple):
    """Dense TFLOP/s, without sparsity."""

    bf16: float | None
    fp16: float
    tf32: float | None
    fp32: float


_A100 = Peaks(312, 312, 156, 19.5)

# Keyed by the exact name that the driver reports: an L4, an L40 and an L40S differ, and so do an
# A10 and an A10G.
_PEAKS = {
    "NVIDIA H100 80GB HBM3": Peaks(989.4, 989.4, 494.7, 66.9),
    "NVIDIA H100 PCIe": Peaks(756, 756, 378, 51.2),
    "NVIDIA H100 NVL": Peaks(835.5, 835.5, 417.5, 60),
    "NVIDIA H200": Peaks(989, 989, 494.5, 67),
    "NVIDIA B200": Peaks(2250, 2250, 1100, 75),
    "NVIDIA A100-SXM4-80GB": _A100,
    "NVIDIA A100-SXM4-40GB": _A100,
    "NVIDIA A100 80GB PCIe": _A100,
    "NVIDIA A100-PCIE-40GB": _A100,
    "NVIDIA L40S": Peaks(362.05, 362.05, 183, 91.6),
    "NVIDIA L4": Peaks(121, 121, 60, 30.3),
    "NVIDIA A10": Peaks(125, 125, 62.5, 31.2),
    "NVIDIA GeForce RTX 4090": Peaks(165.2, 165.2, 82.6, 82.6),  # with fp32 accumulation
    "Tesla T4": Peaks(None, 65, None, 8.1),
}


def peak_tflops(device_name: str | None, precision: str | None) -> float | None:
    """The rate for a precision such as `bf16-mixed`, or None where either is not known."""
    peaks = _PEAKS.get(device_name or "")
    return peaks._asdict().get((precision or "").partition("-")[0]) if peaks else None
