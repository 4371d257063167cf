"""Summarizes the steps of a watched script in bounded memory."""

import random
from collections import Counter

from stepbench.results.row import Memory, Process, Row
from stepbench.results.stats import within_process
from stepbench.results.watch import Growth, Watch
from stepbench.spec.watch_protocol import STEP_PHASES, StepReport
from stepbench.study.script.growth import MemoryTrend
from stepbench.study.script.work_totals import OverheadTotals, WorkTotals

MAX_SAMPLES = 1000
_MAX_WARMUP_TIMES = 100


class WatchedSteps:
    """Keeps running sums over all steps for the means, and a uniform reservoir sample for the medians."""

    def __init__(self) -> None:
        self.kinds: Counter[str] = Counter()
        self.measured_while_compiling = 0
        self.evaluation_ms = 0.0
        self.with_transfers: StepReport | None = None  # the latest step that observed them
        self._sums: dict[str, float] = {}  # of the phases that were seen
        self._host_data_ms = self._no_grad_ms = self._compiling_ms = self._between_ms = 0.0
        self._samples: list[tuple[int, list[float]]] = []
        self._random = random.Random(0)
        self._warmup_ms: list[float] = []
        self._tensors, self._heap = MemoryTrend("tensors"), MemoryTrend("heap")
        self._resident = MemoryTrend("resident")
        self._peaks, self.work, self._overheads = _Peaks(), WorkTotals(), OverheadTotals()

    def add(self, step: StepReport) -> None:
        self.kinds[step.kind] += 1
        self.evaluation_ms += step.evaluation_ms
        self._peaks.add(step)
        if step.copies is not None:
            self.with_transfers = step
        times = [ms or 0.0 for ms in step.phases_ms]
        if step.kind == "measured":
            self._add_measured(step, times)
        elif step.kind == "compiling":
            self._compiling_ms += sum(times)
        elif step.kind == "warmup" and len(self._warmup_ms) < _MAX_WARMUP_TIMES:
            self._warmup_ms.append(round(sum(times), 5))

    def _add_measured(self, step: StepReport, times: list[float]) -> None:
        for phase, ms in zip(STEP_PHASES, step.phases_ms, strict=True):
            if ms is not None:
                self._sums[phase] = self._sums.get(phase, 0.0) + ms
        self._host_data_ms += step.host_data_ms
        self._no_grad_ms += step.no_grad_ms
        self._between_ms += step.evaluation_ms
        self.work.add(step)
        self._overheads.add(step)
        self.measured_while_compiling += step.compiled
        self._resident.add(step.host_bytes)
        self._heap.add(step.heap_bytes)
        self._tensors.add(step.live_bytes)
        count = self.kinds["measured"]
        if count <= MAX_SAMPLES:
            self._samples.append((count, times))
        elif (place := self._random.randrange(count)) < MAX_SAMPLES:
            self._samples[place] = (count, times)

    def fill(self, row: Row, watch: Watch, by_phase: bool = True) -> None:
        """Write the summary into `row` and `watch`.

        `by_phase=False` omits the phases. That is for accelerators whose work the host only queues, where the
        host's clock can time only whole steps and the wait for data.
        """
        count = watch.steps = self.kinds["measured"]
        watch.warmup_steps, watch.skipped_steps = self.kinds["warmup"], self.kinds["skipped"]
        watch.compiling_steps, watch.compiling_ms = self.kinds["compiling"], self._compiling_ms or None
        watch.evaluation_ms = self.evaluation_ms or None
        row.warmup_ms = self._warmup_ms or None
        if not count:
            return
        samples = [[round(ms, 5) for ms in times] for _, times in sorted(self._samples)]
        process = Process(
            warmup_ms=self._warmup_ms, step_ms=[round(sum(times), 5) for times in samples], updates=count
        )
        row.processes, row.interval = [process], "within-process"
        row.step_ms = within_process(process.step_ms)
        total = sum(self._sums.values())
        watch.mean_step_ms = total / count
        watch.evaluation_between_steps_ms = self._between_ms or None
        self.work.fill(row, total / 1000)
        if by_phase:
            self._overheads.fill(watch, self.with_transfers)
        watch.mean_ms, watch.shares = dict.fromkeys(STEP_PHASES), dict.fromkeys(STEP_PHASES)
        for place, phase in enumerate(STEP_PHASES):
            if by_phase and phase in self._sums:
                own = [times[place] for times in samples]
                setattr(process, f"{phase}_ms", own)
                setattr(row, f"{phase}_ms", within_process(own))
                watch.mean_ms[phase] = self._sums[phase] / count
                watch.shares[phase] = self._sums[phase] / total
        watch.host_data_ms = self._host_data_ms / count if "data" in self._sums else None
        watch.no_grad_ms = self._no_grad_ms / count if by_phase and self._no_grad_ms else None
        watch.gpu_growth, watch.host_growth = self._tensors.growth(), self._host_growth()
        row.memory, watch.peak_with_evaluation_bytes = self._peaks.memory()

    def _host_growth(self) -> Growth | None:
        """Return the heap's verdict, which is more precise, unless only resident memory grows.

        Not all memory comes from malloc, so the heap alone can miss a leak.
        """
        heap, resident = self._heap.growth(), self._resident.growth()
        grows = [growth for growth in (heap, resident) if growth and growth.verdict == "growing"]
        return grows[0] if grows else heap or resident


class _Peaks:
    """Tracks peak memory, and keeps the peak of training apart from a higher one in evaluation.

    The allocator's peak counter is never reset, so a step shows its own peak only when it raises the counter.
    """

    def __init__(self) -> None:
        self._training = self._overall = self._latest = self._reserved = self._rss = 0
        self._steps = 0
        self._saw_whole_step = False  # one with the optimizer's state, and without evaluation

    def add(self, step: StepReport) -> None:
        self._rss = step.peak_rss_bytes
        if step.peak_bytes is None or step.reserved_bytes is None:
            return
        if step.peak_bytes != self._latest and not (step.evaluation_ms and self._saw_whole_step):
            self._training = max(self._training, step.peak_bytes)
        self._saw_whole_step |= self._steps > 0 and not step.evaluation_ms
        self._steps += step.kind != "skipped"
        self._latest, self._overall = step.peak_bytes, max(self._overall, step.peak_bytes)
        self._reserved = max(self._reserved, step.reserved_bytes)

    def memory(self) -> tuple[Memory, int | None]:
        """Return the memory of training, and the peak with evaluation if that is higher."""
        if not self._overall:
            return Memory(process_bytes=self._rss), None
        higher = self._overall if self._overall > self._training else None
        return Memory(peak_bytes=self._training, reserved_bytes=self._reserved), higher
