"""What a row says about its step, against arithmetic."""

import pytest
from helpers import user

WEIGHT = 512 * 512 * 4


def test_cpu_peak_memory_by_phase_and_kind(run):
    fused, foreach = run(user("linear"), batch=4, set="width=512", optimizer_impl="fused,foreach").rows
    # The weight and Adam's two averages; then the gradient; foreach takes one more copy.
    expected = {"forward": 3 * WEIGHT, "backward": 4 * WEIGHT, "optimizer": 4 * WEIGHT}
    assert fused.memory.by_phase == pytest.approx(expected, rel=0.02)
    assert foreach.memory.peak_bytes == pytest.approx(5 * WEIGHT, rel=0.02)
    kinds = {
        "parameters": WEIGHT,
        "gradients": WEIGHT,
        "optimizer_state": 2 * WEIGHT,
        "activations": 4 * 512 * 4,
    }
    assert fused.memory.by_kind == pytest.approx(kinds, rel=0.01)
    assert fused.memory.process_bytes > fused.memory.peak_bytes
    assert fused.memory.reserved_bytes is fused.mfu is fused.energy_j is fused.compilation is None


@pytest.mark.slow
def test_activations_follow_length_checkpointing_and_phases(run):
    rows = run("mini-llama", seq="64,128", checkpointing="off,on").rows
    short, _, long, checkpointed = (row.memory.by_kind["activations"] for row in rows)
    assert long == pytest.approx(2 * short, rel=0.02)
    assert checkpointed < long / 2
    no_grad, forward, both = run("mini-llama", phases="no-grad,forward,forward+backward").rows
    assert no_grad.memory.peak_bytes < forward.memory.peak_bytes < both.memory.peak_bytes
    assert no_grad.backward_ms is forward.backward_ms is both.optimizer_ms is None
    assert (
        no_grad.flops_per_step == forward.flops_per_step == pytest.approx(both.flops_per_step / 3, rel=1e-3)
    )


@pytest.mark.slow
def test_model_flops_are_the_same_for_every_kernel_and_without_recomputation(run):
    options = {"attention": "eager,sdpa", "checkpointing": "off,on", "set": "attn_pdrop=0.0,0.1"}
    rows = run("mini-gpt2", batch=2, seq=32, **options).rows
    tokens, width, layers = 2 * 32, 128, 2
    expected = 6 * tokens * (layers * 12 * width**2 + 1024 * width) + 12 * layers * tokens * 32 * width
    assert {row.flops_per_step for row in rows} == {expected}
    assert rows[0].tflops_per_s == pytest.approx(expected / rows[0].step_ms.median / 1e9)
    # On a CPU, dropout sends SDPA to its math kernel.
    assert [row.observed["attention_kernel"] for row in rows] == ["eager"] * 4 + ["flash", "math"] * 2
    assert [any("math kernel" in text for text in row.warnings) for row in rows[4:6]] == [False, True]


def test_throughput_counts_micro_batches_and_not_padding(run):
    (row,) = run("mini-bert", batch=4, seq=32, padding=0.25, accumulate=2, warmup=3, steps=4).rows
    assert (row.samples_per_step, row.tokens_per_step) == (8, 2 * 96)
    assert row.tokens_per_s == pytest.approx(192 / row.step_ms.median * 1000)
    assert (len(row.warmup_ms), len(row.processes[0].step_ms), row.interval) == (3, 4, "within-process")
    process = row.processes[0]
    assert process.yardstick_ms > 0
    for index, step in enumerate(process.step_ms):
        phases = process.forward_ms[index] + process.backward_ms[index] + process.optimizer_ms[index]
        assert 0 < phases <= step


def test_trainable_parameters(run):
    rows = run("mini-llama", seq=8, train="all,only:k_proj+v_proj,lora:4,lora:4:o_proj").rows
    lora = 2 * 4 * ((128 + 128) + (128 + 64))
    assert [row.trainable_parameters for row in rows] == [rows[0].parameters, 4 * 128 * 64, lora, 2 * 4 * 256]
    assert rows[2].parameters == rows[0].parameters + lora
    assert rows[2].observed["lora_targets"] == ["q_proj", "v_proj"]


