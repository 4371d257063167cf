"""`stepbench boost` runs a script as Python would."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

import stepbench
from stepbench.cli.main import main

SCRIPT = Path(__file__).with_name("train.py")
BOOST = ["-m", "stepbench", "boost"]


def python(*arguments, cwd, **variables):
    command = [sys.executable, *map(str, arguments)]
    options = {"input": "typed", "capture_output": True, "text": True, "timeout": 600}
    return subprocess.run(command, cwd=cwd, env=os.environ | variables, **options)


def torchrun(ranks, *arguments, cwd):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    return python(*launch, "--nproc-per-node", ranks, *arguments, cwd=cwd, PYTHONPATH=path)


@pytest.mark.slow
def test_the_script_keeps_its_arguments_input_output_and_exit_status(tmp_path, capsys):
    given = [SCRIPT, "--out", "a b", "$HOME"]
    plain = python(*given, cwd=tmp_path, PYTHONPATH="mine")
    boosted = python(*BOOST, "--without", "merge", "--out", "r.json", *given, cwd=tmp_path, PYTHONPATH="mine")
    assert (boosted.returncode, boosted.stdout) == (7, plain.stdout)
    assert [boosted.stderr.count(words) for words in ("engaged on Sequential", "time saved")] == [1, 1]
    (row,) = stepbench.load(tmp_path / "r.json").rows
    assert (row.observed["techniques"], row.check.verdict) == (["compile"], "match")
    assert "without" in row.observed["left_out"]["merge"] and row.boost.saved_s < 0
    assert main(["report", str(tmp_path / "r.json")]) == 0
    assert "time saved" in capsys.readouterr().out
    for suffix in ("html", "md", "csv"):
        assert main(["report", str(tmp_path / "r.json"), "--out", str(tmp_path / f"r.{suffix}")]) == 0


def test_a_script_that_fails_keeps_its_traceback_and_needs_no_torch(tmp_path):
    (tmp_path / "a.py").write_text("raise KeyError('mine')")
    done = python(*BOOST, "--out", "r.json", "a.py", cwd=tmp_path)
    assert done.returncode == 1 and done.stderr.startswith(python("a.py", cwd=tmp_path).stderr)
    assert "did not import torch" in stepbench.load(tmp_path / "r.json").rows[0].boost.reason


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "name a training script"),
        (["gone.py"], "cannot read the script gone.py"),
        (["--without", "grahp", "a.py"], "graph"),
        (["--out", "nowhere/r.json", "a.py"], "does not exist"),
        (["--without", "head", "torchrun", "a.py"], "torchrun -m stepbench boost --without head a.py"),
    ],
)
def test_bad_arguments_are_refused_before_the_script_starts(tmp_path, monkeypatch, capsys, arguments, words):
    (tmp_path / "a.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("it started"))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["boost", *arguments]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.slow
def test_under_torchrun_only_the_first_rank_reports(tmp_path):
    (tmp_path / "a.py").write_text("import os; print('rank', os.environ['RANK'])")
    done = torchrun(2, *BOOST, "--out", "r.json", "a.py", cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.count("rank") == 2 and done.stderr.count("summary") == 1
    assert [path.name for path in tmp_path.glob("r.*")] == ["r.json"]


@pytest.mark.slow
@pytest.mark.parametrize(("device", "ranks"), [("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)])
def test_ddp_and_fsdp_train_as_without_boost_and_ddp_keeps_its_overlap(tmp_path, device, ranks):
    done = torchrun(ranks, Path(__file__).with_name("ranks.py"), device, cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.count("agrees") == ranks, done.stderr[-4000:]
