"""One rank of a job: join the others, do the job, and tell the supervisor how it ended."""

import dataclasses
import datetime
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from stepbench.axes.parallel import backend, rank_count
from stepbench.core.errors import UnsupportedError
from stepbench.core.files import write_atomically
from stepbench.core.job import Outcome, ProfileJob, StepJob
from stepbench.core.protocol import OUTCOME_FILE
from stepbench.meters.cpu_load import usable_cores
from stepbench.worker import meeting
from stepbench.worker.blame import Answer, Ending
from stepbench.worker.failures import classify, listen_to_warnings, lost_a_peer, place_in
from stepbench.worker.machine import choose_device
from stepbench.worker.meeting import Venue
from stepbench.worker.profile_task import profile_row
from stepbench.worker.row_task import run_row
from stepbench.worker.team import Team

_BEYOND_THE_TIMEOUT_S = 60  # so that the supervisor ends a hang, and says whose it is


def be_rank(job: StepJob, venue: Venue, folder: Path) -> NoReturn:
    """Its number is in the environment, as torchrun puts it there."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    rank, store, warned = int(os.environ["RANK"]), venue.connect(), listen_to_warnings()
    patience = datetime.timedelta(seconds=job.settings.timeout + _BEYOND_THE_TIMEOUT_S)
    threading.Thread(target=_answer_roll_calls, args=(venue, rank, patience), daemon=True).start()
    try:
        job = _on_own_device(job)
        own_store = PrefixStore("group", store)
        size = rank_count(job.variant)
        dist.init_process_group(
            backend(torch.device(job.settings.device)),
            store=own_store,
            rank=rank,
            world_size=size,
            timeout=patience,
        )
        team = Team.of_all_ranks(patience)
        sharing = _share_cores(team)
        for outcome in _outcomes(job, team):
            if outcome.row:
                outcome.row.observed.update(backend=dist.get_backend(), threads=torch.get_num_threads())
                outcome.row.warnings += [text for text in sharing if text not in outcome.row.warnings]
            if rank == 0:
                write_atomically(folder / OUTCOME_FILE, outcome.model_dump_json())
        if rank == 0:
            store.set(meeting.DONE, "")
    except BaseException as error:
        outcome = classify(error, warned)
        outcome.log = traceback.format_exc()
        meeting.post(store, Ending(rank=rank, outcome=outcome, lost_a_peer=lost_a_peer(error)))
    while True:  # until it is killed: leaving would make the other ranks fail too
        signal.pause()


def _outcomes(job: StepJob, team: Team) -> Iterator[Outcome]:
    if isinstance(job, ProfileJob):
        yield profile_row(job, team)
    else:
        yield from run_row(job, team)


def _on_own_device(job: StepJob) -> StepJob:
    first = choose_device(job.settings.device)
    name = "cpu"
    if first.type == "cuda":
        index = first.index + int(os.environ["LOCAL_RANK"])
        if index >= torch.cuda.device_count():
            raise UnsupportedError(
                f"it needs cuda:{index}, and its machine has {torch.cuda.device_count()} GPUs."
            )
        name = f"cuda:{index}"
    return job.model_copy(update={"settings": dataclasses.replace(job.settings, device=name)})


def _share_cores(team: Team) -> list[str]:
    """Returns warnings."""
    ranks_here = len(team.neighbours) + 1
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks_here))
    threads, cores = ranks_here * torch.get_num_threads(), len(usable_cores())
    crowded = ranks_here > 1 and threads > cores
    return [
        f"the ranks' {threads} threads take turns on {cores} cores, so they hold each other up."
    ] * crowded


def _answer_roll_calls(venue: Venue, rank: int, patience: datetime.timedelta) -> None:
    """It sleeps until the supervisor asks, so it disturbs no timing."""
    store = venue.connect()
    store.wait([meeting.ROLL_CALL], patience)
    while True:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        groups: list[Any] = list(dist.distributed_c10d._world.pg_map)  # FSDP2 may have made its own
        begun = sum(
            one._get_sequence_number_for_group() for one in groups if one.size() == dist.get_world_size()
        )
        answer = Answer(collectives=begun, place=place_in(traceback.extract_stack(frame)))
        store.set(meeting.answer(rank), answer.model_dump_json())
        time.sleep(meeting.POLL_S)
