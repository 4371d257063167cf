"""`stepbench watch` as a user starts it."""

import json
import os
import platform
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import stepbench
from stepbench.cli.main import main

HERE = Path(__file__).parent
WATCH = [sys.executable, "-m", "stepbench", "watch"]
PHASES = ("data", "forward", "backward", "optimizer", "other")
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def watch(folder, *arguments, environment=ON_CPU, **options):
    out = folder / "out.json"
    out.unlink(missing_ok=True)
    command = [*WATCH, "--out", out, *arguments]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | environment, timeout=300, **options
    )
    assert out.exists(), done.stderr
    return done, stepbench.load(out).rows[0]


def script(folder, text):
    (folder / "script.py").write_text(text)
    return folder / "script.py"


def left_running(output):
    pids = next(line for line in output.splitlines() if line.startswith("pids")).split()[1:]
    assert len(pids) == 2
    return [
        pid
        for pid in map(int, pids)
        if psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    ]


def test_the_script_runs_as_python_runs_it(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("print('their own')")
    path = script(
        tmp_path,
        "import json, os, sys\n"
        "print(json.dumps([__name__, __file__, sys.argv, sys.path, dict(os.environ), input(),"
        " 'torch' in sys.modules]))\n"
        "sys.exit('their message')",
    )
    arguments = [path, "--steps", "x", "--", "--help", "--out", "", os.fsdecode(b"\xff")]
    environment = {"PYTHONPATH": str(tmp_path / "site")}
    plain = subprocess.run(
        [sys.executable, *arguments],
        input="typed",
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )
    done, row = watch(tmp_path, *arguments, input="typed", environment=environment)
    assert json.loads(plain.stdout.splitlines()[1])[-2:] == ["typed", False]
    assert done.stdout.startswith("their own\n" + plain.stdout)  # the first line is from stepbench's Python
    assert (done.returncode, done.stderr) == (1, "their message\n")
    assert row.status == "error" and "never stepped an optimizer: it did not import torch" in row.reason


@pytest.mark.slow
def test_the_id_goes_by_the_script_and_its_arguments(tmp_path):
    path = script(tmp_path, "")
    ids = [
        watch(tmp_path, *command, cwd=tmp_path)[1].id
        for command in ([path, "a"], ["--steps", "5", "./script.py", "a"], [path, "b"])
    ]
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.slow
def test_a_planted_wait_shows_as_data_and_outlives_a_crash(tmp_path):
    done, row = watch(tmp_path, HERE / "train.py", "raise")
    assert done.returncode == 1 and "mat1 and mat2" in row.watch.exception
    assert "in end\n    model(torch.ones(3))" in done.stderr and "stepbench/script" not in done.stderr
    process = row.processes[0]
    assert (row.status, row.interval, len(process.step_ms)) == ("ok", "within-process", 20)
    assert 50 <= min(process.data_ms) <= 55  # the least, since a loaded machine oversleeps
    each_phase = zip(*(getattr(process, f"{phase}_ms") for phase in PHASES), strict=True)
    assert list(map(sum, each_phase)) == pytest.approx(process.step_ms)
    assert (row.variant["optimizer"], row.trainable_parameters, row.memory.peak_bytes) == ("sgd", 720, None)
    assert row.watch.host_growth.verdict != "growing" and "goes to waiting for data" in done.stdout


@pytest.mark.slow
def test_a_leak_is_found_and_outlives_sigkill(tmp_path):
    done, row = watch(tmp_path, "--warmup", "1", HERE / "train.py", "kill")
    assert (done.returncode, row.watch.ending, row.watch.steps) == (137, "killed", 22)
    assert row.watch.host_growth.verdict == "growing"
    assert row.watch.host_growth.bytes_per_step == pytest.approx(4e6, rel=0.1)
    assert not left_running(done.stdout)


@pytest.mark.slow
def test_steps_stops_a_script_with_a_bare_except_and_spawned_workers(tmp_path):
    done, row = watch(tmp_path, "--steps", "4", HERE / "train.py", "swallow")
    assert (done.returncode, done.stderr, row.watch.ending, row.watch.steps) == (0, "", "stopped", 4)
    assert done.stdout.count("swallowed") == 1 and "swallowed at 6" in done.stdout
    assert not left_running(done.stdout)


@pytest.mark.slow
def test_a_script_that_never_steps_is_told_what_was_seen(tmp_path):
    done, row = watch(tmp_path, HERE / "train.py", "never")
    assert (done.returncode, row.status, row.step_ms) == (0, "error", None)
    assert "never stepped an optimizer. Seen: 2 batches, 2 module calls, 2 backward" in " ".join(
        done.stdout.split()
    )


@pytest.mark.slow
def test_another_accelerator_gets_a_step_time_and_no_phases(tmp_path):
    path = script(
        tmp_path,
        "import time, torch\n"
        "model = torch.nn.Linear(2, 2, device='meta')\n"
        "optimizer = type('Idle', (torch.optim.Optimizer,), {'step': lambda _: 0})(model.parameters(), {})\n"
        "for x in torch.utils.data.DataLoader(torch.ones(6, 2)):\n"
        "    model(x.to('meta')).sum().backward()\n"
        "    optimizer.step()\n"
        "    time.sleep(0.01)\n",
    )
    done, row = watch(tmp_path, path)
    assert row.step_ms.median >= 10 and {getattr(row, f"{phase}_ms") for phase in PHASES} == {None}
    text = " ".join(done.stdout.split())
    assert "the phases are not timed on meta" in text and text.endswith("ms on average.")


@pytest.mark.slow
def test_steps_stops_an_endless_loop_without_an_optimizer(tmp_path):
    path = script(
        tmp_path,
        "import torch\n"
        "weight = torch.ones(3, requires_grad=True)\n"
        "while True:\n"
        "    weight.square().sum().backward()\n"
        "    weight.data -= weight.grad / 100\n"
        "    weight.grad = None\n",
    )
    done, row = watch(tmp_path, "--steps", "4", path)
    assert (done.returncode, done.stderr, row.watch.ending, row.watch.steps) == (0, "", "stopped", 4)
    assert (row.status, row.optimizer_ms, row.trainable_parameters) == ("ok", None, 3)


def started(*arguments):
    process = subprocess.Popen(
        [*WATCH, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0
    )
    output = ""
    while not output.endswith("waiting\n"):
        output += process.stdout.readline() or pytest.fail(process.stderr.read())
    return process, output


@pytest.mark.slow
def test_ctrl_c_reaches_the_script_once_and_keeps_what_was_measured():
    process, output = started(HERE / "train.py", "wait")
    os.killpg(process.pid, signal.SIGINT)
    output += process.communicate(timeout=60)[0]
    assert process.returncode == 130 and not left_running(output)
    assert "saved" in output and "20 measured" in output and "the script was interrupted" in output
    assert "grows by" in output or platform.libc_ver()[0] != "glibc"  # it keeps each loss with its graph


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_stepbench_alone_is_passed_on(tmp_path, number):
    process, _ = started(script(tmp_path, "import time; print('waiting', flush=True); time.sleep(100)"))
    process.send_signal(number)
    assert "Nothing was measured" in process.communicate(timeout=60)[0]
    assert process.returncode == 128 + number


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_trainer_and_lightning(tmp_path, device):
    """With accumulation, a compiled model, evaluation and a scaler, which the Trainer has only on a GPU."""
    environment = ON_CPU if device == "cpu" else {}
    done, row = watch(tmp_path, "--warmup", "0", HERE / "frameworks.py", environment=environment)
    assert done.returncode == 0, done.stderr
    assert (row.watch.steps, row.variant["accumulate"]) == (20, 2), done.stdout
    process = row.processes[0]
    for steps in (slice(1, 9), slice(11, 19)):
        assert 45 <= min(process.data_ms[steps]) <= 60, process.data_ms
        assert 19 <= min(process.forward_ms[steps]) <= 40, process.forward_ms
        # An evaluation, which waits 300 ms for its batch, comes before the fifth step and the ninth.
        assert min(process.step_ms[steps][3::4]) < statistics.median(process.step_ms[steps]) + 200
    assert row.watch.evaluation_ms > 4 * 300


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a training script"),
        (["missing.py"], "cannot read the script missing.py"),
        (["python", "script.py"], "without python"),
        (["."], "is a folder"),
        (["--steps", "0", "script.py"], "--steps: 0 is out of range"),
        (["--step=3", "script.py"], "Did you mean '--steps'"),
        (["--out", "no/such.json", "script.py"], "does not exist"),
        (["--out", "script.py", "script.py"], "the script itself"),
    ],
)
def test_bad_input_is_refused_before_the_script_starts(tmp_path, monkeypatch, capfd, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    script(tmp_path, "print('ran')")
    assert main(["watch", *arguments]) == 2
    output, errors = capfd.readouterr()
    assert output == "" and message in errors and errors.count("\n") == 1


@pytest.mark.gpu
def test_phases_wait_and_leak_on_a_gpu_without_synchronising(tmp_path):
    done, row = watch(tmp_path, "--warmup", "5", HERE / "on_gpu.py", environment={})
    assert done.returncode == 0, done.stderr
    own, process = json.loads(done.stdout.splitlines()[0]), row.processes[0]
    print(done.stdout)
    assert (row.watch.steps, row.warnings) == (30, [])
    queued, waited = slice(1, 20), slice(21, 30)
    unit = own["spin_ms"]
    assert own["queueing_ms"] < 20 * unit  # of the 20 × 4 spins that it queued
    assert statistics.median(process.forward_ms[queued]) == pytest.approx(unit, rel=0.2)
    assert statistics.median(process.backward_ms[queued]) == pytest.approx(2 * unit, rel=0.2)
    assert statistics.median(process.optimizer_ms[queued]) == pytest.approx(unit, rel=0.2)
    assert statistics.median(process.data_ms[queued]) < 1
    assert statistics.median(process.data_ms[waited]) == pytest.approx(50, rel=0.1)
    assert row.watch.gpu_growth.verdict == "growing"
    assert row.watch.gpu_growth.bytes_per_step == pytest.approx(2**21, rel=0.05)
    assert row.memory.peak_bytes == own["peak_bytes"] >= 2**28