@pytest.mark.slow
def test_logits_losses_match_across_kernels_despite_padding(run):
    rows = run("mini-llama", seq=32, padding=0.5, attention="eager,sdpa", loss="logits-sum,logits-mean").rows
    assert {row.check.verdict for row in rows} == {"match"}
    assert rows[0].fingerprint.loss == pytest.approx(rows[1].fingerprint.loss * 64 * 1024, rel=1e-4)


def test_only_real_updates_are_timed_under_a_loss_scaler(run):
    (row,) = run(user("overflowing"), precision="fp16-mixed", optimizer_impl="loop", steps=5).rows
    assert len(row.warmup_ms) > 10 and row.processes[0].updates == 5
    assert row.memory.by_kind["optimizer_state"] > 0
    assert any("beyond --warmup" in text for text in row.warnings)


@pytest.mark.slow
def test_warm_up_and_steps_adapt_to_the_step(run):
    quick, slow = run(user("sleepy"), set={"forward_ms": [0, 250]}, warmup=None, steps=None).rows
    assert len(slow.processes[0].step_ms) == 5 < len(quick.processes[0].step_ms)
    assert len(slow.warmup_ms) >= 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        ("mini-gpt2", {"attention": "flash_attention_2"}, "sdpa:flash"),
        ("mini-gpt2", {"attention": "sdpa:flash"}, "no allowed SDPA kernel"),
        ("mini-gpt2", {"attention": "sdpa:cudnn"}, "no allowed SDPA kernel"),
        ("mini-bert", {"attention": "flex_attention"}, "dropout"),
        (user("linear"), {"attention": "sdpa:math"}, "never calls SDPA"),
        (user("attention"), {"attention": "eager"}, "needs a transformers or timm model"),
        (user("linear"), {"precision": "tf32"}, "NVIDIA"),
        (user("linear"), {"checkpointing": "on"}, "no repeated blocks"),
        (user("linear"), {"compile": "blocks"}, "no repeated blocks"),
        (user("linear"), {"optimizer": "rmsprop", "optimizer_impl": "fused"}, "no fused implementation"),
        (user("linear"), {"optimizer": "lbfgs"}, "runs the model itself"),
        (user("linear"), {"loss": "logits-sum"}, "not a dict"),
    ],
)
def test_what_cannot_run_is_unsupported_and_never_replaced(run, model, options, reason):
    (row,) = run(model, **options).rows
    assert row.status == "unsupported" and reason in row.reason


def test_sdpa_is_held_to_a_kernel_in_a_plain_model(run):
    rows = run(user("attention"), attention="sdpa:flash,sdpa:math").rows
    assert [row.observed["attention_kernel"] for row in rows] == ["flash", "math"]


@pytest.mark.slow
def test_a_compiled_row(run):
    """The one test that waits for Inductor."""
    eager, compiled = run(user("attention"), compile="off,blocks", set="dropout=true", warmup=0).rows
    assert compiled.status == "ok", compiled.log
    assert (compiled.check.verdict, compiled.check.reason) == ("match", None)
    assert compiled.compilation.cold_s > 1 and compiled.compilation.graph_breaks == 0
    assert max(compiled.processes[0].step_ms) < compiled.warmup_ms[0] / 10
    assert compiled.flops_per_step == eager.flops_per_step
    assert compiled.memory.by_kind["activations"] > 0
    assert {
        "compiled_blocks": 2,
        "cuda_graphs": False,
        "attention_kernel": "flash",
    }.items() <= compiled.observed.items()


def test_a_graph_break_under_fullgraph_is_unsupported(run):
    (row,) = run(user("breaking"), compile="default", fullgraph=True).rows
    assert row.status == "unsupported" and "whole graph" in row.reason


def test_a_model_that_the_loss_never_calls_is_not_reported_as_compiled(run):
    (row,) = run(user("bypassing"), compile="reduce-overhead").rows
    assert row.status == "unsupported" and "compiled nothing" in row.reason


def test_a_tensor_kept_between_steps_counts_once_and_a_slice_without_its_data_set(run):
    assert run(user("keeping")).rows[0].memory.peak_bytes == pytest.approx(10**7, rel=0.02)


def test_a_model_that_the_compiler_gives_up_on_says_where(run):
    (row,) = run(user("opaque"), compile="default").rows
    assert row.status == "unsupported" and "It gave up at: " in row.reason
