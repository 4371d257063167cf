"""The bottleneck that `watch` names, its remedy's gain, MFU, NVML's figures and --live."""

import fcntl
import io
import os
import pty
import re
import struct
import subprocess
import sys
import termios
import types

import pytest
from rich.console import Console

import stepbench
from stepbench.commands.views import print_results
from stepbench.results.results import Results
from stepbench.results.row import Row
from stepbench.spec.watch_protocol import FlopRates, StepReport
from stepbench.study.script import bottlenecks, gpu_load
from stepbench.study.script.row import ScriptRow

H100 = {"environment": {"device_name": "NVIDIA H100 80GB HBM3"}, "optimizers": [], "devices": ["cuda:0"]}


@pytest.fixture(autouse=True)
def nvml(monkeypatch):
    """A GPU whose readings the test sets, on a host with eight cores."""
    state = types.SimpleNamespace(percent=100)
    monkeypatch.setattr(bottlenecks, "_cores", lambda: 8)
    monkeypatch.setattr(gpu_load, "_PERIOD_S", 0)
    for name, answer in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": {"GPU-ours": "handle"}.__getitem__,
        "nvmlDeviceGetUtilizationRates": lambda _: types.SimpleNamespace(gpu=state.percent),
        "nvmlDeviceGetPowerUsage": lambda _: 4000 * state.percent,
    }.items():
        monkeypatch.setattr(gpu_load.pynvml, name, answer)
    return state


def step(data=0, passes=90, rest=0, **fields):
    phases = [data, passes / 3, 2 * passes / 3, 0, rest]
    blank = StepReport("measured", phases, data, 0, 0, False, 1, 1, None, 1, 1, 1, calls=1, passes=1)
    return blank._replace(**fields)


def row_of(steps, rates=None):
    report = ScriptRow(None)
    report.receive("described", H100 | {"gpu_uuid": "ours", "precision": "fp32"})
    if rates:
        report.receive("counted", list(rates))
    for one in steps:
        report.receive("step", list(one))
    return report.fill(Row(id="id", model="train.py", variant={"set": {"arguments": []}}), 0)


@pytest.mark.parametrize(("workers", "warns"), [(0, False), (1, False), (8, True)])
def test_a_short_watch_says_that_the_loaders_queue_may_hide_waits(workers, warns):
    report = ScriptRow(20)
    for message in [*[("step", list(step(data=1, workers=workers)))] * 20, ("stopping", None)]:
        report.receive(*message)
    row = report.fill(Row(id="id", model="train.py", variant={}), 0)
    assert any("Use --steps 160" in warning for warning in row.warnings) == warns


def text_of(row):
    output = io.StringIO()
    print_results(Results(command="watch", rows=[row]), Console(file=output, width=80))
    return " ".join(output.getvalue().split())


