"""Estimates against what an H100 measured."""

import dataclasses
import json
from importlib.metadata import version

import pytest
from helpers import ROOT, config_file

from stepbench.base import gpus
from stepbench.commands.estimate.estimator import Estimator
from stepbench.spec.model_spec import parse_model
from stepbench.spec.settings import Settings


@pytest.fixture
def as_measured(monkeypatch):
    """The H100 ran torch 2.11, and later releases choose other SDPA kernels."""
    target = gpus.target
    monkeypatch.setattr(
        gpus, "target", lambda *args: dataclasses.replace(target(*args), torch_release=(2, 11))
    )


def recorded(name, lines):
    cases = (ROOT / "benchmarks" / f"{name}.jsonl").read_text().splitlines()
    return [pytest.param(json.loads(cases[line - 1]), id=f"{name}:{line}") for line in lines]


@pytest.mark.slow
@pytest.mark.parametrize("case", recorded("h100-steps", [1, 2, 3, 5, 15, 18, 19, 22]))
def test_a_plain_loops_peak_is_predicted(estimate, as_measured, case):
    train = f"lora:{case['lora']}:q_proj+v_proj" if "lora" in case else "all"
    (row,) = estimate(
        case["model"],
        **{
            key: case.get(key)
            for key in ("batch", "seq", "precision", "attention", "optimizer", "checkpointing")
        },
        optimizer_impl=case["impl"],
        train="only:" + "+".join(case["train_only"]) if "train_only" in case else train,
        gpu="h100",
    ).rows
    assert (row.source, row.fits, row.parameters) == ("estimated", "yes", case["parameters"])
    assert row.memory.peak_bytes == pytest.approx(case["peak_allocated_bytes"], rel=0.005)
    assert row.memory.reserved_bytes == pytest.approx(case["peak_reserved_bytes"], rel=0.1)
    assert 0.05 * case["step_ms"] < row.floor_ms < case["step_ms"]
    assert row.floor_ms < row.step_ms.low <= case["step_ms"] <= row.step_ms.high


@pytest.mark.slow
@pytest.mark.parametrize("case", recorded("h100-others", [1, 4, 7, 11, 30, 31]))
def test_what_run_measured_is_predicted_in_every_phase(estimate, as_measured, tmp_path, case):
    model = config_file(tmp_path, **case["config"]) if "config" in case else case["model"]
    (row,) = estimate(model, **case["options"]).rows
    assert row.memory.by_phase == pytest.approx(case["by_phase"], rel=0.005)
    assert row.memory.process_bytes == pytest.approx(case["process_bytes"], rel=0.02)
    assert row.observed["attention_kernel"] == case["attention_kernel"]


@pytest.mark.slow
@pytest.mark.parametrize("case", recorded("compiled-steps", [2, 9, 34]))
def test_a_measured_compiled_step_is_predicted(estimate, as_measured, case):
    (row,) = estimate(case["model"], gpu=case["gpu"], **case["options"]).rows
    kind = "peak" if "peak_gb" in case else "reserved"
    assert getattr(row.memory, f"{kind}_bytes") == pytest.approx(1e9 * case[f"{kind}_gb"], rel=0.03)
    assert row.step_ms.low <= case["step_ms"] <= row.step_ms.high


@pytest.mark.slow
@pytest.mark.parametrize("case", recorded("h100-others", [33]))
def test_cudnns_workspace_in_fp32_is_in_the_peak_but_never_decides_a_no(
    estimate, launcher, as_measured, case
):
    peak = case["peak_allocated_bytes"]
    (row,) = estimate(case["model"], **case["options"]).rows
    assert row.memory.peak_bytes == pytest.approx(peak, rel=0.005)
    estimator = Estimator(launcher, Settings(), gpus.target(None, peak + 400 * 10**6))
    assert estimator.row(parse_model(row.model), row.variant).fits == "marginal"


@pytest.mark.parametrize("case", recorded("h100-others", [26]))
def test_a_mixture_of_experts_is_predicted(estimate, as_measured, tmp_path, case):
    # The step keeps other tensors under transformers 5.27, so an H100 measured both.
    later = {"forward": 4_824_336_384, "backward": 5_086_414_336, "optimizer": 2_892_395_520}
    measured = case["by_phase"] if version("transformers").startswith("5.17.") else later
    (row,) = estimate(config_file(tmp_path, **case["config"]), **case["options"]).rows
    assert row.memory.by_phase == pytest.approx(measured, rel=0.005)
    assert row.observed["routing"] == "even"


def test_a_loss_that_keeps_its_unreduced_memory_is_predicted(estimate):
    (row,) = estimate(f"{ROOT}/tests/simulator/gpu_models.py:common", batch=65536, set="case=mse").rows
    assert row.memory.peak_bytes == pytest.approx(1_708_164_096, rel=0.005)


def test_fp32_convolutions_are_warned_of(estimate):
    fp32, tf32 = estimate("timm:resnet18", precision="fp32,tf32").rows
    assert "workspace" in fp32.warnings[0] and not tf32.warnings


