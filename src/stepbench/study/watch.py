"""`watch`: one row from a script that runs unchanged."""

import datetime
import os
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from stepbench.axes import AXES, row_id
from stepbench.core.errors import UsageError
from stepbench.core.results import Results, Row, Variant
from stepbench.core.torchrun import Torchrun
from stepbench.core.watch_protocol import StepReport
from stepbench.core.watched import Watch
from stepbench.study.rerun import setting_words
from stepbench.study.script import GRACE_S, Script
from stepbench.study.watched_steps import WatchedSteps

# torch.distributed keeps a log of its latest collectives, which looks like a leak until it is full.
_COLLECTIVES_LOG_BYTES = 16 * 10**6


def require_script(script: str) -> None:
    path = Path(script)
    try:
        if not (path.is_dir() and (path / "__main__.py").is_file()):
            os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
            if path.is_dir():
                raise UsageError(f"{script} is a folder. Name the training script in it.")
    except OSError as error:
        hint = " Name the script itself, without python." if path.name.startswith("python") else ""
        raise UsageError(f"cannot read the script {script}: {error.strerror}.{hint}") from None


class WatchStudy:
    def __init__(
        self,
        script: str,
        arguments: Sequence[str],
        steps: int | None,
        warmup: int | None,
        torchrun: Torchrun | None = None,
    ) -> None:
        self._name, self._arguments = _text(Path(script).absolute().name), list(map(_text, arguments))
        self._settings = {"steps": steps, "warmup": warmup}
        self._torchrun = torchrun
        ours = [*setting_words(self._settings), *["--"] * script.startswith("-")]
        launch = ["torchrun", "--nproc-per-node", str(torchrun.world_size), "-m"] if torchrun else []
        self._command_line = [*launch, "stepbench", "watch", *ours, _text(script), *self._arguments]
        options = ["-u"] * bool(torchrun) + ["--"] * script.startswith("-")  # torchrun's Python is unbuffered
        self.script = Script([*options, script, *arguments], steps, warmup, bool(torchrun))
        self._started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        self._steps = WatchedSteps()
        self._heard: dict[str, Any] = {}  # the latest of each topic
        self._warnings: list[str] = []

    def run(self, meanwhile: Callable[[], None] = lambda: None) -> Results:
        return self._results(self.script.run(self._hear, meanwhile))

    def so_far(self) -> Results:
        return self._results(None)

    def blank_row(self, rank: int | None) -> Row:
        # The id leaves out what was read from the script, so that an edit to it can be compared.
        given: Variant = {**dict.fromkeys(AXES), "phases": "all", "set": {"arguments": self._arguments}}
        if not self._torchrun:
            return Row(id=row_id(self._name, given), model=self._name, variant=given)
        given["world_size"] = self._torchrun.world_size
        name = f"{row_id(self._name, given)}-rank{rank}"
        return Row(id=name, model=self._name, variant=given, observed={"rank": rank})

    def _results(self, status: int | None) -> Results:
        environment = {"started": self._started, **self._heard.get("described", {}).get("environment", {})}
        return Results(
            command="watch",
            command_line=self._command_line,
            environment=environment,
            settings=self._settings,
            rows=[self._row(status)],
        )

    def _hear(self, topic: str, content: Any) -> None:
        if topic == "step":
            self._steps.add(StepReport(*content))
        elif topic == "warning":
            self._warnings.append(_text(content))
        else:
            self._heard[topic] = content
            if topic == "totals":
                self._steps.evaluation_ms += content["evaluation_ms"]

    def _row(self, status: int | None) -> Row:
        described = self._heard.get("described", {})
        row = self.blank_row(self._torchrun.rank if self._torchrun else None)
        row.variant |= described.get("variant", {})
        row.trainable_parameters = described.get("trainable_parameters")
        row.observed |= {key: described[key] for key in ("optimizers", "devices") if key in described}
        if self._torchrun:
            row.observed["host"] = _text(socket.gethostname())
        row.watch = watch = self._ending(status)
        self._steps.fill(row, watch)
        growth = watch.host_growth
        if (
            self._torchrun
            and growth
            and growth.verdict == "growing"
            and growth.last_bytes - growth.first_bytes < _COLLECTIVES_LOG_BYTES
        ):
            growth.verdict = "unclear"
        row.warnings = [*self._doubts(watch, described.get("devices", [])), *self._warnings]
        if not watch.steps:
            row.status = "crashed" if watch.ending == "killed" else "error"
            row.reason = self._why_nothing(watch)
        return row

    def _ending(self, status: int | None) -> Watch:
        if status is None:
            return Watch(exit_status=None, ending="running")
        exception = self._heard.get("ended", {}).get("exception")
        watch = Watch(
            exit_status=128 - status if status < 0 else status,
            ending="killed" if status < 0 else "failed" if status else "finished",
            exception=_text(exception) if exception and status else None,
        )
        if "stopping" in self._heard:
            watch.ending = "stopped"
        return watch

    def _doubts(self, watch: Watch, devices: Sequence[str]) -> Iterator[str]:
        if self.script.overstayed:
            yield f"the script was still running {GRACE_S} s after its last step, and was killed."
        elif watch.exit_status:
            yield _how_it_ended(watch, watch.exit_status)
        elif watch.ending == "running":
            yield "the script was still running when its figures were taken."
        wanted = self._settings["steps"]
        if wanted and 0 < watch.steps < wanted and watch.ending not in ("stopped", "running"):
            yield f"the script ended after {watch.steps:,} of the {wanted:,} steps asked for."
        if count := self._steps.measured_while_compiling:
            yield f"torch.compile compiled in {count:,} of the measured steps. Raise --warmup, or omit it."
        kinds = [device.partition(":")[0] for device in devices]
        if others := sorted(set(kinds) - {"cpu", "cuda"}):
            yield f"work on {', '.join(others)} is timed as the host queues it, so the phases may be wrong."
        if kinds.count("cuda") > 1:
            yield "the weights are on several GPUs. Times and memory are those of the one with the loss."

    def _why_nothing(self, watch: Watch) -> str:
        if watch.ending == "running":
            return "the script had got no further than warm-up."
        if watch.warmup_steps:
            steps = _counted(watch.warmup_steps + watch.compiling_steps, "step", "steps")
            return f"the script ended after {steps}, all of them warm-up. Run it longer, or lower --warmup."
        if watch.skipped_steps:
            return f"the loss scaler skipped all {watch.skipped_steps:,} updates: the gradients overflow."
        if "started" not in self._heard:
            return "Python ended before stepbench could attach to it."
        never = "the script never stepped an optimizer"
        if self._heard.get("ended", {}).get("torch") is False:
            return f"{never}: it did not import torch. Its subprocesses are not watched."
        if "totals" not in self._heard:
            return f"{never} before it ended." if not self._warnings else "no step was measured."
        seen = self._heard["totals"]["seen"]
        counts = [
            _counted(seen.get("batches", 0), "batch", "batches"),
            _counted(seen.get("calls", 0), "module call", "module calls"),
            _counted(seen.get("backward", 0), "backward pass", "backward passes"),
        ]
        return (
            f"{never}. Seen: {', '.join(counts)}. "
            "Only the step() of a torch.optim.Optimizer in the script's own process counts."
        )


def _how_it_ended(watch: Watch, status: int) -> str:
    when = " while it was being stopped" * (watch.ending == "stopped")
    if status == 128 + signal.SIGINT:
        return f"the script was interrupted{when}."
    if watch.ending == "killed":
        number = status - 128
        return f"the script was ended by signal {number} ({signal.strsignal(number)})."
    cause = f": {watch.exception}" if watch.exception else "."
    return f"the script failed with status {status}{when}{cause}"


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"


def _text(raw: str) -> str:
    """An argument need not be UTF-8, and the results must be."""
    return raw.encode(errors="backslashreplace").decode()
