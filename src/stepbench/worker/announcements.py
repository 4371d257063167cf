"""Under torchrun: rank 0 tells the other ranks of each job, through torchrun's store."""

import time

from stepbench.core.job import AnnounceJob, Announcement, ListenJob
from stepbench.worker import meeting


def announce(job: AnnounceJob) -> Announcement:
    """Returns it with its number."""
    store = meeting.torchrun_store(job.torchrun, "announcements")
    number = store.add("made", 1)
    # Rank 0's worker may have been stopped before it could say so.
    meeting.torchrun_store(job.torchrun, f"job {number - 1}").set(meeting.OVER, "")
    numbered = job.announcement.model_copy(update={"number": number})
    store.set(str(number), numbered.model_dump_json())
    return numbered


def listen(job: ListenJob) -> Announcement:
    """The first that this rank has not yet heard."""
    store = meeting.torchrun_store(job.torchrun, "announcements")
    key = str(store.add(f"heard by {job.torchrun.rank}", 1))
    while not store.check([key]):  # rank 0 may be at its own rows for hours
        time.sleep(meeting.POLL_S)
    return Announcement.model_validate_json(store.get(key))
