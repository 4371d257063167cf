"""The limits behind an estimate's `fits`, and the ways to weaken or withhold it."""

from stepbench.base.gpus import CONTEXT_BYTES, Target
from stepbench.results.row import Fits, Memory, Row, Variant

SURE_SHARE = 0.98  # of the GPU's memory, within which a process fits


def least_context(target: Target) -> int:
    """Return a low estimate of the CUDA context's size."""
    return CONTEXT_BYTES * (3 if target.capability >= (9, 0) else 1) // 4  # small GPUs need less


def cannot_fit(tensor_bytes: int, target: Target) -> bool:
    """Whether tensors of this size are sure not to fit the target."""
    return target.memory_bytes is not None and tensor_bytes + least_context(target) > target.memory_bytes


def with_uncertainty(fits: Fits | None, memory: Memory, target: Target, less: int, more: int) -> Fits | None:
    """Weaken the verdict, so that it holds if the real step needs up to `less` fewer or `more` more bytes."""
    most = (memory.process_bytes or 0) + more
    if fits == "yes" and more and most > SURE_SHARE * (target.memory_bytes or 0):
        return "marginal"
    if fits == "no" and not cannot_fit((memory.peak_bytes or 0) - less, target):
        return "marginal"
    return fits


def withhold_verdict(row: Row, stand_ins: Variant, reason: str, target: Target) -> None:
    """Mark the row as estimated with `stand_ins` in place of its own options, and make `fits` unknown.

    The real step shares only its parameters and optimizer state with the estimated one. So `fits` is "no" if
    those alone are too large. `reason` says why the real step was not simulated.
    """
    row.observed["estimated_as"], row.observed["untimed"] = stand_ins, reason
    if row.fits:
        row.observed["stand_in_fits"] = row.fits
    row.fits = "no" if cannot_fit(row.memory.bytes_of("parameters", "optimizer_state"), target) else None
