"""From the steps that the script's process reports to a row and its report."""

import io
import platform
import random
import tracemalloc

import pytest
from rich.console import Console

from stepbench.commands.views import print_results
from stepbench.results.results import Results
from stepbench.results.row import Row
from stepbench.results.watch import Watch
from stepbench.script.timeline.heap import Heap
from stepbench.spec.watch_protocol import StepReport
from stepbench.study.script.growth import MemoryTrend
from stepbench.study.script.step_totals import MAX_SAMPLES, WatchedSteps

MB = 10**6


def step(phases=(1, 10, 20, 5, 1), kind="measured", **fields):
    blank = StepReport(kind, list(phases), phases[0] or 0, 0, 0, False, 400 * MB, 500 * MB)
    return blank._replace(**fields)


def gpu_step(live=MB, peak=2 * MB, **fields):
    return step(live_bytes=live, peak_bytes=peak, reserved_bytes=9 * MB, **fields)


def row_of(reports):
    steps = WatchedSteps()
    for report in reports:
        steps.add(report)
    row = Row(id="id", model="[b]train.py", variant={"set": {"arguments": ["\x1b[2J"]}})
    row.watch = Watch(exit_status=0, ending="finished")
    steps.fill(row, row.watch)
    return row


def text_of(row):
    output = io.StringIO()
    print_results(Results(command="watch", rows=[row]), Console(file=output, width=80))
    assert max(map(len, output.getvalue().splitlines())) <= 80
    return " ".join(output.getvalue().split())


def test_shares_show_a_wait_that_the_median_hides():
    row = row_of(step((253 if index % 4 == 0 else 1, 10, 20, 5, 1)) for index in range(40))
    assert (row.data_ms.median, row.step_ms.median, row.watch.mean_step_ms) == (1, 37, 100)
    assert row.watch.shares["data"] == pytest.approx(0.64)
    text = text_of(row)
    assert "64% goes to waiting for data" in text and "mostly through waiting for data" in text
    assert "'[b]train.py' '\\x1b[2J'" in text


def test_unseen_data_is_null():
    row = row_of([step((None, 10, 20, 5, 1))] * 3)
    assert row.data_ms is row.processes[0].data_ms is row.watch.shares["data"] is None
    assert "data not seen" in text_of(row) and "no batch came from a DataLoader" in text_of(row)


def test_only_measured_steps_count():
    slow = (1000,) * 5
    row = row_of([step(slow, "warmup"), step(slow, "skipped"), step(), step(slow, "compiling")])
    assert (row.processes[0].step_ms, row.warmup_ms, row.watch.mean_step_ms) == ([37], [5000], 37)
    assert "1 of warm-up, 1 that compiled (5.00 s), 1 that the loss scaler skipped" in text_of(row)


@pytest.mark.slow
def test_samples_are_bounded_and_cover_the_whole_run():
    count = 20_000
    steps = WatchedSteps()
    tracemalloc.start()
    for index in range(count):
        steps.add(step((index, 0, 0, 0, 1)))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    row, watch = Row(id="", model="", variant={}), Watch(exit_status=0, ending="finished")
    steps.fill(row, watch)
    assert held < MB and len(row.processes[0].step_ms) == MAX_SAMPLES
    assert row.data_ms.low < count / 2 < row.data_ms.high
    assert (watch.steps, watch.mean_ms["data"]) == (count, (count - 1) / 2)


def test_a_gpus_report_gives_both_waits():
    text = text_of(row_of([gpu_step(host_data_ms=50)] * 3))
    assert "Python waited 50.0 ms a step for batches, and the GPU stood idle for 1.00 ms" in text


def test_the_peak_leaves_out_evaluation_and_survives_the_scripts_reset():
    peaks = [(2, 0), (3, 0), (3, 0), (8, 100), (8, 0), (1, 0)]
    row = row_of(gpu_step(peak=peak * MB, evaluation_ms=ms) for peak, ms in peaks)
    assert (row.memory.peak_bytes, row.watch.peak_with_evaluation_bytes) == (3 * MB, 8 * MB)
    assert row_of([step()]).memory.model_dump(exclude_defaults=True) == {"process_bytes": 500 * MB}


