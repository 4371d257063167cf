"""`--compile step` and `--compile cudagraph` as rows of `stepbench run`."""

import pytest
from helpers import ROOT, rendered, user, verdicts

SIMULATED = f"{ROOT / 'tests' / 'simulated_rows.py'}:build"


@pytest.mark.slow
def test_a_cpu_gets_the_compiled_step_and_is_told_what_it_goes_without(run):
    results = run(user("linear"), compile="off,step,cudagraph", clip=1)
    _, step, captured = results.rows
    assert step.check.verdict == "match", step.log
    assert step.observed["techniques"] == ["compile"] and step.compilation.graphs == 1
    assert step.forward_ms and step.backward_ms and step.optimizer_ms
    notes = " ".join(rendered(results).split())
    left_out = "graph, masks, attend, head, direct, overlap, update, fuse"
    assert f"without {left_out}: it needs an NVIDIA GPU." in notes
    assert captured.status == "unsupported" and "NVIDIA GPU" in captured.reason


def test_a_row_without_a_backward_pass_is_unsupported(run):
    (row,) = run(user("linear"), compile="step", phases="no-grad").rows
    assert row.status == "unsupported" and "backward" in row.reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "updates_in_graph"),
    [({"clip": 0.1}, True), ({"accumulate": 2}, True), ({"phases": "forward+backward"}, False)],
)
def test_captured_rows_match_and_give_no_phase_times(run, options, updates_in_graph):
    pytest.importorskip("triton")
    if pytest.importorskip("torch").cuda.is_available():
        pytest.skip("Triton's interpreter is on only where there is no GPU")
    results = run(SIMULATED, compile="off,cudagraph,step", **options)
    _, captured, step = results.rows
    assert verdicts(results) == ["match"] * 3, [(row.reason, row.log) for row in results.rows]
    assert captured.observed["techniques"] == ["graph"]
    assert {"graph", "compile", "head", "overlap"} <= set(step.observed["techniques"])
    assert ("update" in step.observed["techniques"]) == updates_in_graph
    assert step.forward_ms is None and step.backward_ms is None
    assert (step.optimizer_ms is not None) == ("accumulate" in options)


@pytest.mark.slow
def test_a_ragged_row_is_unpadded_and_matches(run):
    _, step = run("mini-llama", compile="off,step", lengths="lognormal:9", seq=64, batch=3).rows
    assert step.check.verdict == "match", step.log
    assert "unpad" in step.observed["techniques"] and step.compilation.graphs == 1
