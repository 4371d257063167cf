"""One process of a script's row: a few steps, in which the script can change none of the user's files."""

import contextlib
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from stepbench.base import script_command
from stepbench.base.quotes import quoted
from stepbench.base.redaction import without_secrets
from stepbench.results.row import Compilation, Row
from stepbench.spec.job import Outcome, RowJob, abrupt_end
from stepbench.spec.protocol import INSIDE_WORKER, LOG_FILE
from stepbench.spec.torchrun import RANK_VARIABLES
from stepbench.spec.watch_protocol import StepReport
from stepbench.study.launcher import Launcher, OutOfTime, log_tail
from stepbench.study.script import sources
from stepbench.study.script.process import Script
from stepbench.study.script.protection import REFUSAL_HINT, protected
from stepbench.study.script.row import ScriptRow

DEFAULT_STEPS = 20
_NEW_SHAPES = (
    "each new shape of batch costs a cuDNN plan, which cannot be timed within the script's compiled code. "
    "For the speed of a long run, raise --warmup."
)
_PLANS_LEFT_OUT = (
    "the times leave out {:,.1f} s in which cuDNN built attention plans. "
    "A real run pays for one at each new shape of batch, so its first steps are slower."
)
_NOTABLE_PLANS_S = 0.2
_WAITING = 1.5  # times the median step
_TOO_FEW_FOR_WORKERS = (
    "too few steps were timed to show how long they wait for the loader's workers. Use --steps {}."
)
_EXITED = "the script exited with status"
_NAME_THE_FUNCTION = "If a function in it builds the model, name that, as in file.py:build."
_FEWEST_STEPS = 3  # of a script that ends before all its steps are measured


_Message = tuple[str, Any]  # a topic and its content


class _TimedOut(Exception):
    """The process has used up --timeout."""


class Trial(Script):
    """A script with no terminal and no input, in a process group that ends with it."""

    def __init__(
        self, job: RowJob, folder: Path, environment: dict[str, str], trace: Path | None = None
    ) -> None:
        arguments = script_command.filled(job.model.arguments, job.variant["set"])
        self.steps = job.settings.steps or DEFAULT_STEPS
        orders: dict[str, Any] = {"inspects": job.inspect, "boosts": job.variant["compile"] == "step"}
        orders |= {"is_trial": True, "trace": trace and str(trace)}
        super().__init__([job.model.location, *arguments], self.steps, job.settings.warmup, False, **orders)
        self._folder, self._environment = folder, environment

    def catch_signals(self) -> dict[signal.Signals, Any]:
        """None are passed on. They end the command, which then ends the script."""
        return {}

    def _launch(self, environment: dict[str, str], pipe: int) -> subprocess.Popen[bytes]:
        hidden = {*RANK_VARIABLES, INSIDE_WORKER}
        with (self._folder / LOG_FILE).open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-u", *self._command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={name: value for name, value in environment.items() if name not in hidden}
                | self._environment,
                pass_fds=[pipe],
                start_new_session=True,
            )

    def _clean_up(self, child: subprocess.Popen[bytes]) -> None:
        self._ended_by_itself = False  # so that its subprocesses end too
        super()._clean_up(child)
        with contextlib.suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)


def run_trial(job: RowJob, launcher: Launcher, timeout: float, trace: Path | None = None) -> Outcome:
    """Run the job's script, and return its row or why there is none.

    With `trace`, it also leaves a `ScriptTrace` in that file, and the row's variant says how it trains.
    """
    script, ends = job.model.location, time.monotonic() + timeout
    named = sources.digests(sources.named_files(job.model, job.variant["set"]), script)

    def check_time() -> None:
        if time.monotonic() >= launcher.deadline:
            raise OutOfTime("--time-limit ran out.")
        if time.monotonic() >= ends:
            raise _TimedOut

    with (
        launcher.job_folder() as folder,
        protected(job.model.location, folder, launcher.compiler_caches(job)) as environment,
    ):
        written = trace and folder / "tmp" / trace.name  # where the script may really write
        trial = Trial(job, folder, environment, written)
        report = ScriptRow(trial.steps)
        row = Row(id=job.id, model=job.model.name, variant=job.variant)
        messages, status = list[_Message](), None
        with contextlib.suppress(_TimedOut):
            status = trial.run(lambda *message: messages.append(message), check_time)
        for message in (
            messages if trace else _in_whole_rounds(_without_rare_saves(messages, trial.steps), trial.steps)
        ):
            report.receive(*message)
        if status is None:
            outcome = Outcome(status="timeout", reason=_where_it_hung(report.fill(row, None), timeout))
        else:
            outcome = _outcome(report.fill(row, status), report, status, trial.steps)
        if outcome.row:
            if trace and written and written.exists():
                shutil.move(written, trace)
                row.variant = row.variant | report.described.get("variant", {})
            row.processes[0].cold = job.cold
            imported = report.received.get("ended", {}).get("imported", [])
            row.observed["source_files"] = sources.digests(imported, script) | named
            return outcome
        add_log(outcome, folder)
    hidden: list[Any] = without_secrets([job, outcome])  # an error may quote the job's secrets
    return hidden[1]  # type: ignore[no-any-return]