@pytest.mark.parametrize("count", [20, 100, 5000])
@pytest.mark.parametrize(
    ("size", "grows"),
    [
        (lambda index, rng: 0, False),
        (lambda index, rng: rng.randrange(50 * MB), False),
        (lambda index, rng: round(100 * MB * (1 - 0.5**index)), False),
        (lambda index, rng: 100 * MB * (index > 12), False),
        (lambda index, rng: index % 3 * MB, False),
        (lambda index, rng: index * MB, True),
        (lambda index, rng: index * MB + rng.randrange(MB), True),
    ],
    ids=["flat", "noise", "warm-up", "one jump", "sawtooth", "leak", "noisy leak"],
)
def test_a_leak_is_told_from_noise_and_warm_up(count, size, grows):
    rng = random.Random(0)
    sizes = [500 * MB + size(index, rng) for index in range(count)]
    row = row_of(gpu_step(live=one, host_bytes=one) for one in sizes)
    for growth in (row.watch.gpu_growth, row.watch.host_growth):
        assert (growth.verdict == "growing") == grows
        assert not grows or growth.bytes_per_step == pytest.approx(MB, rel=0.1)
    assert ("memory grows" in text_of(row)) == grows


def test_live_tensors_are_held_to_a_finer_bound_than_resident_memory():
    watch = row_of(gpu_step(live=512 * index, host_bytes=512 * index) for index in range(3000)).watch
    assert (watch.gpu_growth.verdict, watch.host_growth.verdict) == ("slight", "steady")


@pytest.mark.parametrize("count", [20, 200, 30_000])
@pytest.mark.parametrize(("bytes_per_step", "verdict"), [(4000, "slight"), (12_000, "growing")])
def test_only_growth_that_matters_raises_the_alarm(count, bytes_per_step, verdict):
    sizes = [500 * MB + bytes_per_step * index for index in range(count)]
    row = row_of(gpu_step(live=one, heap_bytes=one) for one in sizes)
    assert row.watch.gpu_growth.verdict == row.watch.host_growth.verdict == verdict
    assert ("memory grows" in text_of(row)) == (verdict == "growing")
    assert ("harmless: 400 MB in 100,000 steps" in text_of(row)) == (verdict == "slight")


def test_slow_growth_matters_once_it_has_added_up():
    trend = MemoryTrend("heap")
    for index in range(500_000):
        trend.add(4000 * index)
    assert trend.growth().verdict == "growing"


def test_the_heap_shows_a_leak_that_resident_memory_hides_and_the_reverse():
    heap = row_of(step(heap_bytes=12_000 * index) for index in range(20)).watch.host_growth
    resident = row_of(step(heap_bytes=MB, host_bytes=MB * index) for index in range(20)).watch.host_growth
    assert (heap.of, heap.verdict, resident.of, resident.verdict) == (
        "heap",
        "growing",
        "resident",
        "growing",
    )


def test_a_few_steps_prove_no_leak():
    row = row_of(gpu_step(live=index * MB) for index in range(5))
    assert row.watch.gpu_growth.verdict == "unclear" and "it takes 12 measured steps" in text_of(row)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads glibc's heap")
@pytest.mark.parametrize("steps", [20, 2000])
def test_a_heap_that_is_slow_to_read_still_shows_a_leak(monkeypatch, steps):
    monkeypatch.setattr("stepbench.script.timeline.heap._FREE_S", -1.0)  # as if a reading took a second
    heap, trend, kept = Heap(), MemoryTrend("heap"), []
    for index in range(steps):
        kept.append(bytes(20_000))
        trend.add(heap.used_bytes(index))
    assert trend.growth().verdict == "growing"
    assert trend.growth().bytes_per_step == pytest.approx(20_000, rel=0.1)
