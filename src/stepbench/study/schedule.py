"""Which rows run in a round, and in what order."""

from collections.abc import Sequence

from stepbench.core.results import Row
from stepbench.core.stats import Rule, log_time
from stepbench.study.compare import log_ratios


def due(group: Sequence[Row], rule: Rule, round_index: int) -> list[Row]:
    """The rows that the earlier rounds left unsettled, with their baseline. `group` holds no failed row."""
    if not group:
        return []
    baseline, *others = group
    if not others:
        times = [log_time(process.step_ms) for process in baseline.processes if process.round < round_index]
        return [] if rule.lone_row_settled(times) else [baseline]
    unsettled = [
        row for row in others if not rule.comparison_settled(log_ratios(baseline, row, before=round_index))
    ]
    return [baseline, *unsettled] if unsettled else []


def in_order(rows: Sequence[Row], round_index: int) -> list[Row]:
    """Forwards or backwards by the Thue–Morse sequence: AB BA BA AB BA AB AB BA.

    It cancels steady drift as alternation does, but has no period for a periodic load to lock on to.
    """
    return list(reversed(rows) if round_index.bit_count() % 2 else rows)
