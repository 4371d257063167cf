"""A worker's failure is a row, and nothing is lost or left behind."""

import json
import shutil
from pathlib import Path

import psutil
import pytest
from fake_launcher import FakeLauncher
from helpers import make_request, rendered, user

import stepbench
from stepbench.commands.run.study import RunStudy
from stepbench.commands.tune.study import TuneStudy
from stepbench.study.progress import Listener


@pytest.mark.slow
def test_each_failure_is_a_row_and_the_grid_goes_on(run, tmp_path):
    expected = {
        "raise": ("error", "KeyError: 'planted' (user_models.py, line"),
        "memory": ("oom", "out of memory"),
        "SIGKILL": ("crashed", "SIGKILL"),
        "SIGSEGV": ("crashed", "SIGSEGV"),
        "exit": ("crashed", "status 0"),
        "sys.exit": ("error", "SystemExit: 3"),
        "secret": ("error", "token <secret>"),
        "noise": ("ok", ""),
        "none": ("ok", ""),
    }
    results = run(user("troubled"), set={"trouble": list(expected)}, out=tmp_path / "r.json")
    for row, (status, reason) in zip(results.rows, expected.values(), strict=True):
        assert row.status == status and reason in (row.reason or "")
        assert (row.step_ms is None) == (status != "ok")
    assert results.rows[-1].versus_baseline.baseline == results.rows[-2].id
    assert stepbench.load(tmp_path / "r.json") == results
    assert "hf_aaa" not in (tmp_path / "r.json").read_text()


@pytest.mark.slow
def test_a_hang_times_out_and_takes_its_children_with_it(run, tmp_path):
    results = run(
        user("troubled"), set={"trouble": ["hang", "none"], "note": str(tmp_path / "pids")}, timeout=4
    )
    assert [row.status for row in results.rows] == ["timeout", "ok"]
    worker, stray, _ = map(int, (tmp_path / "pids").read_text().split())
    assert not psutil.pid_exists(worker) and not psutil.pid_exists(stray)


def test_a_baseline_that_fails_later_states_no_figure_and_is_replaced(run, tmp_path):
    options = {"trouble": ["second-process", "none", "noise"], "note": str(tmp_path / "pid")}
    failed, baseline, other = run(user("troubled"), set=options, rounds=2).rows
    assert (failed.status, failed.step_ms, len(failed.processes)) == ("error", None, 1)
    assert failed.reason.startswith("in round 2")
    assert (other.versus_baseline.baseline, other.versus_baseline.rounds) == (baseline.id, 2)
    assert other.check.gradients.reference == baseline.id


def test_an_existing_file_is_set_aside_and_the_user_is_told(run, tmp_path):
    class Notices(Listener, list):
        notice = list.append

    out, notices = tmp_path / "r.json", Notices()
    out.write_text("precious")
    (tmp_path / "r.json.1.bak").write_text("older")
    run(user("linear"), out=out, listener=notices)
    assert [Path(f"{out}.{number}.bak").read_text() for number in (1, 2)] == ["older", "precious"]
    assert "r.json.2.bak" in notices[0]


@pytest.mark.slow
def test_resume_runs_only_what_is_missing(run, tmp_path):
    class Interrupt(Listener):
        def started(self, row, round_index, done, *rest):
            if done == 4:
                raise KeyboardInterrupt

    options = {"clip": "off,1,2", "rounds": 2, "out": tmp_path / "r.json"}
    with pytest.raises(KeyboardInterrupt):
        run(user("linear"), listener=Interrupt(), **options)
    before = stepbench.load(options["out"])
    assert [len(row.processes) for row in before.rows] == [1, 1, 2] and before.unfinished
    said = " ".join(rendered(before).split())
    assert "--resume runs the rest" in said and "stopped early, with 2 rows unfinished" in said

    after = run(user("linear"), resume=True, **options)
    assert [len(row.processes) for row in after.rows] == [2, 2, 2] and not after.unfinished
    for old, new in zip(before.rows, after.rows, strict=True):
        assert new.processes[: len(old.processes)] == old.processes
    assert run(user("linear"), resume=True, **options).rows == after.rows

    # Asking for more rounds after a look at the figures needs the wider interval.
    more = run(user("linear"), resume=True, **{**options, "rounds": 3})
    assert (after.settings["sequential"], more.settings["sequential"]) == (False, True)

    saved = options["out"].read_text()
    for change, message in (({"seed": 1}, "its seed is 0"), ({"clip": "off,1"}, "not in this grid")):
        with pytest.raises(stepbench.UsageError, match=message):
            run(user("linear"), resume=True, **{**options, **change})
    assert options["out"].read_text() == saved


