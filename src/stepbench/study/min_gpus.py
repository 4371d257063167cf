"""The search for the smallest world that is sure to fit."""

import math

from stepbench.core.results import Row
from stepbench.study.estimator import Estimate

LIMIT = 1024
_GROWTH = 8
_SHARDED = ("parameters", "gradients", "optimizer_state")
# Shares of the allocator's room. A peak above the first never fits, and the others are aimed at in turn.
_TOO_FULL, _LIKELY = 0.98, (0.9, 0.8, 0.7)


def state_bytes(row: Row) -> int:
    return sum(row.memory.by_kind.get(kind) or 0 for kind in _SHARDED)


def smallest_world(estimate: Estimate, capacity: int) -> Row:
    """The row of a world that fits where one rank fewer does not. Else the last that was tried."""
    tried = [estimate({"world_size": 1})]
    low, high = 0, 0  # the most ranks that do not fit, and the fewest that do
    goals = list(_LIKELY)
    while (row := tried[-1]).status == "ok":
        ranks, room = row.variant["world_size"], _room(row, capacity)
        low, high = (low, ranks) if row.fits == "yes" else (ranks, high)
        if high == low + 1:
            return estimate({"world_size": high})
        if high:
            guess = math.floor(_reaching(_TOO_FULL * room, tried) or 0) if low == 1 else 0
            guess = min(guess if guess > low else max(round(math.sqrt(low * high)), low + 1), high - 1)
        elif ranks == LIMIT or _is_hopeless(row, room):
            break
        else:
            likely = _reaching(goals.pop(0) * room, tried) if goals else None
            guess = min(max(math.ceil(likely or ranks * _GROWTH), ranks + 1), LIMIT)
        tried.append(estimate({"world_size": guess}))
    return row


def _room(row: Row, capacity: int) -> int:
    return capacity - (row.memory.process_bytes or 0) + (row.memory.reserved_bytes or 0)


def _is_hopeless(row: Row, room: int) -> bool:
    """More ranks shrink only FSDP2's shards, and the update's temporaries, which are no larger."""
    return row.variant["parallel"] != "fsdp" or (row.memory.peak_bytes or 0) - 2 * state_bytes(row) > room


def _reaching(goal: float, tried: list[Row]) -> float | None:
    """The world size at which each phase's peak, as a + b / size, has fallen to the goal."""
    last, sizes = tried[-1], []
    ranks = last.variant["world_size"]
    for phase, peak in last.memory.by_phase.items():
        if not peak:
            continue
        if len(tried) == 1:
            shared = float(min(state_bytes(last), peak))
        else:
            before = tried[-2]
            fall = (before.memory.by_phase[phase] or 0) - peak
            shared = fall / (1 / before.variant["world_size"] - 1 / ranks)
        if (left := goal - peak + shared / ranks) <= 0:
            return None
        sizes.append(shared / left)
    return max(1.0, *sizes)
