"""The parent process of `profile`."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

from stepbench.base.errors import UsageError
from stepbench.commands.profile.job import ProfileJob, ScriptTraceJob
from stepbench.results.row import Row
from stepbench.spec.job import Facts, Outcome, RowJob
from stepbench.spec.script_trace import MAX_EXTRA_STEPS, NOT_TRACED
from stepbench.spec.settings import Settings, flag
from stepbench.study.base import OneJobStudy
from stepbench.study.grid import Planned
from stepbench.study.launcher import Launcher
from stepbench.study.out_file import OutFile
from stepbench.study.request import Request
from stepbench.study.rerun import non_default_arguments
from stepbench.study.script.trial import run_trial

_SCRIPT_STEPS = 10
_STOPPED = "stepbench stopped measuring early"
_FILES = ("trace", "memory_snapshot")
_SETTINGS_FOR_RUN = ("device", "seed", "weights", "trust_remote_code")


class ProfileStudy(OneJobStudy):
    """Profiles one variant in a worker, and saves its trace and memory snapshot."""

    def _prepare_files(self) -> None:
        paths = {name: path for name in _FILES if (path := getattr(self._settings, name))}
        self._files = {
            name: OutFile(path, False, self._listener.notice, flag(name)) for name, path in paths.items()
        }
        named = [path.resolve() for path in (*paths.values(), self._settings.out) if path]
        if len(set(named)) < len(named):
            raise UsageError("--out, --trace and --memory-snapshot each need a file of their own.")

    def _carry_out(self, launcher: Launcher, facts: Facts, planned: list[Planned]) -> None:
        if self._settings.memory_snapshot and facts.device == "cpu":
            raise UsageError("--memory-snapshot needs a GPU. On a CPU, `stepbench graph` shows each tensor.")
        super()._carry_out(launcher, facts, planned)

    def _row(self, entry: Planned, launcher: Launcher, facts: Facts) -> Row:
        # The worker writes to temporary files, so that existing files are left alone if it fails.
        with tempfile.TemporaryDirectory() as folder:
            temp_paths: dict[str, Any] = {
                name: Path(folder, name + getattr(self._settings, name).suffix) for name in self._files
            }
            settings = dataclasses.replace(self._settings, **temp_paths)
            if entry.model.kind == "script":
                outcome = _profile_script(entry, launcher, settings, Path(folder))
            else:
                given = [*self._request.axes, "batch"] if entry.model.batch else list(self._request.axes)
                flags = non_default_arguments(self._settings, _SETTINGS_FOR_RUN)
                own = {"settings": settings, "given": given, "flags": flags}
                outcome = self._run_job(ProfileJob, entry, launcher, **own)
            if not (outcome.row and outcome.row.profile):
                return entry.failed(outcome).blank_row()
            saved = {name: file.put(temp_paths[name].read_bytes()) for name, file in self._files.items()}
        outcome.row.trace, outcome.row.profile.memory_snapshot = map(saved.get, _FILES)
        return outcome.row


def _profile_script(entry: Planned, launcher: Launcher, settings: Settings, folder: Path) -> Outcome:
    """Time and trace the script in a protected trial, and have a worker diagnose the trace."""
    path, steps = folder / "script-trace", settings.steps or _SCRIPT_STEPS
    fields: dict[str, Any] = {"id": entry.id, "model": entry.model, "variant": entry.variant}
    trial = RowJob(task="", settings=dataclasses.replace(settings, steps=steps), inspect=False, **fields)
    outcome = run_trial(trial, launcher, settings.timeout, trace=path)
    if not outcome.row:
        return outcome
    if not path.exists():
        return Outcome(status="error", reason=_why_no_trace(outcome.row, steps))
    return launcher.run(
        ScriptTraceJob(settings=settings, row=outcome.row, path=path, **fields), settings.timeout
    )


def _why_no_trace(row: Row, steps: int) -> str:
    assert row.watch
    if cause := next((text for text in row.warnings if text.startswith((NOT_TRACED, _STOPPED))), None):
        return cause
    if row.watch.ending == "failed":
        return f"the script failed while it was traced: {row.watch.exception or row.warnings[0]}"
    return (
        f"the script ended before it was traced. After its warm-up, it must run {steps} steps to time and "
        f"{MAX_EXTRA_STEPS} to trace. Run it longer, or lower --steps."
    )


def require_one_variant(request: Request) -> None:
    """Raise UsageError unless the request has one model, and one value for each axis."""
    several = [flag(name) for name, values in request.axes.items() if len(values) > 1]
    if several or len(request.models) > 1:
        what = f"value for {several[0]}" if several else "model"
        raise UsageError(f"profile takes one {what}. `stepbench run --trace DIR` traces each row of a grid.")
    if request.has_scripts and request.values("compile") != ["off"]:
        raise UsageError("profile traces a script as it is written. `stepbench run` takes --compile step.")
    if request.has_scripts and request.settings.memory_snapshot:
        raise UsageError("--memory-snapshot takes a model or a function, and no training script.")
