"""`stepbench diff`, on saved results of every command and on edits to them."""

import json
import math
import random
import subprocess
import sys

import pytest
from helpers import ROOT, variant

import stepbench
from stepbench.axes import row_id
from stepbench.cli.main import main
from stepbench.commands.diff.diff import Limits, diff
from stepbench.results.results import Results
from stepbench.results.row import Check, Memory, Process, Row
from stepbench.results.stats import Rule
from stepbench.results.summary import summarize
from stepbench.study.compare import compare

TIMED = ["run", "optim", "parallel", "graph", "profile", "watch", "tune"]


def saved(command):
    return stepbench.load(ROOT / "tests" / "results" / f"format-1-{command}.json")


def measured(
    times=(10, 8), seed=0, noise=0.01, rounds=3, model="model", load=0.0, jitter=0.005, **environment
):
    rng, rows = random.Random(seed), []
    for place, ms in enumerate(times):
        values = variant(set={"n": place})
        row = Row(id=row_id(model, values), model=model, variant=values, memory=Memory(peak_bytes=10**9))
        for number in range(rounds):
            level = ms * rng.lognormvariate(0, noise)
            steps = [level * rng.lognormvariate(0, jitter) for _ in range(6)]
            row.processes.append(Process(round=number, step_ms=steps, other_cpu_cores=load))
        summarize(row, Rule(rounds, sequential=False), None)
        rows.append(row)
    compare(rows, Rule(rounds, sequential=False))
    usual = {"host": "one", "device": "cpu", "cpu_cores": 2, "threads": 2}
    return Results(command="run", environment=usual | environment, rows=rows)


def regressions(old, new, **limits):
    return [list(finding.regressions) for finding in diff(old, new, Limits(**limits)).findings]


@pytest.fixture
def gate(tmp_path, capsys, monkeypatch):
    """The command's status, and its output on one line."""
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.chdir(tmp_path)

    def run_gate(old, new, *flags):
        for name, results in (("old.json", old), ("new.json", new)):
            (tmp_path / name).write_text(results if isinstance(results, str) else results.model_dump_json())
        status = main(["diff", "old.json", "new.json", *flags])
        return status, " ".join("".join(capsys.readouterr()).split())

    return run_gate


@pytest.mark.parametrize("command", [*TIMED, "estimate"])
def test_a_file_passes_against_itself_and_fails_with_a_tenth_more_memory(gate, command):
    new = saved(command)
    assert gate(saved(command), new)[0] == 0
    memory = new.rows[0].memory
    name = "peak_bytes" if memory.peak_bytes else "process_bytes"
    setattr(memory, name, round(getattr(memory, name) * 1.1))
    new.environment["host"] = "another"
    status, said = gate(saved(command), new)
    assert status == 1 and "1 larger" in said and "grew by 10.0%" in said
    assert gate(saved(command), new, "--max-memory-growth", "11%")[0] == 0


@pytest.mark.parametrize("samples_too", [False, True])
@pytest.mark.parametrize("command", TIMED)
def test_times_scaled_by_hand_are_caught_however_noisy_the_file(gate, command, samples_too):
    new = saved(command)
    new.rows[0].step_ms.median *= 1.3
    for process in new.rows[0].processes if samples_too else ():
        process.step_ms = [ms * 1.3 for ms in process.step_ms]
    status, said = gate(saved(command), new)
    assert status == 1 and "+30%" in said and "1 slower" in said and "gated directly" in said
    assert gate(saved(command), new, "--max-slowdown", "30%")[0] == 0


@pytest.mark.parametrize("rounds", [1, 3])
@pytest.mark.parametrize(("factor", "expected"), [(1, []), (0.5, []), (1.12, []), (1.33, ["slower"])])
def test_on_one_host_a_slowdown_must_exceed_the_limit_and_the_drift(rounds, factor, expected):
    new = measured([10 * factor, 8 * factor], seed=1, rounds=rounds)
    assert regressions(measured(rounds=rounds), new) == [expected] * 2


