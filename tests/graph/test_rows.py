"""`--compile fx`, `--memory-budget` and `stepbench graph`, through real workers."""

import pytest
import torch
from helpers import ROOT, make_request, rendered, user, verdicts

import stepbench
from stepbench.commands.graph.study import GraphStudy
from stepbench.study.progress import Listener
from stepbench.worker.steps.fx_step import FxStep

SHAPE = {"batch": 2, "seq": 64}


def graph(launcher, *models, **options):
    options = {"device": "cpu", "warmup": 1, "steps": 2, **options}
    return GraphStudy(make_request(models, options, "graph"), Listener()).run(launcher)


@pytest.mark.slow
def test_fx_rows_meet_their_budgets_and_match(run):
    results = run(
        "mini-gpt2", compile="off,fx", memory_budget="off,12MB,1MB", optimizer_impl="foreach", **SHAPE
    )
    plain, traced, fitted, hopeless = results.rows
    assert [row.variant["memory_budget"] for row in results.rows] == ["off", "off", 12 * 10**6, 10**6]
    assert [row.variant["optimizer_impl"] for row in results.rows] == ["foreach", *["fused"] * 3]
    assert verdicts(results)[:3] == ["match"] * 3
    assert fitted.memory.peak_bytes <= 12e6 < traced.memory.peak_bytes <= 1.01 * plain.memory.peak_bytes
    assert fitted.observed["recomputed_nodes"] > 0
    assert traced.backward_ms and fitted.flops_per_step == plain.flops_per_step
    assert hopeless.status == "unsupported" and "The smallest that can is" in hopeless.reason
    assert "memory-budget=12.0MB" in rendered(results)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("mini-llama", {"precision": "fp16-mixed", "accumulate": 2, "clip": 1, "train": "lora:2"}),
        ("mini-bert", {"precision": "bf16-true", "padding": 0.25, "phases": "forward+backward"}),
    ],
)
def test_fx_rows_with_other_axes(run, model, options):
    assert verdicts(run(model, compile="off,fx", batch=2, seq=16, **options)) == ["match"] * 2


@pytest.mark.slow
def test_the_check_sees_a_fault_in_an_fx_row(run):
    results = run(f"{ROOT}/benchmarks/planted.py:build", compile="fx", set="fault=0,0.05", batch=2, seq=16)
    assert verdicts(results)[1] == "mismatch"


def test_a_budget_without_fx_rows_is_idle(run):
    with pytest.raises(stepbench.UsageError, match="only --compile fx meets a budget"):
        run("mini-llama", memory_budget="1GB,2GB")


@pytest.mark.slow
def test_graph_saves_the_analysis_and_the_code(launcher, tmp_path):
    results = graph(launcher, "mini-gpt2", memory_budget="off,12MB", out=tmp_path / "g.json", **SHAPE)
    plain, fitted = stepbench.load(tmp_path / "g.json").rows
    for row in (plain, fitted):
        assert row.graph.peak_bytes == pytest.approx(row.memory.peak_bytes, rel=0.002)
        assert len(row.graph.timeline) == len(row.graph.nodes)
        assert row.step_ms.median > 0
        code = (tmp_path / row.graph.code_file).read_text()
        compile(code, "graph.py", "exec")
        assert ("recomputed_" in code) == (row is fitted)
    assert fitted.graph.plain_peak_bytes == plain.graph.peak_bytes > 12e6 >= fitted.memory.peak_bytes
    shown = rendered(results)
    for text in ("costliest activations", "transformer.h.*.mlp", "operators are recomputed"):
        assert text in " ".join(shown.split())
    assert max(map(len, shown.splitlines())) <= 80


def test_graph_of_a_step_that_does_not_fit(launcher):
    (row,) = graph(launcher, user("all_pairs")).rows
    assert row.graph.peak_bytes > 1e12
    assert (row.status, row.memory.peak_bytes, row.step_ms) == ("ok", None, None)
    assert "the step was not run" in row.warnings[-1]


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["gpt2", "bert-base"])
def test_on_a_gpu_rows_are_replayed_within_their_predicted_peak(run, launcher, model):
    options = {
        "device": "cuda",
        "batch": 8,
        "seq": 512,
        "memory_budget": "off,4.7GB" if model == "gpt2" else "off,3.7GB",
    }
    for row in graph(launcher, model, **options).rows:
        assert row.observed["cuda_graphs"], row.observed
        assert row.graph.peak_bytes == pytest.approx(row.memory.peak_bytes, rel=0.02)
        assert row.memory.peak_bytes <= (row.graph.budget_bytes or row.memory.peak_bytes)
    results = run(model, compile="off,fx", **options)
    assert verdicts(results) == ["match"] * 3, [(row.reason, row.check.reason) for row in results.rows]


def test_the_check_s_flags_for_the_backward_pass_do_not_count_as_the_step_s_own():
    """On a GPU the check changes cuBLAS's flags. A convolution on the CPU reads oneDNN's."""
    model, batch = torch.nn.Conv1d(2, 2, 1), torch.randn(1, 2, 3)
    step = FxStep(model, model, batch, lambda m, x: m(x).sum(), torch.device("cpu"), "forward+backward")
    step.around_backward = lambda: torch.backends.mkldnn.flags(enabled=False)
    step.compute_gradients(loss_scale=2.0)
    assert model.bias.grad.tolist() == [6.0, 6.0]
