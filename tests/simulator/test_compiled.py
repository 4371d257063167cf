"""Estimates of compiled rows, against PyTorch's own partitioner and against the eager step."""

import runpy
from pathlib import Path

import pytest
import torch
from helpers import rendered

from stepbench.report.sharing import shareable

SOURCE = Path(__file__).with_name("timed_models.py")
POINTWISE = {"gpu": "h100", "precision": "fp32", "phases": "forward+backward"}


def saved_by_the_real_partitioner():
    model, inputs, _ = runpy.run_path(str(SOURCE))["pointwise"]()
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.setdefault(t.data_ptr(), t), lambda t: t):
        torch.compile(model, backend="aot_eager_decomp_partition")(inputs)
    others = {tensor.data_ptr() for tensor in (inputs, *model.parameters())}
    return sum(tensor.nbytes for address, tensor in saved.items() if address not in others)


def test_compiling_saves_what_the_partitioner_saves_and_fuses_kernels(estimate):
    eager, compiled = estimate(f"{SOURCE}:pointwise", compile="off,default", **POINTWISE).rows
    assert compiled.memory.by_kind["activations"] == pytest.approx(saved_by_the_real_partitioner(), abs=512)
    assert compiled.memory.peak_bytes < eager.memory.peak_bytes
    assert compiled.prediction.kernel_ms["memory-bound"] < 0.5 * eager.prediction.kernel_ms["memory-bound"]
    assert compiled.fits == "yes" and "estimated_as" not in compiled.observed


def test_a_graph_break_gets_the_eager_figures_and_no_verdict(estimate):
    results = estimate(f"{SOURCE}:pointwise", compile="off,default", set="then=prints", **POINTWISE)
    eager, compiled = results.rows
    assert (compiled.fits, compiled.step_ms, compiled.memory) == (None, None, eager.memory)
    assert "Dynamo finds a graph break: Failed to trace" in " ".join(rendered(results).split())


def test_a_shared_report_has_none_of_dynamos_text(estimate):
    results = estimate(f"{SOURCE}:pointwise", compile="default", set="then=prints", **POINTWISE)
    assert shareable(results).rows[0].observed["untimed"].endswith("graph break: <not shared>")


@pytest.mark.slow
def test_compiled_blocks_are_predicted_under_fsdp(estimate):
    options = {"gpu": "h100", "batch": 16, "parallel": "fsdp", "world_size": 4}
    eager, blocks = estimate("mini-llama", compile="off,blocks", **options).rows
    assert blocks.fits == "yes" and blocks.memory.peak_bytes < eager.memory.peak_bytes


def test_a_compiled_verdict_leaves_room_for_its_errors(estimate):
    options = POINTWISE | {"batch": 2**20, "compile": "default"}
    needed = estimate(f"{SOURCE}:pointwise", **options).rows[0].memory.process_bytes
    (tight,) = estimate(f"{SOURCE}:pointwise", **options, gpu_memory=int(1.05 * needed)).rows
    assert tight.fits == "marginal"


@pytest.mark.slow
def test_a_cuda_graph_frees_a_small_step_from_its_host_and_the_step_uses_its_techniques(estimate):
    eager, graphed, step = estimate("mini-llama", gpu="h100", compile="off,cudagraph,step").rows
    assert eager.prediction.bound_by == "launches" and step.prediction.gpu_ms < graphed.prediction.gpu_ms
    assert 1 < step.step_ms.median <= graphed.step_ms.median < 0.5 * eager.step_ms.median
    assert step.memory.by_kind["gradients"] == pytest.approx(eager.memory.by_kind["gradients"], rel=0.01)
    assert {"graph", "compile", "head", "direct", "update"} <= set(step.observed["techniques"])


@pytest.mark.slow
def test_a_padded_step_waits_while_the_host_plans_it(estimate):
    (row,) = estimate("mini-llama", gpu="h100", compile="step", padding=0.3).rows
    assert "unpad" in row.observed["techniques"]
    assert row.step_ms.median == pytest.approx(row.prediction.gpu_ms + row.prediction.host_ms, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options", "peak_gb"),
    [
        pytest.param("qwen3-0.6b", {"batch": 2, "set": {"num_hidden_layers": 4}}, 5.447, id="unused logits"),
        pytest.param("gpt2", {"batch": 8, "seq": 1024}, 7.258, id="padded matmuls"),
        pytest.param("timm:resnet34", {"batch": 128}, 2.487, id="max pooling"),
    ],
)
def test_a_compiled_peak_is_the_one_that_an_h100_measured(estimate, model, options, peak_gb):
    (row,) = estimate(model, gpu="h100", compile="default", **options).rows
    assert row.memory.peak_bytes / 1e9 == pytest.approx(peak_gb, rel=0.02)
