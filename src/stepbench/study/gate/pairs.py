"""Which row of the newer results answers to which of the older."""

import json
from dataclasses import dataclass

from stepbench.core.results import Results, Row

# The axes whose value an estimate's search finds, which then is part of the row's id.
_FOUND_BY = {"max_batch": ("batch",), "min_gpus": ("world_size", "parallel")}


@dataclass(frozen=True)
class Pair:
    old: Row | None
    new: Row | None
    baselines: tuple[Row, Row] | None = None  # the old row's baseline, in both results
    winner: bool = False  # of `tune`

    @property
    def row(self) -> Row:
        row = self.new or self.old
        assert row
        return row

    @property
    def same_set_up(self) -> bool:
        """A search may have found another. Its figures then differ by the search's choice, or its luck."""
        return bool(self.old and self.new and self.old.id == self.new.id)


def pair_rows(old: Results, new: Results) -> list[Pair]:
    """In the old order, and then the rows that are new."""
    if old.tuning and new.tuning:
        return _of_searches(old, new)
    baselines, before = _in_both(old.rows, new.rows), {row.id: row for row in old.rows}
    kept = {row.id: row for row in new.rows if row.id in before}
    added = {_question(row, new): row for row in new.rows if row.id not in before}
    pairs = []
    for row in before.values():
        if row.id in kept:
            pairs.append(Pair(row, kept[row.id], baselines.get(_baseline_id(row))))
        else:
            pairs.append(Pair(row, added.pop(_question(row, old), None)))
    return pairs + [Pair(None, row) for row in added.values()]


def _question(row: Row, results: Results) -> str:
    """The row without what a search has found. Otherwise a better answer would count as a missing row."""
    for search, found in _FOUND_BY.items():
        if results.settings.get(search) and getattr(row, search) in (0, row.variant.get(found[0])):
            return json.dumps([row.model, row.variant | dict.fromkeys(found)], sort_keys=True)
    return row.id


def _baseline_id(row: Row) -> str | None:
    return row.versus_baseline.baseline if row.versus_baseline else None


def _in_both(old: list[Row], new: list[Row]) -> dict[str | None, tuple[Row, Row]]:
    after = {row.id: row for row in new if row.step_ms}
    return {row.id: (row, after[row.id]) for row in old if row.step_ms and row.id in after}


def _of_searches(old: Results, new: Results) -> list[Pair]:
    """Noise steers a search, so a trial that it left out or cut short is no regression."""
    assert old.tuning and new.tuning
    tried = {row.id: row for row in new.rows if row.status != "timeout"}
    trials = [Pair(row, tried[row.id]) for row in old.rows if row.id in tried]
    if old.best is None:
        return trials
    baselines = _in_both(old.tuning.final, new.tuning.final).get(_baseline_id(old.best))
    return [Pair(old.best, new.best, baselines, winner=True), *trials]
