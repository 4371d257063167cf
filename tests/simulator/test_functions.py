"""Users' own code under an estimate."""

import re
import runpy
from pathlib import Path

import pytest
from helpers import config_file, rendered

from stepbench.base import gpus
from stepbench.commands.estimate.estimator import Estimator
from stepbench.simulator.device.triton_launches import written_parameters
from stepbench.spec.model_spec import parse_model
from stepbench.spec.settings import Settings

SOURCE = Path(__file__).with_name("gpu_models.py")
WEIGHTS = 4 * 2 * 1024 * 1025


def own(function):
    return f"{SOURCE}:{function}"


@pytest.mark.slow
def test_only_what_is_put_on_the_gpu_counts(estimate):
    (plain,) = estimate(own("plain"), precision="fp32").rows
    assert plain.memory.by_kind["activations"] == pytest.approx(2 * 4 * 4096 * 1024, abs=1024)
    rows = estimate(own("placed"), precision="fp32", set="how=context,meta,copied,numpy,sliced").rows
    assert [row.reason for row in rows] == [None] * 5
    assert [row.memory.peak_bytes for row in rows] == pytest.approx([plain.memory.peak_bytes] * 5, rel=0.02)


@pytest.mark.slow
def test_the_users_own_autocast_is_cudas(estimate):
    settings = ["device_type=cuda,cpu", "recompute=false,true"]
    rows = estimate(own("own_autocast"), precision="fp32", set=settings).rows
    assert [row.reason for row in rows] == [None] * 4  # the function asserts the types
    assert [row.observed.get("computes_in") for row in rows] == ["fp16", "fp16", None, None]
    half, _, full, _ = (row.memory.by_kind["activations"] for row in rows)
    assert half == pytest.approx(
        3 * 2 * 4096 * 1024 + 2 * 1024**2, rel=0.01
    )  # with the input's and a weight's casts
    assert full == pytest.approx(2 * 4 * 4096 * 1024, rel=0.01)


def test_the_users_own_optimizer_has_cudas_defaults(estimate):
    for row in estimate(own("own_optimizer"), precision="fp32", set="capturable=false,true").rows:
        assert (row.variant["optimizer_impl"], row.memory.peak_phase) == ("foreach", "optimizer")
        assert row.memory.at_peak["temporaries"] - 64 * 2**20 == pytest.approx(WEIGHTS, rel=0.15)


@pytest.mark.slow
def test_optimizers_keep_their_own_state(estimate):
    rows = estimate(
        own("plain"), optimizer="sgd,rmsprop,adafactor,nadam", clip=1, precision="fp16-mixed"
    ).rows
    copies = [row.memory.by_kind["optimizer_state"] / WEIGHTS for row in rows]
    assert copies == pytest.approx([1, 1, 0, 2], abs=0.01)


@pytest.mark.slow
def test_reading_values_is_refused_with_the_line(estimate):
    lines = SOURCE.read_text().splitlines()
    rows = estimate(own("reads"), set="how=branch,mask,list,print,weight").rows
    for row, code in zip(rows, ["sum() > 0", "hidden > 0", "tolist", "print", "bias[0]"], strict=True):
        assert (row.status, row.memory.peak_bytes) == ("unsupported", None)
        assert (
            code in lines[int(re.match(r"gpu_models.py:(\d+) .* reads a tensor's values", row.reason)[1]) - 1]
        )


def test_reading_past_pytorch_gives_no_figure(estimate):
    (row,) = estimate(own("reads"), set="how=pointer").rows
    assert row.status == "crashed"
    assert "gpu_models.py" in row.log and "Extension modules" not in row.log


def test_ids_and_masks_can_be_read(estimate):
    few, many = estimate(own("reads_ids"), precision="fp32", set="kept=100,1100").rows
    gap = many.memory.by_kind["activations"] - few.memory.by_kind["activations"]
    assert gap == 3 * 4 * 4000 * 1024


@pytest.mark.slow
def test_a_mixture_of_experts_routes_evenly_and_says_so(estimate, tmp_path):
    (row,) = estimate(own("mixture")).rows
    assert row.observed["routing"] == "even"
    assert re.match(r"gpu_models.py:\d+ .*torch.where.* equally often", row.warnings[0])

    for experts in ({}, {"experts_implementation": "eager"}):
        config = config_file(tmp_path, model_type="mixtral", num_key_value_heads=2, vocab_size=64, **experts)
        (row,) = estimate(config, seq=64).rows
        assert row.observed["routing"] == "even"
        assert row.memory.by_kind["gradients"] == row.memory.by_kind["parameters"]


def test_a_step_that_hoards_is_warned_of(estimate):
    (row,) = estimate(own("hoards"), precision="fp32", gpu="h100", max_batch=True).rows
    assert "keeps 17 MB more" in row.warnings[0]
    assert (row.fits, row.max_batch, row.remedies) == (None, None, None)


def test_a_read_number_can_be_logged_but_decides_nothing(estimate):
    logged, *others = estimate(own("logs"), set="then=nothing,compare,isnan,scale").rows
    assert logged.reason is None
    assert ["reads a tensor's values" in row.reason for row in others] == [True] * 3


