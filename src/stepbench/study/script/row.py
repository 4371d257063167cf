"""Turning the messages of a script's process into one row."""

import copy
import signal
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from stepbench.base.gpus import peak_tflops
from stepbench.results.row import Row
from stepbench.results.watch import Watch
from stepbench.spec.watch_protocol import FlopRates, StepReport
from stepbench.study.script.bottlenecks import bottlenecks
from stepbench.study.script.gpu_load import GpuLoad
from stepbench.study.script.process import GRACE_S
from stepbench.study.script.step_totals import WatchedSteps

# torch.distributed keeps a log of its latest collectives, which looks like a leak until it is full.
_COLLECTIVES_LOG_BYTES = 16 * 10**6
_STEPS_PER_WORKER = 20  # ten times the batches that each has queued by default
_NOT_COUNTED = "they are counted in a warm-up step after the first, and there was none with a model's call"


class ScriptRow:
    """Collects the messages of one process of a script."""

    def __init__(self, steps: int | None, is_rank: bool = False) -> None:
        """`steps` is the number of measured steps that were asked for."""
        self._wanted, self._is_rank = steps, is_rank
        self._steps, self.load = WatchedSteps(), GpuLoad(None)
        self.received: dict[str, Any] = {}  # the latest message on each topic
        self._warnings: list[str] = []

    def receive(self, topic: str, content: Any) -> None:
        """Handle one message from the script's process."""
        if topic == "step":
            if self._steps.kinds["measured"] != self._wanted:  # one more may run, under a profiler
                self._steps.add(step := StepReport(*content))
                self.load.add(step)
        elif topic == "warning":
            self._warnings.append(valid_utf8(content))
        else:
            self.received[topic] = content
            if topic == "totals":
                self._steps.evaluation_ms += content["evaluation_ms"]
            elif topic == "described":
                self.load = GpuLoad(content.get("gpu_uuid"))

    @property
    def described(self) -> dict[str, Any]:
        """What the script's process said of the machine and the training, after the first step."""
        return dict(self.received.get("described", {}))

    def fill(self, row: Row, status: int | None, overstayed: bool = False) -> Row:
        """Write the measurements into `row`. `status` is the script's, or None while it still runs."""
        described = self.described
        row.parameters, row.trainable_parameters = map(described.get, ("parameters", "trainable_parameters"))
        if precision := described.get("precision"):
            row.observed["precision"] = precision
        if described:
            row.observed |= {"optimizers": described["optimizers"], "devices": described["devices"]}
        row.watch = watch = self._ending(status)
        devices = described.get("devices", [])
        self._steps.fill(row, watch, by_phase=not _other_accelerators(devices))
        if watch.steps:
            watch.gpu_busy, row.power_w = self.load.mean("busy"), self.load.mean("watts")
            row.observed["attention_kernel"] = self._attention_kernel()
            self._fill_flops(row, watch)
            watch.bottlenecks = bottlenecks(row, watch)
        growth = watch.host_growth
        may_be_the_log = growth and growth.last_bytes - growth.first_bytes < _COLLECTIVES_LOG_BYTES
        if self._is_rank and growth and growth.verdict == "growing" and may_be_the_log:
            growth.verdict = "unclear"
        row.warnings = [*self._run_warnings(watch, devices, overstayed), *self._warnings]
        if not watch.steps:
            row.status = "crashed" if watch.ending == "killed" else "error"
            row.reason = self._why_no_steps(watch)
        return row

    def row_of(self, steps: Iterable[StepReport]) -> Row:
        """A row of only these steps, with NVML's latest readings."""
        part = copy.copy(self)
        part._steps, part.load = WatchedSteps(), self.load.only_latest()
        part._steps.with_transfers = self._steps.with_transfers
        for step in steps:
            part._steps.add(step)
        return part.fill(Row(id="", model="", variant={}), None)

    def _attention_kernel(self) -> str | None:
        """SDPA's kernels as the profiler saw them, or else the model's own kind of attention."""
        implementation = self.described.get("attention")
        return "+".join(self.received.get("attention", ())) or (
            None if implementation == "sdpa" else implementation
        )

    def _fill_flops(self, row: Row, watch: Watch) -> None:
        rates = FlopRates(*self.received.get("counted", FlopRates(unknown=_NOT_COUNTED)))
        row.flops_per_step = None if rates.unknown else self._steps.work.flops_per_step(rates)
        if not (row.flops_per_step and watch.mean_step_ms):
            watch.why_no_flops = rates.unknown or "the step's backward passes follow different calls"
            return
        row.tflops_per_s = row.flops_per_step / watch.mean_step_ms / 1e9
        if peak := peak_tflops(self.described.get("environment", {}).get("device_name"), rates.dtype):
            row.mfu = row.tflops_per_s / peak
            if rates.dtype and rates.dtype != row.observed.get("precision", "").partition("-")[0]:
                row.observed["computes_in"] = rates.dtype

    def _ending(self, status: int | None) -> Watch:
        """Return a `Watch` that says how the script ended. `status` is None while it still runs."""
        if status is None:
            return Watch(exit_status=None, ending="running")
        exception = self.received.get("ended", {}).get("exception")
        watch = Watch(
            exit_status=128 - status if status < 0 else status,
            ending="killed" if status < 0 else "failed" if status else "finished",
            exception=valid_utf8(exception) if exception and status else None,
        )
        if "stopping" in self.received:
            watch.ending = "stopped"
        return watch

    def _run_warnings(self, watch: Watch, devices: Sequence[str], overstayed: bool) -> Iterator[str]:
        if overstayed:
            yield f"the script was still running {GRACE_S} s after its last step, and was killed."
        elif watch.exit_status:
            yield _how_it_ended(watch, watch.exit_status)
        elif watch.ending == "running":
            yield "the script was still running when its measurements were taken."
        wanted = self._wanted
        if wanted and 0 < watch.steps < wanted and watch.ending not in ("stopped", "running"):
            yield f"the script ended after {watch.steps:,} of the {wanted:,} steps asked for."
        enough = _STEPS_PER_WORKER * watch.loader.workers if watch.loader else 0
        if watch.ending == "stopped" and watch.steps < enough and "workers" not in self.received:
            yield (
                "the loader's workers queue batches during the warm-up, so these few steps may wait less "
                f"for data than later ones. Use --steps {enough} or more."
            )
        if count := self._steps.measured_while_compiling:
            yield f"torch.compile compiled in {count:,} of the measured steps. Raise --warmup, or omit it."
        if others := _other_accelerators(devices):
            yield f"the phases are not timed on {', '.join(others)}: the host only queues their work."
        if sum(device.startswith("cuda") for device in devices) > 1:
            yield "the parameters are on several GPUs. Times and memory are those of the one with the loss."

    def _why_no_steps(self, watch: Watch) -> str:
        if watch.ending == "running":
            return "the script was still in warm-up."
        if watch.warmup_steps:
            steps = _counted(watch.warmup_steps + watch.compiling_steps, "step", "steps")
            return f"the script ended after {steps}, all of them warm-up. Run it longer, or lower --warmup."
        if watch.skipped_steps:
            return f"the loss scaler skipped all {watch.skipped_steps:,} updates: the gradients overflow."
        if "started" not in self.received:
            return "Python ended before stepbench could attach to it."
        never = "the script never stepped an optimizer"
        if self.received.get("ended", {}).get("torch") is False:
            return f"{never}: it did not import torch. Its subprocesses are not watched."
        if "totals" not in self.received:
            return f"{never} before it ended." if not self._warnings else "no step was measured."
        seen = self.received["totals"]["seen"]
        counts = [
            _counted(seen.get("batches", 0), "batch", "batches"),
            _counted(seen.get("calls", 0), "module call", "module calls"),
            _counted(seen.get("backward", 0), "backward pass", "backward passes"),
        ]
        return (
            f"{never}. Seen: {', '.join(counts)}. "
            "Only an optimizer's step(), or a change of the parameters, in the script's own process counts."
        )


def _other_accelerators(devices: Sequence[str]) -> list[str]:
    """Return the device types other than CPU and CUDA, on which phases cannot be timed."""
    return sorted({device.partition(":")[0] for device in devices} - {"cpu", "cuda"})


def _how_it_ended(watch: Watch, status: int) -> str:
    when = " while it was being stopped" if watch.ending == "stopped" else ""
    if status == 128 + signal.SIGINT:
        return f"the script was interrupted{when}."
    if watch.ending == "killed":
        number = status - 128
        return f"the script was ended by signal {number} ({signal.strsignal(number)})."
    cause = f": {watch.exception}" if watch.exception else "."
    return f"the script failed with status {status}{when}{cause}"


def _counted(count: int, singular: str, plural: str) -> str:
    return f"{count:,} {singular if count == 1 else plural}"


def valid_utf8(raw: str) -> str:
    """Escape what is not valid UTF-8. An argument may contain such bytes, and the results file may not."""
    return raw.encode(errors="backslashreplace").decode()