def test_less_drift_is_allowed_on_a_gpu_or_when_asked(gate):
    old, new = measured(noise=0.002), measured([11.2, 8], seed=1, noise=0.002)
    status, said = gate(old, new)
    assert status == 0 and "Unclear in 1" in said
    assert gate(old, new, "--drift", "2%")[0] == 1
    old.environment["device"] = new.environment["device"] = "cuda:0"
    assert gate(old, new)[0] == 1


def test_a_row_whose_steps_are_unsteady_is_allowed_more_drift(gate):
    """An H100 gave these times for unchanged code whose step waits for the host."""
    old, new = (measured([ms], seed, jitter=0.08, device="cuda:0") for seed, ms in enumerate([8.8, 10.7]))
    status, said = gate(old, new)
    assert status == 0 and "allowing 20% for drift" in said
    assert gate(old, new, "--drift", "3%")[0] == 1
    assert regressions(old, measured([13], 1, jitter=0.3, device="cuda:0")) == [["slower"]]
    old.rows += measured([1, 8], device="cuda:0").rows[1:]
    new.rows += measured([1, 9], 1, device="cuda:0").rows[1:]
    assert regressions(old, new) == [[], ["slower"]]
    assert "allowing 3% to 20% for drift" in gate(old, new)[1]


@pytest.mark.parametrize("other", [{"host": "two"}, {"cpu": "another"}, {"device_name": "H100"}])
def test_on_another_host_time_goes_by_the_ratio_to_the_baseline(gate, other):
    status, said = gate(measured(), measured([30, 24], seed=1, **other))
    assert status == 0 and "through each row's ratio" in said and f"({next(iter(other))} changed)" in said
    assert "1 time is not gated: the hosts differ" in said and "not gated in 1" in said
    assert regressions(measured(), measured([5, 5.2], seed=1, **other)) == [[], ["slower"]]


def test_a_slowdown_that_the_yardstick_shares_is_the_hosts(gate):
    def paced(ms, yardstick_ms, seed, **environment):
        results = measured([ms], seed, **environment)
        for process in results.rows[0].processes:
            process.yardstick_ms = yardstick_ms
        return results

    old = paced(18, 1.3, 0)
    status, said = gate(old, paced(28, 2.2, 1))
    assert status == 0 and "busier or slower in one run" in said
    for new in (paced(28, 1.3, 1), paced(48, 2.2, 1), paced(28, None, 1), paced(28, 2.2, 1, python="3.99")):
        assert regressions(old, new) == [["slower"]]


def test_a_reordered_grid_keeps_the_old_baseline():
    new = measured(seed=1, host="two")
    new.rows.reverse()
    compare(new.rows, Rule())
    assert diff(measured(), new, Limits()).findings[1].time.ratio == pytest.approx(1, abs=0.03)


def test_noise_and_a_busier_host_make_a_slowdown_unclear(gate):
    assert regressions(measured(), measured([13, 10.4], seed=1)) == [["slower"]] * 2
    assert regressions(measured(noise=0.3), measured([13, 10.4], seed=1, noise=0.3)) == [[], []]
    status, said = gate(measured(), measured([20, 16], seed=1, load=1.0))
    assert status == 0 and "busier or slower in one run" in said
    assert gate(measured(load=1.0), measured([20, 16], seed=1))[0] == 1


@pytest.mark.parametrize("throttled", [False, True])
def test_a_gpu_that_is_shared_or_throttled_in_one_run_explains_its_time(gate, throttled):
    from stepbench.worker.measure import timing

    window = timing._Window({}, False, 0, 0.0, ["thermal"], None)
    warnings = timing._disturbances(window, None) if throttled else [timing.BUSY_GPU]

    def disturbed(ms, seed):
        results = measured([ms], seed, device="cuda:0")
        results.rows[0].warnings = warnings
        return results

    status, said = gate(measured([10], device="cuda:0"), disturbed(20, 1))
    assert status == 0 and "unclear" in said and f"NEW warns: {warnings[0]}" in said
    status, said = gate(disturbed(20, 0), measured([10], 1, device="cuda:0"))
    assert status == 0 and "faster" not in said and f"OLD warns: {warnings[0]}" in said
    for new in (measured([20], 1, device="cuda:0"), disturbed(20, 1)):
        assert regressions(disturbed(10, 0), new) == [["slower"]]


