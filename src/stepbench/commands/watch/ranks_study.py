"""`watch` under torchrun: each rank watches its own script, and rank 0 reports on all."""

import contextlib
import time
from collections.abc import Callable

from stepbench.commands.watch.rank_relay import RankRelay
from stepbench.commands.watch.stragglers import mark_stragglers
from stepbench.commands.watch.study import WatchStudy
from stepbench.results.results import Results
from stepbench.results.row import Row
from stepbench.spec.torchrun import Torchrun
from stepbench.study.script.process import GRACE_S

_RELAY_START_S = 90  # to import torch and reach the store
_NORMAL_WAIT_S = GRACE_S + 10  # for the other scripts to end, when all has gone well
# torchrun sends SIGKILL 30 s after its signal, and these four must fit in that.
_ENDING_S = 12  # for our own script to end
_FAILURE_WAIT_S = 4  # for the others, which after a failure may be stuck in a collective
_ANSWER_S = 8
_CLOSING_S = 2
_POLL_S = 0.1


def watch_rank(study: WatchStudy, torchrun: Torchrun, publish: Callable[[Results], None]) -> Results:
    """Watch this rank's script, and return this rank's own results.

    Rank 0 publishes the rows of all ranks. Another rank publishes only if its row did not reach rank 0.
    """
    # Keep catching signals to the end: after a rank has failed, torchrun's comes just as rank 0 reports.
    study.script.catch_signals()
    if torchrun.world_size == 1:
        publish(own := study.run())
        return own
    with contextlib.closing(RankRelay()) as relay:
        return _Rank(study, torchrun, relay, publish).run()


class _Rank:
    """One rank's part in the report: rank 0 collects the rows, and the others deliver theirs."""

    def __init__(
        self, study: WatchStudy, torchrun: Torchrun, relay: RankRelay, publish: Callable[[Results], None]
    ) -> None:
        self._study, self._torchrun, self._relay, self._publish = study, torchrun, relay, publish
        self._received: dict[str, object] = {}
        self._rows: dict[int, Row] = {}
        self._reported = False

    def run(self) -> Results:
        own = self._study.run(self._poll)
        if not self._reported:
            self._report(own)
        return own

    def _poll(self) -> None:
        """While the script runs, report early if rank 0 asks, or if the script is slow to obey a signal."""
        if not self._reported:
            self._receive(0)
            told = self._study.script.told_to_end
            if "asked" in self._received or (told and time.monotonic() - told > _ENDING_S):
                self._report(self._study.so_far())

    def _report(self, own: Results) -> None:
        """Deliver this rank's row or, on rank 0, collect all rows and publish them."""
        self._reported = True
        if self._torchrun.rank:
            self._deliver(own)
        else:
            self._publish(own.model_copy(update={"rows": self._collect(own.rows[0])}))

    def _deliver(self, own: Results) -> None:
        """Send the row to rank 0, or publish it here if that fails."""
        self._relay.send("deliver", own.rows[0].model_dump_json())
        self._wait("delivered", lambda: _RELAY_START_S)
        if not self._received.get("delivered"):
            why = "rank 0 had reported already." if "delivered" in self._received else self._relay_error()
            own.rows[0].warnings.append(f"these measurements are not in rank 0's report: {why}")
            self._publish(own)

    def _collect(self, own: Row) -> list[Row]:
        """Return the rows of all ranks. Ranks that do not end in time are asked for what they have so far."""
        self._rows[0] = own
        self._relay.send("collect")
        if self._wait("collecting", lambda: _RELAY_START_S):
            self._wait("closed", lambda: _FAILURE_WAIT_S if self._must_hurry() else _NORMAL_WAIT_S)
            for request, wait_s in (("ask", lambda: _ANSWER_S), ("close", lambda: _CLOSING_S)):
                self._relay.send(request)
                self._wait("closed", wait_s)
        rows = [self._rows.get(rank) or self._missing(rank) for rank in range(self._torchrun.world_size)]
        mark_stragglers(rows)
        return rows

    def _must_hurry(self) -> bool:
        """Whether a signal came or a rank has failed, so that torchrun may soon kill this process."""
        endings = {row.watch.ending for row in self._rows.values() if row.watch}
        return self._study.script.told_to_end is not None or not endings <= {"finished", "stopped"}

    def _missing(self, rank: int) -> Row:
        """Return the failed row of a rank that sent nothing."""
        row = self._study.blank_row(rank)
        why = "its stepbench was killed, or cannot reach torchrun's store."
        row.status = "crashed"
        row.reason = f"no measurements arrived: {why if 'closed' in self._received else self._relay_error()}"
        return row

    def _relay_error(self) -> str:
        if cause := self._received.get("broken"):
            return f"the link to torchrun's store failed ({cause})."
        return "torchrun's store did not answer."

    def _wait(self, topic: str, timeout_s: Callable[[], float]) -> bool:
        """Wait for a message on `topic`, and return whether it came. The timeout may change meanwhile."""
        start = time.monotonic()
        while not self._received.keys() & {topic, "broken"} and time.monotonic() - start < timeout_s():
            self._receive(_POLL_S)
        return topic in self._received

    def _receive(self, wait_s: float) -> None:
        topic, content = self._relay.receive(wait_s)
        if topic == "row":
            row = Row.model_validate_json(content)
            self._rows[row.observed["rank"]] = row
        elif topic:
            self._received.setdefault(topic, content)
