"""The parent process of `watch`: it runs the script, and turns the script's messages into one row."""

import contextlib
import datetime
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from stepbench.axes import AXES, row_id
from stepbench.commands.watch.live import LiveLines
from stepbench.results.results import Results
from stepbench.results.row import Row, Variant
from stepbench.spec.torchrun import Torchrun
from stepbench.spec.watch_protocol import StepReport
from stepbench.study.rerun import setting_arguments
from stepbench.study.script.process import Script
from stepbench.study.script.row import ScriptRow, valid_utf8


class WatchStudy:
    """Runs one script under `watch`, and builds its results from the steps that it reports."""

    def __init__(
        self,
        script: str,
        arguments: Sequence[str],
        steps: int | None,
        warmup: int | None,
        torchrun: Torchrun | None = None,
    ) -> None:
        self._name = valid_utf8(Path(script).absolute().name)
        self._arguments = list(map(valid_utf8, arguments))
        self._settings = {"steps": steps, "warmup": warmup}
        self._torchrun = torchrun
        separator = ["--"] if script.startswith("-") else []
        ours = [*setting_arguments(self._settings), *separator]
        launch = ["torchrun", "--nproc-per-node", str(torchrun.world_size), "-m"] if torchrun else []
        self._command_line = [*launch, "stepbench", "watch", *ours, valid_utf8(script), *self._arguments]
        options = ["-u", *separator] if torchrun else separator  # torchrun's Python is unbuffered
        self.script = Script([*options, script, *arguments], steps, warmup, bool(torchrun))
        self._started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        self.report = ScriptRow(steps, bool(torchrun))

    def run(self, meanwhile: Callable[[], None] = lambda: None) -> Results:
        """Run the script to its end, and return the results. `meanwhile` is called repeatedly as it runs."""
        return self._results(self.script.run(self.report.receive, meanwhile))

    def run_live(self, descriptor: int) -> Results:
        """Like `run`, with the latest figures on the last lines of this terminal."""

        def receive(topic: str, content: Any) -> None:
            self.report.receive(topic, content)
            if topic == "step":
                line.add(StepReport(*content))

        with contextlib.closing(LiveLines(descriptor, self.report)) as line:
            return self._results(self.script.run(receive, line.refresh))

    def so_far(self) -> Results:
        """Return the results while the script is still running."""
        return self._results(None)

    def blank_row(self, rank: int) -> Row:
        """Return a row with the id and the variant of `rank`, and no measurements."""
        # The id leaves out what was read from the script, so that an edit to it can be compared.
        given: Variant = {**dict.fromkeys(AXES), "phases": "all", "set": {"arguments": self._arguments}}
        if not self._torchrun:
            return Row(id=row_id(self._name, given), model=self._name, variant=given)
        given["world_size"] = self._torchrun.world_size
        name = f"{row_id(self._name, given)}-rank{rank}"
        return Row(id=name, model=self._name, variant=given, observed={"rank": rank})

    def _results(self, status: int | None) -> Results:
        environment = {"started": self._started, **self.report.described.get("environment", {})}
        return Results(
            command="watch",
            command_line=self._command_line,
            environment=environment,
            settings=self._settings,
            rows=[self._row(status)],
        )

    def _row(self, status: int | None) -> Row:
        row = self.blank_row(self._torchrun.rank if self._torchrun else 0)
        row.variant |= self.report.described.get("variant", {})
        self.report.fill(row, status, self.script.overstayed)
        if self._torchrun:
            row.observed["host"] = valid_utf8(socket.gethostname())
        return row
