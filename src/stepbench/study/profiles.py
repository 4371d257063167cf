"""`profile` of one variant."""

from stepbench.core.errors import UsageError
from stepbench.core.job import Facts, ProfileJob
from stepbench.core.results import Row
from stepbench.core.settings import Settings, flag
from stepbench.study.base import OneJobStudy
from stepbench.study.grid import Planned
from stepbench.study.launcher import Launcher
from stepbench.study.out_file import OutFile

_FOR_RUN_TOO = ("device", "seed", "weights", "trust_remote_code")


class ProfileStudy(OneJobStudy):
    def _prepare_files(self) -> None:
        paths = {name: getattr(self._settings, name) for name in ("trace", "memory_snapshot")}
        self._files = [
            OutFile(path, False, self._listener.notice, flag(name)) for name, path in paths.items() if path
        ]
        named = [path.resolve() for path in (*paths.values(), self._settings.out) if path]
        if len(set(named)) < len(named):
            raise UsageError("--out, --trace and --memory-snapshot each need a file of their own.")

    def _carry_out(self, launcher: Launcher, facts: Facts, planned: list[Planned]) -> None:
        if self._settings.memory_snapshot and facts.device == "cpu":
            raise UsageError("--memory-snapshot needs a GPU. On a CPU, `stepbench graph` shows each tensor.")
        super()._carry_out(launcher, facts, planned)

    def _row(self, entry: Planned, launcher: Launcher, facts: Facts) -> Row:
        for file in self._files:
            file.make_room()
        given = [*self._request.axes, *["batch"] * bool(entry.model.batch)]
        job = ProfileJob(
            settings=self._settings,
            id=entry.id,
            model=entry.model,
            variant=entry.variant,
            given=given,
            flags=self._flags(),
        )
        outcome = launcher.run(job, self._settings.timeout)
        if outcome.bad_input:
            self._bad_input.add(entry.id)
        return outcome.row or entry.failed(outcome).blank_row()

    def _flags(self) -> list[str]:
        words: list[str] = []
        for name in _FOR_RUN_TOO:
            if (value := getattr(self._settings, name)) != getattr(Settings(), name):
                words += [flag(name)] if value is True else [flag(name), str(value)]
        return words