def test_many_noisy_rows_raise_no_more_false_alarms_than_one():
    runs = [measured([10] * 40, seed=seed, noise=0.1) for seed in range(21)]
    assert sum(bool(diff(runs[0], run, Limits()).regressed) for run in runs[1:]) <= 1
    found = regressions(measured([10] * 300, noise=0.02), measured([10] * 299 + [13], seed=1, noise=0.02))
    assert found == [[]] * 299 + [["slower"]]


def test_a_new_periodic_cost_counts_though_the_median_hides_it():
    new = measured(seed=1)
    for process in new.rows[1].processes:
        process.step_ms[0] *= 5
    summarize(new.rows[1], Rule(), None)
    assert regressions(measured(), new) == [[], ["slower"]]


def test_rows_that_fail_mismatch_or_go_missing_are_regressions_and_the_reverse_is_not(gate):
    good, bad = measured([10] * 4), measured([10] * 4)
    bad.rows[1] = Row(
        **bad.rows[1].model_dump(include={"id", "model", "variant"}), status="oom", reason="full"
    )
    bad.rows[2].check = Check(verdict="mismatch", reason="the loss differs.")
    del bad.rows[3]
    status, said = gate(good, bad)
    assert status == 1 and "3 of 4 rows: 1 oom, 1 mismatch, 1 missing." in said and "the loss differs" in said
    status, said = gate(bad, good)
    assert status == 0 and said.count("mended") == 2 and " new " in said
    assert gate(bad, bad)[0] == 0 and "still fails" in gate(bad, bad)[1]
    bad.rows[1].status, bad.unfinished = "timeout", [bad.rows[1].id]
    assert " not run" in gate(bad, bad)[1] and gate(good, bad)[0] == 1
    assert gate(good, measured(model="renamed"))[0] == 1


def test_a_watched_script_that_now_fails_is_a_regression():
    new = saved("watch")
    new.rows[0].watch.ending, new.rows[0].watch.exit_status = "failed", 1
    assert regressions(saved("watch"), new) == [["failed"]]


def test_tune_is_not_held_to_what_its_search_happened_to_try_or_pick():
    old, new = saved("tune"), saved("tune")
    new.rows[-1].status = "timeout"
    assert not any(regressions(old, new))
    new.best.step_ms.median *= 2
    assert regressions(old, new)[0] == ["slower"]
    new.best = new.tuning.final[0]  # as when noise keeps the proof from showing the gain
    assert not any(regressions(old, new))
    new.best = None
    assert regressions(old, new)[0] == ["missing"]


def test_an_estimates_search_is_held_to_its_answer():
    def found(batch, fits="yes"):
        values = variant(batch=batch or 1)
        row = Row(id=row_id("model", values), model="model", variant=values, max_batch=batch, fits=fits)
        row.memory.peak_bytes = 10**9 + batch * 10**7
        return Results(command="estimate", settings={"max_batch": True}, rows=[row])

    assert regressions(found(40), found(80)) == regressions(found(40), found(39)) == [[]]
    assert regressions(found(40), found(30)) == [["smaller batch"]]
    assert regressions(found(40), found(0, "no")) == [["too large", "smaller batch"]]
    (finding,) = diff(found(40), found(80), Limits()).findings
    assert finding.not_gated[0].startswith("the largest batch has changed, so the times")
    larger = found(80)
    larger.rows[0].gpu_bytes = 10**11
    with pytest.raises(stepbench.UsageError, match="largest batch is not gated, since the GPUs' memory"):
        diff(found(40), larger, Limits())


