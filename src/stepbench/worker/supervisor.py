"""The worker of a job with ranks: it has them started, and watches until they are done or one is at fault.

It ends no process itself. The server kills whatever a worker leaves.
"""

import multiprocessing
import os
import re
import socket
import time
from pathlib import Path
from typing import Any

from torch._C._distributed_c10d import Store

from stepbench.axes.parallel import rank_count
from stepbench.core.errors import StepbenchError
from stepbench.core.job import Outcome, StepJob
from stepbench.core.protocol import START_METHOD
from stepbench.worker import agent, blame, meeting
from stepbench.worker.meeting import POLL_S, Venue

_LOOPBACK = "127.0.0.1"
_OUT_OF_STEP = re.compile(r"none was behind|SIGABRT")
_ROLL_CALL_S = 1.0  # for each of two answers
_LAST_WORDS_S = 5.0  # a death is posted a little after the other ranks notice it


def supervise(job: StepJob, folder: Path) -> Outcome | None:
    """The failure, if there is one. Rank 0 writes any other outcome itself."""
    deadline = time.monotonic() + job.settings.timeout
    method = os.environ[START_METHOD]
    context: Any = multiprocessing.get_context(method)
    if job.torchrun:
        venue = Venue.of(job.torchrun, f"job {job.number}")
        starter = context.Process(target=agent.launch_one, args=(job, venue, folder, method, job.torchrun))
        starter.start()
    else:
        with socket.create_server((_LOOPBACK, 0)) as listener:
            venue = Venue(_LOOPBACK, listener.getsockname()[1], "job")
            starter = context.Process(target=agent.launch_all, args=(job, venue, folder, method, listener))
            starter.start()
    store = venue.connect()
    if job.torchrun and job.torchrun.rank:
        while not store.check([meeting.OVER]):
            time.sleep(POLL_S)
        return None
    failure = _watch(store, starter, rank_count(job.variant), deadline, job.settings.timeout)
    store.set(meeting.OVER, "")
    if failure and job.variant["parallel"] == "fsdp" and _OUT_OF_STEP.search(failure.reason or ""):
        failure.reason = f"{failure.reason} Under FSDP2, that also happens if the ranks run different blocks."
    return failure


def _watch(store: Store, starter: Any, size: int, deadline: float, timeout: float) -> Outcome | None:
    pause = min(_ROLL_CALL_S, timeout / 10)
    while not store.check([meeting.DONE]):
        gone = not starter.is_alive()
        if meeting.endings(store):
            return _cause(store, size, min(time.monotonic() + _LAST_WORDS_S, deadline - pause))
        if gone:
            raise StepbenchError("the launcher of the ranks has ended.")
        if time.monotonic() >= deadline - 3 * pause:
            store.set(meeting.ROLL_CALL, "")
            time.sleep(pause)
            earlier = meeting.answers(store, size)
            time.sleep(pause)
            return blame.overdue(earlier, meeting.answers(store, size), size, timeout)
        time.sleep(POLL_S)
    return None


def _cause(store: Store, size: int, deadline: float) -> Outcome:
    store.set(meeting.ROLL_CALL, "")
    time.sleep(3 * POLL_S)  # for the other ranks that fail in the same way
    while all(ending.lost_a_peer for ending in meeting.endings(store)) and time.monotonic() < deadline:
        time.sleep(POLL_S)
    return blame.failure(meeting.endings(store), meeting.answers(store, size), size)
