"""Run the user's script on the simulated GPU, in a process that can change none of their files."""

import time
from typing import Any

from stepbench.axes import row_id
from stepbench.base.gpus import Target
from stepbench.base.redaction import without_secrets
from stepbench.commands.estimate.boosted_row import under_boost
from stepbench.results.row import Row
from stepbench.spec.job import Outcome, RowJob, abrupt_end
from stepbench.spec.settings import Settings
from stepbench.spec.simulation_orders import SimulationOrders
from stepbench.spec.watch_protocol import SIMULATION_ORDERS
from stepbench.study.grid import Planned
from stepbench.study.launcher import Launcher, OutOfTime
from stepbench.study.script import sources
from stepbench.study.script.protection import protected
from stepbench.study.script.trial import Trial, add_log, failure_of

# No real GPU is touched, even where there is one. Each process that imports torch sees these.
_WITHOUT_GPU = {"CUDA_VISIBLE_DEVICES": ""}
_SEGFAULT_HINT = (
    " Code that reads the memory of a tensor without values causes this, such as an extension or another "
    "thread. The log in --out names the line."
)


class _TimedOut(Exception):
    """The process has used up --timeout."""


def estimate_script(
    entry: Planned, launcher: Launcher, settings: Settings, target: Target, eager_rows: dict[str, Row]
) -> Row:
    """Return the script's row. If it could not be estimated, the row's status says why.

    The script runs as written, and then once more if it is to be boosted, or if its compiled code turns out
    not to be predictable. `eager_rows` keeps the rows of scripts that compile nothing, since those are the
    same as written with and without `boost`.
    """
    as_written = entry.variant | {"compile": "off"}  # the simulation has its own `boost`
    job = RowJob(
        task="", settings=settings, id=entry.id, model=entry.model, variant=as_written, inspect=False
    )
    blank = entry.blank_row("estimated")
    blank.observed["source_files"] = sources.digests(
        sources.named_files(job.model, job.variant["set"]), job.model.location
    )

    def run(**orders: Any) -> Outcome:
        return _run(
            job, SimulationOrders(target=target, scan_s=settings.scan_time, row=blank, **orders), launcher
        )

    key = row_id(entry.model.name, as_written)
    outcome = Outcome(row=eager_rows[key].model_copy(deep=True)) if key in eager_rows else run()
    if outcome.eager_because:
        outcome = run(eager_because=outcome.eager_because)
    if outcome.row is None:
        return entry.failed(outcome).blank_row("estimated")
    if not {"steady_memory", "estimated_as"} & outcome.row.observed.keys():
        eager_rows[key] = outcome.row.model_copy(deep=True)
    outcome.row.id, outcome.row.variant = blank.id, blank.variant
    if entry.variant["compile"] == "off":
        return outcome.row
    return under_boost(outcome.row, run(boosts=True), target)


def _run(job: RowJob, orders: SimulationOrders, launcher: Launcher) -> Outcome:
    """Run the script once, and return its outcome without the job's secrets."""
    settings = job.settings
    received: dict[str, Any] = {}
    ends = time.monotonic() + settings.timeout

    def check_time() -> None:
        if time.monotonic() >= launcher.deadline:
            raise OutOfTime("the estimate was interrupted.")
        if time.monotonic() >= ends:
            raise _TimedOut

    with (
        launcher.job_folder() as folder,
        protected(job.model.location, folder, launcher.compiler_caches(job), is_simulated=True) as variables,
    ):
        environment = variables | _WITHOUT_GPU
        trial = Trial(job, folder, environment | {SIMULATION_ORDERS: orders.model_dump_json()})
        try:
            outcome = _outcome(received, trial.run(received.__setitem__, check_time))
        except _TimedOut:
            outcome = _timed_out(received, settings.timeout)
        add_log(outcome, folder)
    hidden: list[Any] = without_secrets([job, outcome])  # an error may quote the job's secrets
    if outcome.row is None:
        return hidden[1]  # type: ignore[no-any-return]
    outcome.row.observed = hidden[1].row.observed
    return outcome


def _timed_out(received: dict[str, Any], timeout: float) -> Outcome:
    if "estimated" in received:  # it hung while it was ending
        return Outcome.model_validate(received["estimated"])
    updates = received.get("updates")
    when = f"after {updates:,} simulated updates" if updates else "before its first update"
    return Outcome(status="timeout", reason=f"the script was still running at --timeout {timeout:g}, {when}.")


def _outcome(received: dict[str, Any], status: int) -> Outcome:
    answer = Outcome.model_validate(received["estimated"]) if "estimated" in received else None
    if answer and (answer.status != "error" or not status):
        return answer
    if status < 0:
        crashed = abrupt_end(status)
        if crashed.reason and "SIGSEGV" in crashed.reason:
            crashed.reason += _SEGFAULT_HINT
        return crashed
    if not status:
        reason = (
            "the script never stepped an optimizer: it did not import torch, or ended its process itself."
        )
        return Outcome(status="error", reason=reason)
    failure = failure_of(received.get("ended", {}).get("exception"), status)
    if failure.status == "oom":  # the simulated GPU never runs out
        return Outcome(status="error", reason="this machine's RAM ran out while it was estimated.")
    return failure
