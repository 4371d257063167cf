"""`watch` under torchrun: each rank watches its own script, and rank 0 reports on all."""

import contextlib
import time
from collections.abc import Callable

from stepbench.core.results import Results, Row
from stepbench.core.torchrun import Torchrun
from stepbench.study.script import GRACE_S
from stepbench.study.watch import WatchStudy
from stepbench.study.watch_courier import Courier
from stepbench.study.watch_stragglers import mark_stragglers

_COURIER_S = 90  # to import torch and reach the store
_PATIENCE_S = GRACE_S + 10  # for the other scripts to end, when all has gone well
# torchrun sends SIGKILL 30 s after its signal, and these four must fit in that.
_ENDING_S = 12  # for our own script to end
_HURRIED_S = 4  # for the others, which after a failure may be stuck in a collective
_ANSWER_S = 8
_CLOSING_S = 2
_POLL_S = 0.1


def watch_rank(study: WatchStudy, torchrun: Torchrun, publish: Callable[[Results], None]) -> Results:
    """Returns this rank's own results. A rank other than 0 publishes only if its row did not get through."""
    # For good: when a rank has failed, torchrun's signal comes just as rank 0 reports.
    study.script.catch_signals()
    if torchrun.world_size == 1:
        publish(own := study.run())
        return own
    with contextlib.closing(Courier()) as courier:
        return _Rank(study, torchrun, courier, publish).run()


class _Rank:
    def __init__(
        self, study: WatchStudy, torchrun: Torchrun, courier: Courier, publish: Callable[[Results], None]
    ) -> None:
        self._study, self._torchrun, self._courier, self._publish = study, torchrun, courier, publish
        self._heard: dict[str, object] = {}
        self._rows: dict[int, Row] = {}
        self._handed_in = False

    def run(self) -> Results:
        own = self._study.run(self._meanwhile)
        if not self._handed_in:
            self._hand_in(own)
        return own

    def _meanwhile(self) -> None:
        if not self._handed_in:
            self._hear(0)
            told = self._study.script.told_to_end
            if "asked" in self._heard or (told and time.monotonic() - told > _ENDING_S):
                self._hand_in(self._study.so_far())

    def _hand_in(self, own: Results) -> None:
        self._handed_in = True
        if self._torchrun.rank:
            self._deliver(own)
        else:
            self._publish(own.model_copy(update={"rows": self._collect(own.rows[0])}))

    def _deliver(self, own: Results) -> None:
        self._courier.say("deliver", own.rows[0].model_dump_json())
        self._wait("delivered", lambda: _COURIER_S)
        if not self._heard.get("delivered"):
            why = "rank 0 had reported already." if "delivered" in self._heard else self._trouble()
            own.rows[0].warnings.append(f"these figures are not in rank 0's report: {why}")
            self._publish(own)

    def _collect(self, own: Row) -> list[Row]:
        self._rows[0] = own
        self._courier.say("collect")
        if self._wait("collecting", lambda: _COURIER_S):
            self._wait("closed", lambda: _HURRIED_S if self._hurried() else _PATIENCE_S)
            for order, wait_s in (("ask", lambda: _ANSWER_S), ("close", lambda: _CLOSING_S)):
                self._courier.say(order)
                self._wait("closed", wait_s)
        rows = [self._rows.get(rank) or self._missing(rank) for rank in range(self._torchrun.world_size)]
        mark_stragglers(rows)
        return rows

    def _hurried(self) -> bool:
        endings = {row.watch.ending for row in self._rows.values() if row.watch}
        return self._study.script.told_to_end is not None or not endings <= {"finished", "stopped"}

    def _missing(self, rank: int) -> Row:
        row = self._study.blank_row(rank)
        why = "its stepbench was killed, or cannot reach torchrun's store."
        row.status = "crashed"
        row.reason = f"no figures came: {why if 'closed' in self._heard else self._trouble()}"
        return row

    def _trouble(self) -> str:
        cause = self._heard.get("broken")
        return (
            f"the link to torchrun's store failed ({cause})." if cause else "torchrun's store did not answer."
        )

    def _wait(self, topic: str, most_s: Callable[[], float]) -> bool:
        start = time.monotonic()
        while not self._heard.keys() & {topic, "broken"} and time.monotonic() - start < most_s():
            self._hear(_POLL_S)
        return topic in self._heard

    def _hear(self, wait_s: float) -> None:
        topic, content = self._courier.hear(wait_s)
        if topic == "row":
            row = Row.model_validate_json(content)
            self._rows[row.observed["rank"]] = row
        elif topic:
            self._heard.setdefault(topic, content)
