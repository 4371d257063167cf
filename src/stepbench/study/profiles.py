"""`profile` of one variant."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

from stepbench.core.errors import UsageError
from stepbench.core.job import Facts, ProfileJob
from stepbench.core.results import Row
from stepbench.core.settings import flag
from stepbench.study.base import OneJobStudy
from stepbench.study.grid import Planned
from stepbench.study.launcher import Launcher
from stepbench.study.out_file import OutFile
from stepbench.study.rerun import unusual_words

_FILES = ("trace", "memory_snapshot")
_FOR_RUN_TOO = ("device", "seed", "weights", "trust_remote_code")


class ProfileStudy(OneJobStudy):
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
        # The worker writes drafts, so that earlier files stay where they are if it fails.
        with tempfile.TemporaryDirectory() as folder:
            drafts: dict[str, Any] = {
                name: Path(folder, name + getattr(self._settings, name).suffix) for name in self._files
            }
            job = ProfileJob(
                settings=dataclasses.replace(self._settings, **drafts),
                id=entry.id,
                model=entry.model,
                variant=entry.variant,
                given=[*self._request.axes, *["batch"] * bool(entry.model.batch)],
                flags=unusual_words(self._settings, _FOR_RUN_TOO),
            )
            outcome = launcher.run(job, self._settings.timeout)
            if outcome.bad_input:
                self._bad_input.add(entry.id)
            if not (outcome.row and outcome.row.profile):
                return entry.failed(outcome).blank_row()
            saved = {name: file.take(drafts[name]) for name, file in self._files.items()}
        outcome.row.trace, outcome.row.profile.memory_snapshot = map(saved.get, _FILES)
        return outcome.row