def test_the_users_own_compilation_gets_no_verdict(estimate):
    results = estimate(own("compiles"), gpu="l4", set="what=module,function,unused")
    assert [row.fits for row in results.rows] == [None, None, "yes"]
    text = " ".join(rendered(results).split())
    assert (
        "without the torch.compile in the step's own code, since torch.compile has backend='eager'." in text
    )
    assert "1 of 3 rows will fit. An estimate cannot tell for 2 of them." in text


@pytest.mark.parametrize("case", ["recurrent", "sometimes"])
def test_a_figure_in_doubt_is_sure_to_fit_only_with_room_to_spare(estimate, launcher, case):
    (row,) = estimate(own("doubtful"), precision="fp32", gpu="h100", set={"case": case}).rows
    tight = Estimator(launcher, Settings(), gpus.target("h100", int(1.03 * row.memory.process_bytes)))
    assert (row.fits, tight.row(parse_model(row.model), row.variant).fits) == ("yes", "marginal")


def test_a_tensor_subclass_takes_the_memory_of_what_it_wraps(estimate):
    plain, wrapped, opaque = estimate(own("subclassed"), precision="fp32", set="kind=plain,Bytes,Opaque").rows
    saved = plain.memory.by_kind["activations"] - wrapped.memory.by_kind["activations"]
    assert saved == (4 - 1) * 4096 * 1024
    assert opaque.status == "unsupported" and "tensor subclass Opaque" in opaque.reason


def test_inference_mode_takes_the_memory_of_no_grad(estimate):
    no_grad, inference = estimate(
        own("with_teacher"), set="mode=no_grad,inference_mode", precision="bf16-true"
    ).rows
    assert inference.memory.peak_bytes == no_grad.memory.peak_bytes
    assert inference.observed["attention_kernel"] == "cudnn"


def test_a_matmul_with_a_wider_result_is_estimated(estimate):
    (row,) = estimate(own("wide_result"), precision="bf16-true", gpu="h100", phases="no-grad").rows
    assert row.floor_ms == pytest.approx(3 * 2 * 4096 * 1024**2 / 989.4e9)


def test_max_batch_needs_a_batch_to_vary(estimate):
    (row,) = estimate(own("without_batch"), gpu="l4", max_batch=True).rows
    assert row.max_batch is None
    assert "parameter named batch" in row.warnings[0]


@pytest.mark.slow
def test_common_code_is_estimated(estimate):
    cases = ["plain", "mse", "offload", "teacher", "lazy", "noise", "sampling", "causal", "packed", "skips"]
    rows = dict(zip(cases, estimate(own("common"), precision="fp32", set={"case": cases}).rows, strict=True))
    assert {case: row.reason for case, row in rows.items()} == dict.fromkeys(cases)
    kept = {case: round(row.memory.by_kind["activations"] / (4 * 4096 * 1024)) for case, row in rows.items()}
    assert [kept[case] for case in ("plain", "mse", "offload", "lazy", "noise")] == [2, 4, 0, 2, 3]
    assert rows["lazy"].parameters == rows["plain"].parameters
    held = {module.name: module.by_kind["parameters"] for module in rows["teacher"].memory.modules}
    assert held["(outside the model)"] == held["* (Linear)"] == WEIGHTS
    assert [case for case, row in rows.items() if row.warnings] == ["packed", "skips"]
    assert "one random outcome" in rows["skips"].warnings[0]


def test_what_needs_the_driver_is_named(estimate):
    (row,) = estimate(own("common"), set="case=stream").rows
    assert row.status == "unsupported"
    assert "(`torch.cuda.Stream()`) needs a real GPU" in row.reason


def test_a_triton_launch_takes_no_memory_and_gives_no_values(estimate):
    pytest.importorskip("triton")
    function = f"{SOURCE.with_name('triton_models.py')}:build"
    plain, launched, read, labels = estimate(function, set="how=torch,triton,read,labels").rows
    assert launched.reason is None and launched.memory.peak_bytes == plain.memory.peak_bytes
    assert read.status == "unsupported" and "reads a tensor's values" in read.reason
    assert labels.reason is None


def test_a_triton_kernels_source_says_what_it_writes():
    pytest.importorskip("triton")
    kernel = runpy.run_path(str(SOURCE.with_name("triton_models.py")))["scatter_rows"]
    pointers = {"source", "rows", "copied", "counts", "tiled"}
    assert written_parameters(kernel.fn) & pointers == {"copied", "counts", "tiled"}


@pytest.mark.slow
def test_micro_batches_are_not_called_equivalent_under_the_users_own_loss(estimate):
    results = estimate(own("plain"), batch=2**16, gpu_memory="1.5GB", precision="fp32")
    remedy = results.rows[0].remedies[0]
    assert set(remedy.changes) == {"batch", "accumulate"} and not remedy.same_mathematics
    assert "may change the numerics" in " ".join(rendered(results).split())


@pytest.mark.slow
def test_searches_do_without_a_batch_of_one(estimate):
    (row,) = estimate(own("normalised"), batch=64, gpu_memory="1.3GB", precision="fp32", max_batch=True).rows
    assert 2 <= row.remedies[0].changes["batch"] <= row.max_batch < 64
    assert not row.remedies[0].same_mathematics  # batch normalisation sees other statistics


@pytest.mark.slow
def test_a_batch_without_an_estimate_is_no_maximum(estimate):
    (row,) = estimate(own("limited"), gpu="h100", max_batch=True).rows
    assert row.max_batch is None
    assert "9 fits" in row.warnings[0] and "too small" in row.warnings[0]