@pytest.mark.slow
def test_the_time_limit_stops_the_run_and_resume_finishes_it(run, launcher, tmp_path):
    launcher.preload([])  # so that imports do not use up the limit
    options = {
        "set": {"trouble": ["none", "hang", "noise"], "note": str(tmp_path / "pids")},
        "out": tmp_path / "r.json",
    }
    results = run(user("troubled"), time_limit=8, **options)
    assert [row.status for row in results.rows] == ["ok", "timeout", "timeout"]
    assert "--time-limit" in results.rows[1].reason and "s into its first process" in results.rows[1].reason
    assert results.rows[2].reason == "--time-limit was reached before it had run."
    assert len(json.loads(options["out"].read_text())["unfinished"]) == 2

    (tmp_path / "pids.release").touch()
    assert [row.status for row in run(user("troubled"), resume=True, **options).rows] == ["ok"] * 3


@pytest.mark.slow
def test_the_grid_outlives_its_server(run):
    rows = run(user("troubled"), set={"trouble": ["server", "none"]}).rows
    assert [row.status for row in rows] == ["crashed", "ok"]


def test_a_lone_row_is_checked_once_resume_gives_it_company(run, tmp_path):
    run(user("attention"), set="gradient_fault=0", out=tmp_path / "r.json")
    results = run(user("attention"), set="gradient_fault=0,0.05", out=tmp_path / "r.json", resume=True)
    # The new row is paired with a new process of the baseline, not with the old one.
    assert [[process.round for process in row.processes] for row in results.rows] == [[0, 1], [1]]
    assert results.rows[1].check.verdict == "mismatch"


def linear_source(width):
    return f"import user_models\ndef build():\n    return user_models.linear(width={width})\n"


@pytest.mark.parametrize("edited", ["mine.py", "helper.py"])
def test_resume_measures_again_what_has_been_edited(run, tmp_path, edited):
    source, out = tmp_path / "mine.py", tmp_path / "r.json"
    source.write_text("from helper import build")
    for width in (4, 16):
        (tmp_path / edited).write_text(linear_source(width))
        (row,) = run(f"{source}:build", out=out, resume=True).rows
        assert (row.parameters, len(row.processes)) == (width**2, 1)
    assert stepbench.load(f"{out}.1.bak").rows[0].parameters == 16


@pytest.mark.parametrize("width", [4, 16])
def test_an_edit_between_rounds_leaves_no_figures(run, launcher, tmp_path, width):
    class Edit(Listener):
        def finished(self, row):
            helper.write_text(linear_source(width))

    source, helper = tmp_path / "mine.py", tmp_path / "helper.py"
    source.write_text("def build():\n    import helper\n    return helper.build()")
    helper.write_text(linear_source(4))
    (row,) = run(f"{source}:build", rounds=2, listener=Edit()).rows
    assert ("edited between rounds" in (row.reason or "")) == (row.step_ms is None) == (width != 4)
    if width != 4:
        helper.write_text(linear_source(4))
        pinned = {"compile": "off", "checkpointing": "off", "optimizer_impl": "loop", "steps": 2}
        request = make_request([f"{source}:build"], {"device": "cpu", **pinned}, "tune")
        with pytest.raises(stepbench.StepbenchError, match="edited between rounds"):
            TuneStudy(request, Edit()).run(launcher)