def _without_rare_saves(messages: list[_Message], wanted: int) -> list[_Message]:
    """Leave out the measured steps that saved a checkpoint, unless half of them did.

    A trial is short, and a boosted one measures later steps. So one row would pay for a save in every round,
    and another in none.
    """
    measured = list(steps := _measured_steps(messages))
    saving = [at for at in measured[:wanted] if steps[at].saving_ms]
    if len(measured[:wanted]) - len(saving) <= max(len(saving), _FEWEST_STEPS - 1):
        return messages
    return _left_out(messages, saving + measured[wanted:])


def _in_whole_rounds(messages: list[_Message], wanted: int) -> list[_Message]:
    """If steps wait for the loader, leave out the last few, so that each worker has given as many batches.

    Workers finish their batches together. So one step in each round waits for all of them.
    """
    workers = max((content for topic, content in messages if topic == "workers"), default=1)
    measured = list(steps := _measured_steps(messages))
    times = [sum(filter(None, steps[at].phases_ms)) for at in measured[:wanted]]
    if not (times and max(times) > _WAITING * statistics.median(times)) or len(times) % workers == 0:
        return messages
    if (kept := len(times) - len(times) % workers) < _FEWEST_STEPS:
        return [*messages, ("warning", _TOO_FEW_FOR_WORKERS.format(2 * workers))]
    return _left_out(messages, measured[kept:])


def _measured_steps(messages: list[_Message]) -> dict[int, StepReport]:
    """The measured steps, by their place among the messages."""
    steps = {at: StepReport(*content) for at, (topic, content) in enumerate(messages) if topic == "step"}
    return {at: step for at, step in steps.items() if step.kind == "measured"}


def _left_out(messages: list[_Message], places: list[int]) -> list[_Message]:
    """The messages, with the steps at these places no longer counting as measured."""
    changed = {at: ("step", StepReport(*messages[at][1])._replace(kind="evaluating")) for at in places}
    return [changed.get(at, message) for at, message in enumerate(messages)]


def add_log(outcome: Outcome, folder: Path) -> None:
    """Add the end of the script's output. Its last line explains an exit without an exception."""
    outcome.log = log_tail(folder / LOG_FILE) or None
    if outcome.log and outcome.log.strip() and outcome.reason and outcome.reason.startswith(_EXITED):
        outcome.reason += f" {quoted('Output', outcome.log.strip().splitlines()[-1][:200])}"


def _where_it_hung(row: Row, timeout: float) -> str:
    assert row.watch
    steps = row.watch.steps + row.watch.warmup_steps + row.watch.compiling_steps
    when = f"after {steps:,} steps" if steps else "before its first step had ended"
    return f"the script was still running at --timeout {timeout:g}, {when}."


def _outcome(row: Row, report: ScriptRow, status: int, wanted: int) -> Outcome:
    """The row, if the script ran long enough and did not fail before it was stopped."""
    assert row.watch
    watch = row.watch
    if watch.ending == "killed":
        return abrupt_end(status)
    if watch.ending == "failed" and watch.steps < wanted:
        return failure_of(watch.exception, status)
    if row.status != "ok":
        did_nothing = not any(report.received.get("totals", {}).get("seen", {}).values())
        hint = f" {_NAME_THE_FUNCTION}" if did_nothing else ""
        return Outcome(status=row.status, reason=f"{row.reason}{hint}")
    if watch.steps < min(wanted, _FEWEST_STEPS):
        reason = (
            f"the script ended after only {watch.steps} measured steps. Run it longer, or lower --warmup."
        )
        return Outcome(status="error", reason=reason)
    row.observed |= report.received.get("inspected", {})
    if "cudnn" in (row.observed.get("attention_kernel") or "") and "totals" in report.received:
        plans_s = report.received["totals"]["first_uses_ms"] / 1000
        if plans_s > _NOTABLE_PLANS_S:
            row.warnings.append(_PLANS_LEFT_OUT.format(plans_s))
        elif not plans_s and "padding" in row.observed:
            row.warnings.append(_NEW_SHAPES)
    if boosted := report.received.get("boosted"):
        own = Row.model_validate(boosted)
        if not own.observed.get("techniques"):
            why = own.boost.reason if own.boost else None
            return Outcome(status="unsupported", reason=f"boost ran the script as written: {why}.")
        row.observed |= {"techniques": own.observed["techniques"], "left_out": own.observed["left_out"]}
        row.check, row.compilation = own.check, Compilation(graphs=0, graph_breaks=0)
        watch.mean_ms, watch.shares, row.other_ms, row.processes[0].other_ms = {}, {}, None, None
    elif row.variant["compile"] == "step":
        return Outcome(status="error", reason="the script ended before boost could say what it had run.")
    return Outcome(row=row)


def failure_of(exception: str | None, status: int) -> Outcome:
    if exception is None:
        return Outcome(status="error", reason=f"{_EXITED} {status}.")
    if re.match(r"(\w+\.)*(OutOfMemoryError|MemoryError)\b", exception):
        return Outcome(status="oom", reason=f"the script ran out of memory: {exception}")
    if exception.startswith("EOFError") and "reading a line" in exception:
        return Outcome(status="error", reason="the script asks for input, and has none while it is measured.")
    hint = ""
    if "Permission denied" in exception:
        hint = f" {REFUSAL_HINT}"
    return Outcome(status="error", reason=f"the script failed: {exception}{hint}")
