"""The worker's entry: read the job from its folder, do it, and write the outcome there."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from pydantic import TypeAdapter

from stepbench.axes.parallel import has_ranks
from stepbench.core.errors import StepbenchError
from stepbench.core.files import write_atomically
from stepbench.core.job import (
    AnnounceJob,
    DoctorJob,
    EstimateJob,
    GraphJob,
    Job,
    ListenJob,
    MachineJob,
    ModelJob,
    Outcome,
    ProfileJob,
)
from stepbench.core.protocol import JOB_FILE, OUTCOME_FILE
from stepbench.worker.describe import describe_machine, describe_model
from stepbench.worker.doctor import examine
from stepbench.worker.estimate_task import estimate_row
from stepbench.worker.failures import classify, listen_to_warnings
from stepbench.worker.graph_task import graph_row
from stepbench.worker.profile_task import profile_row
from stepbench.worker.row_task import run_row

_JOB: TypeAdapter[Job] = TypeAdapter(Job)


def main(folder: Path) -> None:
    job = _JOB.validate_json((folder / JOB_FILE).read_text(encoding="utf-8"))
    sys.argv = sys.argv[:1]  # for a user's module that parses arguments
    warned = listen_to_warnings()
    try:
        for outcome in _outcomes(job, folder):
            write_atomically(folder / OUTCOME_FILE, outcome.model_dump_json())
    except BaseException as error:  # sys.exit() in the user's code too
        if error.__cause__ or not isinstance(error, StepbenchError):  # else the reason says it all
            with contextlib.suppress(Exception):
                traceback.print_exc()
        if not (folder / OUTCOME_FILE).exists():  # else only the check has failed, and the times stand
            write_atomically(folder / OUTCOME_FILE, classify(error, warned).model_dump_json())


def _outcomes(job: Job, folder: Path) -> Iterator[Outcome]:
    if isinstance(job, MachineJob):
        yield Outcome(facts=describe_machine(job))
    elif isinstance(job, ModelJob):
        yield Outcome(described=describe_model(job))
    elif isinstance(job, DoctorJob):
        yield Outcome(findings=examine())
    elif isinstance(job, EstimateJob):
        yield Outcome(row=estimate_row(job))
    elif isinstance(job, GraphJob):
        yield graph_row(job)
    elif isinstance(job, AnnounceJob | ListenJob):
        from stepbench.worker.announcements import announce, listen  # not every build of torch has a store

        yield Outcome(announcement=announce(job) if isinstance(job, AnnounceJob) else listen(job))
    elif has_ranks(job.variant):
        from stepbench.worker.supervisor import supervise  # slow to import

        if (failure := supervise(job, folder)) and not (folder / OUTCOME_FILE).exists():
            print(failure.log or "", end="")  # the rank's traceback, perhaps from another machine
            yield failure
    elif isinstance(job, ProfileJob):
        yield profile_row(job)
    else:
        yield from run_row(job)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    os._exit(0)  # a thread that the user's code started must not keep the process alive