@pytest.mark.parametrize("handler", ["lambda *_: sys.exit(143)", "signal.default_int_handler"])
def test_resume_runs_a_row_again_whose_own_handler_took_the_signal(run, tmp_path, handler):
    (source := tmp_path / "mine.py").write_text(
        "import pathlib, signal, sys, user_models\n"
        "def build():\n"
        f"    signal.signal(signal.SIGTERM, {handler})\n"
        "    if pathlib.Path(__file__).with_name('preempt').exists():\n"
        "        signal.raise_signal(signal.SIGTERM)\n"
        "    return user_models.linear(width=4)"
    )
    (tmp_path / "preempt").touch()
    assert run(f"{source}:build", out=tmp_path / "r.json").rows[0].status == "error"
    (tmp_path / "preempt").unlink()
    assert run(f"{source}:build", out=tmp_path / "r.json", resume=True).rows[0].status == "ok"


def test_a_file_that_only_the_first_round_imports_is_no_edit(run, tmp_path):
    (tmp_path / "prepare.py").write_text("import pathlib\npathlib.Path(__file__).with_name('ready').touch()")
    (source := tmp_path / "mine.py").write_text(
        "import pathlib, user_models\n"
        "def build():\n"
        "    if not pathlib.Path(__file__).with_name('ready').exists():\n"
        "        import prepare\n"
        "    return user_models.linear(width=4)"
    )
    (row,) = run(f"{source}:build", rounds=2).rows
    assert len(row.processes) == 2 and set(row.observed["source_files"]) >= {"mine.py", "prepare.py"}


def test_a_step_that_recompiles_without_end_names_the_guard(run):
    (row,) = run(user("counting")).rows
    assert row.status == "error" and "keeps recompiling" in row.reason and "label" in row.reason


@pytest.mark.slow
def test_a_set_value_that_breaks_the_forward_pass_is_named(run):
    (row,) = run("mini-llama", batch=1, seq=16, set="num_key_value_heads=3").rows
    assert row.status == "error" and "--set num_key_value_heads" in row.reason


def test_out_is_never_the_models_own_file(run, tmp_path):
    config = tmp_path / "config.json"
    config.write_text('{"model_type": "gpt2"}')
    for model in (config, tmp_path):
        with pytest.raises(stepbench.UsageError, match=r"--out .* is the file of the model"):
            run(str(model), out=config)


def test_a_failed_save_names_the_file_that_was_asked_for(run, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere/r\.json"):
        run(user("linear"), dry_run=True).save(tmp_path / "nowhere" / "r.json")


def test_a_full_temporary_folder_stops_the_run_and_fails_no_row(run, tmp_path, monkeypatch):
    full = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: full)
    options = {"trouble": ["second-process"], "note": str(tmp_path / "pid")}
    with pytest.raises(stepbench.StepbenchError, match="set TMPDIR"):
        run(user("troubled"), set=options, rounds=2, out=tmp_path / "r.json")
    assert [row.status for row in stepbench.load(tmp_path / "r.json").rows] == ["ok"]


@pytest.mark.parametrize("ended", ["sdpa", "eager"])
@pytest.mark.parametrize(("fault", "then"), [("crashed", "ok"), ("error", "error")])
def test_resume_measures_a_row_whose_worker_was_ended(tmp_path, ended, fault, then):
    options = {"attention": "sdpa,eager", "rounds": 2, "out": tmp_path / "r.json", "resume": True}
    for faults, status in (({("attention", ended): fault}, fault), ({}, then)):
        results = RunStudy(make_request(["gpt2"], options), Listener()).run(FakeLauncher(faults=faults))
        assert [row.status for row in results.rows if row.variant["attention"] == ended] == [status]
    assert not results.unfinished
