"""The command as a user starts it."""

import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
from helpers import user

import stepbench

STEPBENCH = [sys.executable, "-m", "stepbench"]
QUICK = ["--device", "cpu", "--rounds", "1", "--warmup", "1", "--steps", "2"]


def command(*arguments, **environment):
    return subprocess.run(
        [*STEPBENCH, *arguments], capture_output=True, text=True, env=os.environ | environment
    )


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"]])
def test_help_imports_nothing_slow(arguments):
    done = command(*arguments, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "stepbench.axes" in imported
    assert not imported & {"torch", "transformers", "pydantic", "numpy", "rich"}


@pytest.mark.slow
def test_the_parent_of_a_python_run_never_imports_torch_and_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, stepbench\n"
        f"results = stepbench.run({user('linear')!r}, clip=[None, 1], rounds=1, progress=False)\n"
        "print([row.status for row in results.rows], 'torch' in sys.modules)\n"
    )
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("['ok', 'ok'] False\n", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rnu"], "Did you mean 'run'"),
        (["run"], "name a model"),
        (["run", "gpt2", "--atention", "sdpa"], "Did you mean '--attention'"),
        (["run", "gpt2", "--batch"], "expected one argument"),
        (["run", "gpt2\x1b[2J"], r"gpt2\x1b[2J"),
    ],
)
def test_bad_usage_is_one_line_and_status_2(arguments, message):
    done = command(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


@pytest.mark.slow
def test_a_mismatch_gives_status_1_with_tables_on_stdout_and_progress_on_stderr():
    done = command("run", *QUICK, user("attention"), "--set", "gradient_fault=0,0.05")
    assert done.returncode == 1
    assert "mismatch with row 1" in done.stdout and "ETA" not in done.stdout
    assert "[2/2] round 1, gradient_fault=0.05 (ETA" in done.stderr


@pytest.mark.slow
def test_workers_can_be_spawned(tmp_path):
    done = command(
        "run", user("linear"), *QUICK, "--out", tmp_path / "r.json", STEPBENCH_START_METHOD="spawn"
    )
    assert done.returncode == 0, done.stderr
    assert stepbench.load(tmp_path / "r.json").environment["start_method"] == "spawn"


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_parent_keeps_its_rows_and_leaves_nothing_behind(tmp_path, stop, status):
    note, out, scratch = tmp_path / "pids", tmp_path / "r.json", tmp_path / "tmp"
    scratch.mkdir()
    arguments = ["run", user("troubled"), "--set", "trouble=none,hang", "--set", f"note={note}", "--out", out]
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(
        [*STEPBENCH, *arguments, *QUICK], stderr=subprocess.PIPE, env=environment
    ) as parent:
        wait_for(note.exists)
        parent.send_signal(stop)
        assert b"Traceback" not in parent.communicate()[1]
    assert parent.returncode == status
    wait_for(lambda: all(gone(int(pid)) for pid in note.read_text().split()))
    assert not list(scratch.glob("stepbench-*"))
    assert [row.status for row in stepbench.load(out).rows] == ["ok"]


@pytest.mark.slow
def test_models_and_doctor():
    assert "124,439,808" in command("models").stdout
    done = command("doctor")
    assert done.returncode == 0 and "SDPA kernels" in done.stdout and "math" in done.stdout


@pytest.mark.slow
def test_doctor_says_which_library_is_installed_and_broken(tmp_path, monkeypatch):
    (tmp_path / "timm.py").write_text("raise OSError('no libcudart')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    text = " ".join(command("doctor").stdout.split())
    assert re.search(r"no timm \S+ fails to import: OSError: no libcudart", text) and "ok pandas" in text


@pytest.mark.slow
def test_an_optimizer_without_its_library_leaves_the_other_rows(tmp_path, monkeypatch):
    (tmp_path / "bitsandbytes.py").write_text("raise OSError('no libcudart')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    done = command(
        "estimate", "mini-llama", "--optimizer", "adamw,adamw-8bit", "--out", tmp_path / "out.json"
    )
    plain, small = stepbench.load(tmp_path / "out.json").rows
    assert (plain.status, small.status) == ("ok", "unsupported"), done.stderr
    assert "needs bitsandbytes, which fails to import (OSError: no libcudart)" in small.reason


def test_the_parent_starts_no_blas_threads_and_leaves_the_environment_alone():
    code = (
        "import os, psutil; from stepbench.cli.main import main; before = dict(os.environ); "
        "main(['run', 'no-such-model']); import numpy, scipy.special; "
        "print(psutil.Process().num_threads(), before == dict(os.environ))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "1 True\n"
