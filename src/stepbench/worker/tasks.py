"""The worker's entry: read the job from its folder, do it, and write the outcome there."""

import contextlib
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from stepbench.core.errors import StepbenchError
from stepbench.core.files import write_atomically
from stepbench.core.job import (
    DoctorJob,
    EstimateJob,
    GraphJob,
    Job,
    MachineJob,
    ModelJob,
    Outcome,
    ProfileJob,
)
from stepbench.core.protocol import JOB_FILE, OUTCOME_FILE
from stepbench.worker.describe import describe_machine, describe_model
from stepbench.worker.doctor import examine
from stepbench.worker.estimate_task import estimate_row
from stepbench.worker.failures import classify
from stepbench.worker.graph_task import graph_row
from stepbench.worker.profile_task import profile_row
from stepbench.worker.row_task import run_row

_JOB: TypeAdapter[Job] = TypeAdapter(Job)


def main(folder: Path) -> None:
    job = _JOB.validate_json((folder / JOB_FILE).read_text(encoding="utf-8"))
    sys.argv = sys.argv[:1]  # for a user's module that parses arguments
    warned = _listen_to_warnings()
    try:
        for outcome in _outcomes(job):
            write_atomically(folder / OUTCOME_FILE, outcome.model_dump_json())
    except BaseException as error:  # sys.exit() in the user's code too
        if error.__cause__ or not isinstance(error, StepbenchError):  # else the reason says it all
            with contextlib.suppress(Exception):
                traceback.print_exc()
        write_atomically(folder / OUTCOME_FILE, classify(error, warned).model_dump_json())


def _outcomes(job: Job) -> Iterator[Outcome]:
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
    elif isinstance(job, ProfileJob):
        yield profile_row(job)
    else:
        yield from run_row(job)


def _listen_to_warnings() -> list[str]:
    warned: list[str] = []
    show = warnings.showwarning

    def note(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        warned.append(str(message))
        show(message, *args, **kwargs)

    warnings.showwarning = note  # type: ignore[assignment]
    return warned


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    os._exit(0)  # a thread that the user's code started must not keep the process alive