def test_changes_are_shown_and_a_users_text_stays_text(gate, tmp_path):
    model = "[red]a|b\x1b[2J<img>"
    old, new = measured(model=model, torch="2.11.0"), measured(model=model, seed=1, torch="2.14.1")
    new.settings["seed"], new.rows[0].observed["attention_kernel"] = 7, "math"
    new.rows[1] = Row(id=new.rows[1].id, model=model, variant=new.rows[1].variant, status="error")
    new.rows[1].reason = "[/bold] @someone\n# Title"
    status, said = gate(old, new, "--out", "diff.md")
    assert status == 1 and "torch: 2.11.0 → 2.14.1" in said and "settings.seed: – → 7" in said
    assert "attention_kernel – → math" in said and r"[red]a|b\x1b[2J<img>" in said and "[/bold]" in said
    lines = (tmp_path / "diff.md").read_text().splitlines()
    assert lines[0] == "**Regression in 1 of 2 rows: 1 error.**" and "| torch | 2.11.0 | 2.14.1 |" in lines
    assert lines[4].startswith(r"| 2 | \[red\]a\|b\\x1b\[2J") and "<img" not in lines[4]
    assert r"- **2**: now error: \[/bold\] `@someone`<br>\# Title" in lines


def test_a_long_table_lists_the_regressions_and_markdown_all_rows(gate, tmp_path):
    status, said = gate(measured([10] * 60), measured([10] * 59 + [20], seed=1), "--out", "diff.md")
    assert status == 1 and "60 n=59" in said and "59 rows are not listed" in said
    assert (tmp_path / "diff.md").read_text().count("passes") == 59


def test_files_that_cannot_be_compared_never_pass(gate):
    failed, lone = measured([10]), measured([10], host="two")
    failed.rows[0].status, lone.rows[0].memory = "error", Memory()
    wild = json.loads(measured().model_dump_json())
    wild["rows"][0]["step_ms"]["median"] = math.nan
    for old, new, message in [
        (failed, failed, "nothing to compare: no row is ok in both"),
        (Results(command="run", rows=[]), measured(), "nothing to compare"),
        (measured([10]), lone, "nothing to compare: memory is not gated"),
        (saved("run"), saved("estimate"), "cannot be compared"),
        (measured(), measured().model_dump_json()[:99], "cut short"),
        (measured(), json.dumps(wild), "NaN"),
    ]:
        status, said = gate(old, new)
        assert status == 2 and message in said


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-slowdown", "0.5"], "as in 5%"),
        (["--max-memory-growth=-5%"], "as in 5%"),
        (["--drift", "nan%"], "as in 5%"),
        (["--out", "old.json"], "name a .md file"),
        (["--out", "no/such.md"], "does not exist"),
        (["--max-slowdwn", "5%"], "Did you mean '--max-slowdown'"),
    ],
)
def test_bad_flags_are_status_2(gate, flags, message):
    status, said = gate(measured(), measured(), *flags)
    assert status == 2 and message in said


@pytest.mark.parametrize("command", [*TIMED, "estimate"])
def test_any_row_may_be_cut_from_a_file(tmp_path, capsys, command):
    whole, cut = ROOT / "tests" / "results" / f"format-1-{command}.json", tmp_path / "cut.json"
    data = json.loads(whole.read_text(encoding="utf-8"))
    for row in data["rows"]:
        cut.write_text(json.dumps(data | {"rows": [other for other in data["rows"] if other is not row]}))
        # Which trials a search makes is a matter of noise.
        missing = row["status"] == "ok" and command != "tune"
        assert main(["diff", str(whole), str(cut)]) == missing
        assert ("missing" in capsys.readouterr().out) == missing
        assert main(["diff", str(cut), str(whole)]) == (0 if len(data["rows"]) > 1 else 2)
        capsys.readouterr()


def test_diff_never_imports_torch():
    file = ROOT / "tests" / "results" / "format-1-run.json"
    command = [sys.executable, "-X", "importtime", "-m", "stepbench", "diff", file, file]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "stepbench.commands.diff.view" in imported and "torch" not in imported


def test_ci_runners_of_one_image_are_different_hosts(monkeypatch):
    from stepbench.worker import machine

    def host(boot):
        monkeypatch.setattr(machine, "_read", lambda path: boot if "boot_id" in path else "one image")
        return machine.host()

    monkeypatch.delenv("CI", raising=False)
    assert host("first") == host("second")
    monkeypatch.setenv("CI", "true")
    assert host("first") == host("first") != host("second")
