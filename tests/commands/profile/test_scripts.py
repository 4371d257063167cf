"""`stepbench profile train.py`: the script's own loop, in a real process."""

import json
import shlex
from pathlib import Path

import pytest
from helpers import make_request, rendered

from stepbench.base.errors import UsageError
from stepbench.cli.main import _parse
from stepbench.commands.profile.study import ProfileStudy
from stepbench.meters import chrome_trace
from stepbench.study.progress import Listener

SCRIPT = Path(__file__).with_name("train.py")


@pytest.fixture
def profile(launcher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def profile_script(problem, length=20, device="cpu", **options):
        options |= {"set": {"problem": problem}, "steps": 4}
        request = make_request([f"{SCRIPT} {{problem}} {length} {device}"], options, "profile")
        results = ProfileStudy(request, Listener()).run(launcher)
        return results.rows[0], " ".join(rendered(results).split())

    return profile_script


def diagnoses(row):
    assert row.status == "ok", (row.reason, row.log)
    for found in row.profile.diagnoses:  # each command is one that `run` accepts
        options = vars(_parse(shlex.split(found.command, comments=True)[1:])[1])
        assert make_request(options.pop("models"), options).values("set") == [row.variant["set"]]
    return {found.rule: found for found in row.profile.diagnoses}


def own_syncs(row):
    return [(sync.code[:5], sync.calls) for sync in row.profile.synchronisations if "train.py:" in sync.line]


def matmuls(row):
    return sum(kernel.calls for kernel in row.profile.kernels if kernel.name in ("aten::mm", "aten::addmm"))


@pytest.mark.slow
def test_a_slow_loader_and_a_read_of_the_loss_are_found_and_no_file_changes(profile, tmp_path):
    (tmp_path / "model.pt").write_text("the user's")
    row, text = profile("loader", trace=tmp_path / "trace.json")
    found = diagnoses(row)
    assert list(found) == ["input-bound", "synchronisation"] and "num_workers=0" in text
    assert own_syncs(row) == [("print", 1)]
    assert row.profile.by_phase["data"] >= 80 and matmuls(row) == 2 * 5
    assert {"first", "second"} <= {module.name for module in row.profile.modules if module.backward_ms}
    assert (row.watch.steps, row.variant["accumulate"], row.variant["optimizer"]) == (4, 2, "sgd")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.pt", "trace.json"]
    assert (tmp_path / "model.pt").read_text() == "the user's"

    events = json.loads(Path(row.trace).read_text())["traceEvents"]
    phases = [one["name"] for one in chrome_trace.ranges(events, chrome_trace.PHASE)]
    one_step = [*["data", "forward", "backward"] * 2, "optimizer"]
    assert [phase for phase in phases if phase != "other"] == one_step * 3


@pytest.mark.slow
def test_a_slow_callback_within_a_closure_is_the_scripts_own_code(profile):
    row, _ = profile("callback")
    assert "script's own code" in diagnoses(row)["host-bound"].finding
    assert row.profile.by_phase["other"] >= 50 and matmuls(row) == 2 * 5 and own_syncs(row) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "length", "reason"),
    [("none", 10, "it must run 4 steps to time and 6 to trace"), ("profiler", 20, "a profiler of its own")],
)
def test_a_script_that_cannot_be_traced_gives_the_cause(profile, tmp_path, problem, length, reason):
    row, text = profile(problem, length, trace=tmp_path / "trace.json")
    assert row.status == "error" and reason in text and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 4}, "--batch is for the script to decide"),
        ({"compile": "step"}, "as it is written"),
        ({"memory_snapshot": "memory.pickle"}, "no training script"),
        ({"set": {"problem": ["loader", "callback"]}}, "one value for --set"),
    ],
)
def test_what_does_not_apply_to_a_script_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        make_request([f"{SCRIPT} {{problem}} 20"], {"set": {"problem": "loader"}} | options, "profile")


@pytest.mark.gpu
def test_on_a_gpu_the_kernels_copies_and_syncs_are_found(profile):
    row, text = profile("loader", device="cuda")
    print(text)
    assert "synchronisation" in diagnoses(row) and row.profile.unit == "kernel"
    assert {"forward", "backward", "optimizer", "other"} <= set(row.profile.by_phase)
    assert sum(kernel.calls for kernel in row.profile.kernels if "HtoD" in kernel.name) == 2
    assert {("print", 1), ("loss ", 2)} <= set(own_syncs(row))
    assert {"first", "second"} <= {module.name for module in row.profile.modules if module.backward_ms}
    assert row.watch.copied_bytes == 2 * 2 * 32 * 4
