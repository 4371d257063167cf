"""How quick the host is just now. A shared one's speed moves, with no load that this machine can see."""

import statistics
import timeit

_REPEATS = 9


def _work() -> None:
    """Plain Python, so that a slower PyTorch cannot pass for a slower host. Saved results rely on it."""
    sorted({str(number): (number, [number]) for number in range(3000)}.items())


def yardstick_ms() -> float:
    return round(1000 * statistics.median(timeit.repeat(_work, number=1, repeat=_REPEATS)), 4)