@pytest.mark.slow
def test_the_split_says_what_the_peak_is_made_of(estimate):
    fused, foreach = estimate("gpt2", batch=1, seq=64, precision="fp32", optimizer_impl="fused,foreach").rows
    weights = 4 * fused.parameters
    for row in (fused, foreach):
        memory = row.memory
        assert sum(memory.at_peak.values()) == memory.peak_bytes == memory.by_phase[memory.peak_phase]
        assert memory.peak_bytes <= memory.reserved_bytes < memory.process_bytes
        assert memory.by_kind["parameters"] == memory.by_kind["gradients"] == weights
        assert memory.at_peak["optimizer_state"] == pytest.approx(2 * weights, rel=0.01)
        assert (row.fits, row.floor_ms) == (None, None)
    assert (fused.memory.peak_phase, foreach.memory.peak_phase) == ("backward", "optimizer")
    assert foreach.memory.at_peak["temporaries"] == pytest.approx(weights + 64 * 2**20, rel=0.02)
    held = {module.name: module for module in foreach.memory.modules}
    assert held["transformer.h.*.mlp.c_fc"].held_bytes == pytest.approx(12 * 16 * 768 * 3072, rel=0.03)
    assert held["(optimizer)"].by_kind["temporaries"] == pytest.approx(weights, rel=0.02)


def test_eager_attention_is_blamed_for_its_matrices(estimate):
    (row,) = estimate("mini-llama", batch=8, seq=1024, attention="eager").rows
    assert row.memory.modules[0].name == "model.layers.*.self_attn"


@pytest.mark.slow
def test_a_real_step_on_the_cpu_keeps_the_same_activations(run, estimate):
    options = {
        "precision": "fp32",
        "attention": "eager",
        "padding": 0.25,
        "train": "all,lora:4",
        "accumulate": 3,
    }
    for real, row in zip(
        run("mini-llama", **options).rows, estimate("mini-llama", **options).rows, strict=True
    ):
        assert (row.id, row.variant) == (real.id, real.variant)
        assert row.tokens_per_step == real.tokens_per_step
        for kind, size in real.memory.by_kind.items():
            assert row.memory.by_kind[kind] == pytest.approx(size, rel=0.01), kind


@pytest.mark.slow
def test_the_floor_is_the_products_and_the_updates_traffic(estimate):
    once, thrice = estimate("gpt2", batch=8, seq=1024, accumulate="1,3", gpu="a100").rows
    flops = 6 * 8192 * (12 * 12 * 768**2 + 50257 * 768) + 12 * 12 * 8 * 1024**2 * 768 / 2
    products, update = flops / 312e9, 28 * once.parameters / 2039e6
    assert once.floor_ms == pytest.approx(products + update, rel=1e-3)
    assert thrice.floor_ms == pytest.approx(3 * products + update, rel=1e-3)


@pytest.mark.parametrize(
    ("gpu", "options", "precision", "kernel"),
    [
        ("h100", {}, "bf16-mixed", "cudnn"),
        ("a100", {}, "bf16-mixed", "flash"),
        ("a100", {"padding": 0.5}, "bf16-mixed", "efficient"),
        ("h100", {"precision": "fp32"}, "fp32", "math"),  # only flash and cuDNN share keys among heads
        ("t4", {"set": "num_key_value_heads=4"}, "fp16-mixed", "efficient"),
    ],
)
def test_defaults_and_kernels_are_the_targets(estimate, as_measured, gpu, options, precision, kernel):
    (row,) = estimate("mini-llama", gpu=gpu, **options).rows
    assert (row.variant["precision"], row.observed["attention_kernel"]) == (precision, kernel)


def test_what_the_target_cannot_run_is_unsupported(estimate):
    rows = estimate("mini-llama", gpu="t4", precision="bf16-true,fp16-true", attention="sdpa:flash").rows
    assert [row.status for row in rows] == ["unsupported"] * 2
    assert "Ampere" in rows[0].reason and "SDPA kernel" in rows[1].reason


def test_what_cannot_be_simulated_gets_the_eager_figure_and_no_verdict(estimate):
    eager, row = (
        estimate("mini-llama", gpu="l4", **options).rows[0]
        for options in ({}, {"compile": "step", "optimizer_impl": "apex"})
    )
    assert row.memory.peak_bytes == eager.memory.peak_bytes
    assert row.observed["estimated_as"] == {"compile": "off", "optimizer_impl": "fused"}
    assert (row.variant["compile"], row.fits, row.observed["stand_in_fits"]) == ("step", None, "yes")


def test_layerdrop_is_estimated_at_its_largest_step(estimate):
    small = {
        "num_hidden_layers": 4,
        "hidden_size": 64,
        "ffn_dim": 64,
        "word_embed_proj_dim": 64,
        "vocab_size": 64,
    }
    options = {**small, "num_attention_heads": 2, "layerdrop": [0.0, 0.9]}
    never, mostly = estimate("hf:OPTForCausalLM", batch=2, seq=64, set=options).rows
    assert mostly.memory.peak_bytes == never.memory.peak_bytes
    assert mostly.warnings == ["LayerDrop skips random layers. This is the largest step, which skips none."]


@pytest.mark.slow
def test_a_batch_of_audio_may_be_too_large_for_its_spectrogram_to_be_computed_at_once(estimate):
    (row,) = estimate("hf:WhisperForConditionalGeneration", batch=64, seq=16).rows
    assert row.status == "ok", row.reason


@pytest.mark.slow
def test_every_kind_of_input_is_estimated(estimate):
    speech = ("hf:WhisperForConditionalGeneration", "hf:Wav2Vec2ForCTC")
    rows = estimate("mini-t5", "mini-vit", "mini-clip", *speech, batch=2).rows
    assert [row.reason for row in rows] == [None] * 5
    assert all(row.memory.by_kind["activations"] > 10**5 for row in rows)
