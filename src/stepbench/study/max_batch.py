"""The search for the largest batch that is sure to fit."""

from stepbench.study.estimator import Estimate

LIMIT = 2**20
_GROWTH = 16
_LIKELY_SHARE = 0.9  # of the GPU, up to which a peak fits beside the allocator's slack


def smallest_batch(estimate: Estimate) -> int:
    """Batch normalisation, for one, refuses a single sample."""
    return 1 if estimate({"batch": 1}).status == "ok" else 2


def largest_batch(estimate: Estimate, start: int, capacity: int) -> int:
    """It fits and the next one does not. 0 if the smallest is too much."""
    peaks: dict[int, int] = {}

    def fits(batch: int) -> bool:
        row = estimate({"batch": batch})
        if row.memory.peak_bytes:
            peaks[batch] = row.memory.peak_bytes
        return row.fits == "yes"

    def reaching(goal: float, one: int, other: int) -> float | None:
        """Along the line through two batches' peaks."""
        if one not in peaks or peaks.get(other, 0) <= peaks[one]:
            return None
        return one + (goal - peaks[one]) * (other - one) / (peaks[other] - peaks[one])

    if fits(start):
        before, low, high = 0, start, 0
        while not high and low < LIMIT:
            beyond = reaching(capacity, before, low) or low * _GROWTH
            guess = min(max(int(beyond), low) + 1, low * _GROWTH, LIMIT)
            before, low, high = (low, guess, 0) if fits(guess) else (before, low, guess)
    elif start > (least := smallest_batch(estimate)) and fits(least):
        low, high = least, start
    else:
        return 0

    goals = [capacity, _LIKELY_SHARE * capacity]  # two guesses close in, and bisection does the rest
    while high - low > 1:
        likely = reaching(goals.pop(), low, high) if goals else None
        guess = min(max(int(likely or (low + high) // 2), low + 1), high - 1)
        low, high = (guess, high) if fits(guess) else (low, guess)
    return low
