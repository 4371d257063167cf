"""`watch` under torchrun: starting it, and how the rows reach rank 0."""

import json
import os
import queue
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

import stepbench
from stepbench.cli.main import main
from stepbench.commands.watch import ranks_study
from stepbench.commands.watch.study import WatchStudy
from stepbench.results.watch import Watch
from stepbench.script import rank_relay
from stepbench.spec.torchrun import Torchrun
from stepbench.spec.watch_protocol import StepReport


@pytest.fixture(autouse=True)
def _own_signal_handlers(monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)


@pytest.mark.slow
def test_two_ranks_stop_together_and_rank_0_reports_on_both(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    watch = "-m stepbench watch --steps 11 --out w.json"
    environment = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": ""}
    done = subprocess.run(
        [sys.executable, *torchrun.split(), *watch.split(), Path(__file__).with_name("ranks.py")],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=os.environ | environment | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("ended in step 14, unbuffered: True") == 2
    assert (done.stdout + done.stderr).count("stepbench watch:") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["w.json"]
    first, second = stepbench.load(tmp_path / "w.json").rows
    assert first.id != second.id
    for rank, row in enumerate((first, second)):
        assert (row.observed["rank"], row.trainable_parameters, row.watch.ending) == (rank, 72, "stopped")
        assert [row.variant[axis] for axis in ("parallel", "world_size", "accumulate")] == ["ddp", 2, 2]
        assert (row.watch.steps, row.watch.compiling_steps) == (11 - rank, rank)
    assert first.data_ms.median < 80 < first.backward_ms.median and second.data_ms.median >= 160
    assert (first.watch.straggler, second.watch.straggler.phase, first.straggler) == (None, "data", 1)
    assert "Rank 1 is a straggler" in " ".join(done.stdout.split())
    pids = [int(pid) for line in done.stdout.splitlines() if line[:4] == "pids" for pid in line.split()[1:]]
    assert len(pids) >= 6 and not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize(
    "launcher", ["torchrun", "/bin/torchrun", "-m torch.distributed.run", "python3 -m torch.distributed.run"]
)
def test_watching_torchrun_itself_says_what_to_type(capfd, launcher):
    assert main(f"watch --steps 5 {launcher} --nproc-per-node 2 train.py --lr 1".split()) == 2
    command = "torchrun --nproc-per-node 2 -m stepbench watch --steps 5 train.py --lr 1\n"
    assert capfd.readouterr().err.endswith(command)


def study_of(tmp_path, rank, text):
    (tmp_path / "script.py").write_text(text)
    torchrun = Torchrun(rank, rank, 3, "127.0.0.1", 0, 0)
    return WatchStudy(str(tmp_path / "script.py"), [], None, None, torchrun), torchrun


def watched(monkeypatch, study, torchrun, answers):
    """With a relay that gives these answers to each order. Returns the own row, and what was published."""
    pending, said, published = list(answers.get("start", [])), {}, []

    class RankRelay:
        def send(self, topic, content=None):
            said[topic] = content
            pending.extend(answers.get(topic, []))

        def receive(self, wait_s):
            return pending.pop(0) if pending else (None, None)

        def close(self):
            pass

    monkeypatch.setattr(ranks_study, "RankRelay", RankRelay)
    return ranks_study.watch_rank(study, torchrun, published.append).rows[0], said, published


def test_after_a_failure_rank_0_asks_for_the_rows_and_names_one_that_never_comes(tmp_path, monkeypatch):
    monkeypatch.setattr(ranks_study, "_FAILURE_WAIT_S", 0)
    monkeypatch.setattr(ranks_study, "_ANSWER_S", 0.1)
    monkeypatch.setattr(ranks_study, "_NORMAL_WAIT_S", None)  # a failure must not wait that long
    study, torchrun = study_of(tmp_path, 0, "raise SystemExit(7)")
    stuck = study.blank_row(2)
    stuck.watch = Watch(exit_status=None, ending="running")
    answers = {
        "collect": [("collecting", None)],
        "ask": [("row", stuck.model_dump_json())],
        "close": [("closed", None)],
    }
    _, _, (results,) = watched(monkeypatch, study, torchrun, answers)
    own, missing, asked = results.rows
    assert (own.watch.exit_status, asked) == (7, stuck)
    assert (missing.status, missing.observed["rank"]) == (
        "crashed",
        1,
    ) and "no measurements" in missing.reason


def test_a_rank_that_is_asked_hands_in_its_row_and_runs_on(tmp_path, monkeypatch):
    study, torchrun = study_of(tmp_path, 1, "import time; time.sleep(0.5); raise SystemExit(7)")
    answers = {"start": [("asked", None)], "deliver": [("delivered", True)]}
    own, said, published = watched(monkeypatch, study, torchrun, answers)
    assert (json.loads(said["deliver"])["watch"]["ending"], own.watch.exit_status) == ("running", 7)
    assert not published


@pytest.mark.parametrize(("answer", "why"), [(("delivered", False), "already"), (("broken", "gone"), "gone")])
def test_a_row_that_does_not_reach_rank_0_is_published_by_its_rank(tmp_path, monkeypatch, answer, why):
    _, _, (results,) = watched(monkeypatch, *study_of(tmp_path, 1, ""), {"deliver": [answer]})
    assert why in results.rows[0].warnings[-1]


def test_the_store_gives_a_row_to_rank_0_or_says_that_it_is_late(capsys):
    def orders(*given):
        made = queue.SimpleQueue()
        for order in given:
            made.put(order)
        return made

    store = dist.HashStore()
    store.set("row/1", "from before a restart")
    rank_relay._deliver(store, 1, orders(("deliver", "one")))
    rank_relay._collect(store, 3, orders(("collect", None), ("ask", None), ("close", None)))
    assert store.check(["ask/2"]) and not store.check(["ask/1"])

    class Running:
        """Rank 2's store, which was cleared long ago."""

        check, compare_set, delete_key = store.check, store.compare_set, bool

    rank_relay._deliver(Running, 2, orders((None, None), ("deliver", "two")))
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == [
        ["delivered", True],
        ["collecting", None],
        ["row", "one"],
        ["closed", None],
        ["asked", None],
        ["delivered", False],
    ]


@pytest.mark.parametrize(("bytes_per_step", "verdict"), [(20_000, "unclear"), (2_000_000, "growing")])
def test_the_log_of_collectives_is_no_leak(tmp_path, bytes_per_step, verdict):
    study, _ = study_of(tmp_path, 0, "")
    for index in range(40):
        study.report.receive(
            "step", StepReport("measured", [1] * 5, 0, 0, 0, False, 1, 1, index * bytes_per_step)
        )
    assert study.so_far().rows[0].watch.host_growth.verdict == verdict
