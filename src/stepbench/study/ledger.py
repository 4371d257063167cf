"""The rows of a study so far: takes in each process's outcome and keeps what follows from it current."""

from collections.abc import Mapping, Sequence

from stepbench.axes import group_key
from stepbench.core.job import Outcome
from stepbench.core.means import geometric_means
from stepbench.core.results import Check, Results, Row, Status
from stepbench.core.stats import MIN_ROUNDS, Rule
from stepbench.core.summary import summarize
from stepbench.study import schedule
from stepbench.study.check import check_group, has_partner
from stepbench.study.compare import compare
from stepbench.study.grid import Planned

_EDITED = "its source was edited between rounds, so its figures may mix two models. Run it anew."


class Ledger:
    """A row that has not run yet is `ok` and has no processes. It stays out of the results until it has."""

    def __init__(
        self, results: Results, planned: Sequence[Planned], rounds: int | None, earlier: Results | None
    ):
        self._results = results
        self._rule = stopping_rule(rounds, earlier)
        self._gave_up_checking: set[str] = set()
        results.settings["sequential"] = self._rule.sequential
        # A row that ran out of time gets another chance.
        kept = {row.id: row for row in (earlier.rows if earlier else ()) if row.status != "timeout"}
        self.planned = {entry.id: entry for entry in planned}
        self.rows = [kept.get(entry.id) or entry.blank_row() for entry in planned]
        # Only an interrupted round is finished. A new row would be paired with a baseline from another day.
        self._old_round = self.last_round if any(row.processes for row in self.rows) else None
        self._interrupted = set(earlier.unfinished if earlier else ())
        self._groups: dict[tuple[object, ...], list[Row]] = {}
        for row in self.rows:
            self._groups.setdefault(self._key(row), []).append(row)
        for group in self._groups.values():
            for row in _measured(group):
                self._summarize(row)
            check_group(_measured(group))
            compare(_measured(group), self._rule)
        self._publish()

    @property
    def last_round(self) -> int:
        return max((process.round for row in self.rows for process in row.processes), default=0)

    def waiting(self, round_index: int) -> list[Row]:
        """The rows that still have to run in a round, in order. A group's rows stay close in time."""
        return [
            row
            for group in self._groups.values()
            for row in schedule.in_order(schedule.due(_alive(group), self._rule, round_index), round_index)
            if all(process.round != round_index for process in row.processes)
            and (round_index != self._old_round or row.id in self._interrupted)
        ]

    def processes_owed(self, round_index: int) -> dict[str, int]:
        """The fewest processes that each row still needs."""
        least = self._rule.rounds or MIN_ROUNDS
        owed = {row.id: max(0, least - len(row.processes)) for row in _alive(self.rows)}
        return owed | {row.id: max(1, owed[row.id]) for row in self.waiting(round_index)}

    def needs_fingerprint(self, row: Row) -> bool:
        lacking = row.status == "ok" and not (row.fingerprint or row.failed_check)
        wanted = lacking and row.id not in self._gave_up_checking
        return wanted and has_partner(row, _alive(self._groups[self._key(row)]))

    def record(self, row: Row, round_index: int, outcome: Outcome) -> None:
        first = not row.processes
        if outcome.row is None:
            when = "" if first else f"in round {round_index + 1}, after {len(row.processes)} good: "
            self._fail(row, outcome.status, f"{when}{outcome.reason}")
            row.log = outcome.log
        else:
            outcome.row.processes[0].round = round_index
            if first:
                _become(row, outcome.row)
            else:
                row.processes += outcome.row.processes
                then, now = (one.observed.get("source_digest") for one in (row, outcome.row))
                edited = [_EDITED] if then not in (None, now) else []
                row.warnings = list(dict.fromkeys(row.warnings + outcome.row.warnings + edited))
            row.fingerprint = row.fingerprint or outcome.fingerprint
            if self.needs_fingerprint(row):
                row.check.reason = "the run was stopped before its check."
            self._summarize(row)
        self._refresh(row, recheck=first or outcome.row is None or outcome.fingerprint is not None)

    def record_check(self, row: Row, outcome: Outcome) -> None:
        row.fingerprint = outcome.fingerprint
        if outcome.fingerprint is None:
            self._gave_up_checking.add(row.id)
            row.check = Check(verdict="skipped", reason=f"the check's own process failed: {outcome.reason}")
        self._refresh(row, recheck=True)

    def close_unmeasured(self, stopped_after_s: Mapping[str, float]) -> None:
        """At the time limit. The mapping has the row that was running, by id."""
        unfinished = self._results.unfinished
        for row in _alive(self.rows):
            if not row.processes:
                seconds = stopped_after_s.get(row.id)
                when = "before it had run" if seconds is None else f"{seconds:.0f} s into its first process"
                self._fail(row, "timeout", f"--time-limit was reached {when}.")
        self._publish()
        self._results.unfinished = unfinished

    def _key(self, row: Row) -> tuple[object, ...]:
        return group_key(row.model, self.planned[row.id].variant)

    def _summarize(self, row: Row) -> None:
        summarize(row, self._rule, self._results.environment.get("device_name"))
        copy_rate = self._results.environment.get("copy_gb_per_s")
        row.share_of_copy_rate = row.gb_per_s / copy_rate if row.gb_per_s and copy_rate else None

    def _fail(self, row: Row, status: Status, reason: str) -> None:
        """Earlier rounds keep their raw samples, but a failed row states no figure."""
        failed = self.planned[row.id].blank_row()
        failed.status, failed.reason, failed.processes = status, reason, row.processes
        _become(row, failed)

    def _refresh(self, row: Row, recheck: bool) -> None:
        group = _measured(self._groups[self._key(row)])
        if recheck:
            check_group(group)
        compare(group, self._rule)
        self._publish()

    def _publish(self) -> None:
        self._results.rows = [row for row in self.rows if row.processes or row.status != "ok"]
        if self._results.command == "optim":
            self._results.geometric_means = geometric_means(self._results.rows)
        last = self.last_round
        owed = self.processes_owed(last if self.waiting(last) else last + 1)
        self._results.unfinished = [row.id for row in self.rows if owed.get(row.id)]


def stopping_rule(rounds: int | None, earlier: Results | None) -> Rule:
    # Asking for more rounds after seeing the figures is adaptive stopping too.
    looked = earlier is not None and (
        earlier.settings.get("sequential") or earlier.settings.get("rounds") != rounds
    )
    return Rule(rounds, sequential=rounds is None or bool(looked))


def _become(row: Row, other: Row) -> None:
    for name, value in other:
        setattr(row, name, value)


def _alive(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.status == "ok"]


def _measured(rows: Sequence[Row]) -> list[Row]:
    return [row for row in _alive(rows) if row.processes]