@pytest.mark.parametrize(
    ("one", "cause", "speedup", "remedy"),
    [
        (step(data=270, workers=0), "loader", 4, "num_workers=0. Try 3 or more"),
        (step(data=90, workers=2), "loader", 2, "num_workers=2. Try 4 or more"),
        (step(data=270, workers=4), "loader", 2, "Try 8 or more"),  # it would take 16
        (step(data=90, workers=8), "loader", 2, "already takes every core"),
        (step(data=30, workers=2, epoch_start_ms=30), "epoch start", 4 / 3, "persistent_workers=True"),
        (step(tokens=60, positions=100), "padding", 1 / 0.6, "40% of the positions"),
        (step(rest=30, other={"saving": 30}, saving_ms=30), "saving", 4 / 3, "Save less often"),
        (step(evaluation_ms=90, saving_ms=30), "evaluation", 1.5, "Evaluate less often"),
        (step(rest=10, other={"logging": 10}), "other", 1 / 0.9, "most of all in logging"),
        (
            step(rest=10, other={"after optimizer": 10}, copies={}, waits={"train.py:7": 60}),
            "gpu waits",
            1 / 0.9,
            "train.py:7 waits 60.0 ms",
        ),
        (
            step(rest=30, other={"after data": 30}, copies={"after data": 30}, copied_bytes=10**8),
            "copy",
            4 / 3,
            "100 MB take 30.0 ms",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_report_ends_with_the_bottleneck_its_remedy_and_the_gain(one, cause, speedup, remedy):
    row = row_of([one] * 20)
    first = row.watch.bottlenecks[0]
    assert (first.cause, first.speedup) == (cause, pytest.approx(speedup))
    assert remedy in text_of(row).partition("The bottleneck is")[2] and text_of(row).endswith("× as fast.")


def test_an_idle_gpu_needs_fewer_launches_and_gains_nothing_from_less_padding(nvml):
    nvml.percent = 25
    row = row_of([step(tokens=60, positions=100)] * 20)
    assert [(one.cause, one.speedup) for one in row.watch.bottlenecks] == [("launches", pytest.approx(4))]
    assert "busy 25% of the time, drawing 100 W" in text_of(row)


def test_a_gpu_that_idles_for_data_is_not_launch_bound(nvml):
    nvml.percent = 50
    assert [one.cause for one in row_of([step(data=90, workers=0)] * 20).watch.bottlenecks] == ["loader"]


def test_a_busy_gpu_has_no_remedy():
    row = row_of([step(rest=1, other={"after data": 1}, copies={}, waits={"train.py:7": 60})] * 20)
    assert row.watch.bottlenecks == [] and "The bottleneck is the model's own step" in text_of(row)


@pytest.mark.parametrize("interruption", [{"kind": "warmup"}, {"evaluation_ms": 1}])
def test_nvml_is_not_asked_while_its_average_holds_something_else(interruption):
    row = row_of([*[step()] * 10, step(**interruption)] * 3)
    assert row.watch.gpu_busy is row.power_w is None and "over 1 s of measured steps" in text_of(row)


def test_mfu_is_against_the_peak_of_the_dtype_that_ran():
    steps = [step(passes=100, tokens=1000, pairs=10**6)] * 3
    row = row_of(steps, FlopRates(per_token=9e9, per_pair=1e6, calls=1, dtype="tf32"))
    assert (row.flops_per_step, row.observed["computes_in"]) == (10**13, "tf32")
    assert row.mfu == pytest.approx(100 / 494.7, rel=0.002) and "MFU 20%, at 100 TFLOP/s" in text_of(row)
    assert "the FLOPs are unknown: it is hidden" in text_of(row_of(steps, FlopRates(unknown="it is hidden")))


def test_a_batch_that_is_fetched_ahead_is_not_a_sample_yet():
    steps = [step(loaded=loaded, rows=16) for loaded in (16, 8, 8, 8)]  # each sample is two rows
    assert row_of(steps).processes[0].samples_per_step == 8


@pytest.mark.slow
def test_live_shows_the_bottleneck_while_the_script_runs_and_gives_the_terminal_back(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, time, torch\n"
        "model = torch.nn.Linear(2, 2)\n"
        "optimizer = type('Idle', (torch.optim.Optimizer,), {'step': lambda _: 0})(model.parameters(), {})\n"
        "for step in range(1000):\n"
        "    model(torch.ones(4, 2)).sum().backward()\n"
        "    optimizer.step()\n"
        "    time.sleep(0.05)\n"
        "    if os.path.exists('seen'):\n"
        "        break\n"
    )
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    command = [sys.executable, "-m", "stepbench", "watch", "--live", "--out", "out.json", "train.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=theirs) as process:
        os.close(theirs)
        with os.fdopen(ours, "rb", buffering=0) as terminal:
            shown = b""
            while b"\x1b[r" not in shown:
                shown += terminal.read(4096)
                if b"bottleneck: the script's other work" in shown:
                    (tmp_path / "seen").touch()
            assert process.wait() == 0
    assert b"\x1b[1;22r" in shown and re.search(rb"step \d+ \| [\d.]+ ms \| [\d.]+ samples/s", shown)
    assert stepbench.load(tmp_path / "out.json").rows[0].watch.steps < 900
