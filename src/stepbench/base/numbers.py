"""Format numbers, sizes and lists of ranks compactly."""

import math
from collections.abc import Collection, Iterable


def format_number(value: float) -> str:
    """Format a number with three significant digits, or with all those before the point if that is more."""
    if value <= 0:
        return "0"
    return f"{value:,.{min(4, max(0, 2 - math.floor(math.log10(value * 1.0005))))}f}"


def size(size_bytes: int | None) -> str:
    """Format bytes with a decimal unit, such as `1.50 GB`."""
    if size_bytes is None:
        return ""
    if size_bytes < 1000:
        return f"{size_bytes} B"
    unit, factor = next(
        (pair for pair in (("GB", 1e9), ("MB", 1e6)) if size_bytes >= pair[1] * 0.9995), ("kB", 1e3)
    )
    return f"{format_number(size_bytes / factor)} {unit}"


def round_up(count: int, grain: int) -> int:
    return (count + grain - 1) // grain * grain


def ranges(numbers: Iterable[int]) -> str:
    """Format integers with runs collapsed, such as `0, 2–5`."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)


def named_ranks(ranks: Collection[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {ranges(ranks)}"
