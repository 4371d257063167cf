"""An estimate's predicted time, on steps whose time follows from a formula or from another step's."""

from pathlib import Path

import pytest
from helpers import rendered

from stepbench.base.gpus import GPUS

SOURCE = Path(__file__).with_name("timed_models.py")
PASSES = {"precision": "bf16-true", "phases": "forward+backward"}
IN_8_BITS = {"batch": 2, "seq": 2048, "optimizer": "adamw-8bit", "precision": "bf16-true"}
IN_8_BITS["set"] = {"num_hidden_layers": 6}
IN_TF32 = {"batch": 8, "seq": 1024, "precision": "tf32", "attention": "sdpa:math"}


def test_large_matmuls_run_near_the_datasheets_rate_and_are_throttled_on_an_h100(estimate):
    h100, a100 = estimate(f"{SOURCE}:matmuls", gpu="h100,a100", **PASSES).rows
    flops = 2 * 8192 * 4096**2 * (3 * 4 - 1)  # the input needs no gradient
    shares = [1e3 * flops / row.step_ms.median / (1e12 * GPUS[row.gpu].peaks.bf16) for row in (h100, a100)]
    assert 0.6 < shares[0] < 0.7 < shares[1] < 0.85
    for row in (h100, a100):
        assert (row.prediction.bound_by, row.interval) == ("gpu", "predicted")
        assert row.floor_ms < row.step_ms.low < row.step_ms.median < row.step_ms.high
        assert row.forward_ms.median + row.backward_ms.median == pytest.approx(row.step_ms.median)
        assert row.samples_per_s == pytest.approx(8192e3 / row.step_ms.median)
    assert h100.step_ms.high < 1.12 * h100.step_ms.median < a100.step_ms.median


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options", "ms"),
    [
        pytest.param("timm:mobilenetv3_large_100", {"batch": 512}, 203.7, id="batch norm of few channels"),
        pytest.param("timm:mixer_b16_224", {"batch": 128}, 60.3, id="layer norm of a transpose"),
        pytest.param("llama-2-7b", IN_8_BITS, 118.0, id="8-bit AdamW"),
        pytest.param("smollm2-135m", IN_TF32, 154.0, id="TF32"),
    ],
)
def test_a_step_takes_what_an_h100_measured(estimate, model, options, ms):
    (row,) = estimate(model, gpu="h100", **options).rows
    assert row.step_ms.median == pytest.approx(ms, rel=0.08)


def test_a_gpu_with_only_a_datasheet_has_a_wider_interval(estimate):
    results = estimate(f"{SOURCE}:matmuls", gpu="l40s,l4", **PASSES)
    measured, sheet = (row.step_ms.high / row.step_ms.median for row in results.rows)
    assert [row.prediction.basis for row in results.rows] == ["measured kernels", "datasheet"]
    assert measured < sheet and "only this GPU's datasheet is known" in rendered(results)


def test_a_small_step_follows_the_host_and_a_known_host_narrows_its_interval(estimate):
    unknown, usual, quick = (
        estimate("mini-llama", gpu="h100", host_speed=speed).rows[0] for speed in (None, 1, 2)
    )
    assert unknown.prediction.bound_by == "launches"
    assert unknown.step_ms.median == usual.step_ms.median == pytest.approx(2 * quick.step_ms.median, rel=0.02)
    assert unknown.step_ms.high / unknown.step_ms.low > 2 > usual.step_ms.high / usual.step_ms.low


def test_launches_hide_behind_a_long_kernel_unless_the_host_waits_for_it(estimate):
    free, waiting = estimate(f"{SOURCE}:waits", gpu="h100", set={"reads": [False, True]}, **PASSES).rows
    assert free.step_ms.median == pytest.approx(free.prediction.gpu_ms, rel=0.02)
    assert waiting.step_ms.median > free.step_ms.median + 0.5


@pytest.mark.parametrize("optimizer", ["adamw", "radam", "rmsprop"])
def test_an_optimizer_does_not_wait_for_the_gpu_to_read_its_step_counts(estimate, optimizer):
    options = {"precision": "bf16-true", "optimizer": optimizer, "optimizer_impl": "foreach"}
    (row,) = estimate(f"{SOURCE}:matmuls", gpu="h100", **options).rows
    assert row.step_ms.median == pytest.approx(row.prediction.gpu_ms, rel=1e-6)


def test_every_micro_batch_counts_though_two_are_simulated(estimate):
    one, many = estimate(f"{SOURCE}:matmuls", gpu="a100", precision="bf16-true", accumulate=[1, 16]).rows
    assert many.forward_ms.median == pytest.approx(16 * one.forward_ms.median, rel=0.01)
    assert many.optimizer_ms.median == pytest.approx(one.optimizer_ms.median, rel=0.01)


def test_ragged_batches_have_the_time_of_their_mean_and_the_memory_of_their_largest(estimate):
    options = {"gpu": "l4", "batch": 16, "seq": 1024}
    (full,), (ragged,) = (
        estimate("mini-llama", **options, **more).rows for more in ({}, {"lengths": "lognormal:100"})
    )
    assert ragged.prediction.gpu_ms < 0.7 * full.prediction.gpu_ms
    assert ragged.tokens_per_s == pytest.approx(1e3 * ragged.tokens_per_step / ragged.step_ms.median)


def test_four_bit_weights_cost_their_matmuls_and_more(estimate):
    pytest.importorskip("bitsandbytes")
    wide = {"hidden_size": 1024, "intermediate_size": 4096}
    options = {
        "gpu": "a100",
        "batch": 8,
        "seq": 1024,
        "precision": "bf16-true",
        "train": "lora:8",
        "set": wide,
    }
    lora, qlora = (
        row.prediction.kernel_ms for row in estimate("mini-llama", quantize="off,nf4", **options).rows
    )
    assert lora["matmul"] < qlora["matmul"] < 1.2 * lora["matmul"]


def test_kernels_without_a_model_give_no_time_and_the_reason(estimate):
    results = estimate(f"{SOURCE}:unknown_kernel", gpu="h100", precision="fp32", set="kind=recurrent,solver")
    assert [(row.status, row.step_ms) for row in results.rows] == [("ok", None)] * 2
    text = " ".join(rendered(results).split())
    assert "not predicted, since cuDNN's kernels for recurrent" in text and "linalg_inv_ex are not" in text


@pytest.mark.slow
def test_slower_links_add_communication_and_more_ranks_add_samples(estimate):
    options = {"gpu": "h100", "precision": "bf16-true", "parallel": "ddp", "world_size": 16}
    alone = estimate(f"{SOURCE}:matmuls", gpu="h100", precision="bf16-true").rows[0]
    quick, slow = (
        estimate(f"{SOURCE}:matmuls", **options, interconnect=links).rows[0]
        for links in (None, "ethernet:10")
    )
    assert (quick.samples_per_step, slow.prediction.bound_by) == (16 * 8192, "communication")
    assert 0 < quick.communication_ms.median < 0.5 * alone.step_ms.median
    # All the gradients must leave each node once and come back, at 10 Gbit/s.
    assert slow.communication_ms.median > 1e3 * (4 * 4096**2 * 2) / 1.25e9 - alone.step_ms.median
    assert "Ethernet (TCP) at 10 Gbit/s" in slow.prediction.interconnect
