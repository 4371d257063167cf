"""Figures and sizes in few characters."""

import math


def figure(value: float) -> str:
    """Three significant digits, or all those before the point."""
    if value <= 0:
        return "0"
    return f"{value:,.{min(4, max(0, 2 - math.floor(math.log10(value * 1.0005))))}f}"


def size(size_bytes: int | None) -> str:
    if size_bytes is None:
        return ""
    if size_bytes < 1000:
        return f"{size_bytes} B"
    unit, factor = next(
        (pair for pair in (("GB", 1e9), ("MB", 1e6)) if size_bytes >= pair[1] * 0.9995), ("kB", 1e3)
    )
    return f"{figure(size_bytes / factor)} {unit}"


def round_up(count: int, grain: int) -> int:
    return -(-count // grain) * grain
