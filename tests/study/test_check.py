import numpy as np
import pytest
from helpers import user, verdicts

from stepbench.results.sketch_table import PROJECTIONS, decode, gradient_distances


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mini-gpt2", "mini-llama", "mini-bert"])
def test_honest_precisions_and_kernels_match(run, model):
    results = run(
        model, batch=2, seq=32, precision="fp32,bf16-mixed,bf16-true", attention="eager,sdpa", padding=0.3
    )
    assert verdicts(results) == ["match"] * 6
    assert all(row.check.loss and row.check.gradients and row.check.update for row in results.rows[1:])
    assert results.rows[1].check.gradients.typical_tolerance < 1e-3


def test_a_gradient_five_percent_off_in_one_layer_is_named(run):
    results = run(user("attention"), set={"gradient_fault": [0, 0.05], "dropout": True})
    check = results.rows[1].check
    assert (check.verdict, check.gradients.tensor) == ("mismatch", "0.out.weight")
    assert check.gradients.error == pytest.approx(0.05, rel=1e-3)
    assert check.loss.error == 0


@pytest.mark.parametrize(("factor", "expected"), [(1, 0), (1.05, 0.05), (0, 1), (-1, 2)])
def test_projections_that_came_out_long_do_not_inflate_an_error(factor, expected):
    line = np.array([[1.0, *[0.5] * PROJECTIONS]])
    scaled = np.column_stack([abs(factor) * line[:, 0], factor * line[:, 1:]])
    assert gradient_distances(line, scaled) == pytest.approx([expected])


@pytest.mark.slow
def test_a_fault_in_fp32_is_found_under_a_bf16_baseline_and_in_bf16_by_its_norm(run):
    results = run(user("attention"), precision="bf16-mixed,fp32", set={"gradient_fault": [0, 0.002]})
    assert verdicts(results) == ["match", "match", "match", "mismatch"]
    results = run(user("attention"), precision="bf16-true", set={"gradient_fault": [0, 0.03], "width": 128})
    assert results.rows[1].check.verdict == "mismatch"


def test_a_wrong_loss_is_a_mismatch_without_a_backward_pass(run):
    results = run(user("attention"), phases="no-grad", set={"loss_fault": [0, 0.01]})
    assert results.rows[1].check.reason.startswith("the loss is off by")


def test_updates_are_compared_on_identical_gradients(run):
    results = run(user("with_optimizer"), set={"weight_decay": [0.01, 0], "fused": [False, True]})
    assert verdicts(results) == ["match", "match", "mismatch", "mismatch"]
    assert results.rows[2].check.reason.startswith("the update of weight")


def test_another_optimizer_is_no_mismatch_but_its_implementations_are_compared(run):
    rows = run(user("linear"), optimizer="adamw,sgd", optimizer_impl="loop,foreach,fused").rows
    assert {row.check.verdict for row in rows} == {"match"}
    assert rows[3].check.update is None
    assert (rows[5].check.gradients.reference, rows[5].check.update.reference) == (rows[0].id, rows[3].id)


@pytest.mark.slow
def test_accumulation_checkpointing_and_freezing_keep_the_gradients(run):
    results = run(user("attention"), accumulate="1,3", checkpointing="off,on", train="all,only:qkv")
    assert verdicts(results) == ["match"] * 8


@pytest.mark.slow
def test_lora_rows_are_held_to_each_other_with_adapters_that_have_moved(run):
    rows = run("mini-llama", seq=16, attention="eager,sdpa", train="all,lora:4").rows
    assert rows[3].check.verdict == "match" and rows[3].check.gradients.reference == rows[1].id
    assert decode(rows[3].fingerprint.gradients)[:, 0].min() > 0


def test_other_weights_or_other_random_draws_are_skipped_with_the_reason(run):
    check = run(user("linear"), set="width=8,16").rows[1].check
    assert check.verdict == "skipped" and "initial parameters" in check.reason
    check = run(user("noisy"), set="draws=1,2").rows[1].check
    assert check.verdict == "skipped" and "random numbers" in check.reason


def test_a_function_that_caches_its_model_is_checked_in_a_process_of_its_own(run):
    results = run(user("cached"), set="twin=0,1", optimizer_arg="lr=0.1", accumulate="1,2")
    assert verdicts(results) == ["match"] * 4


def test_fp16_weights_under_adamw_are_non_finite(run):
    results = run("mini-llama", batch=1, seq=8, precision="fp16-true", optimizer_impl="loop")
    assert verdicts(results) == ["non-finite"]


@pytest.mark.slow
def test_a_fault_is_found_where_rounding_flips_relus(run):
    results = run(
        user("relu_net"), set={"gradient_fault": [0, 0.05], "channels_last": [False, True]}, steps=1
    )
    assert verdicts(results) == ["match", "match", "mismatch", "mismatch"]
    assert "sensitive to rounding" in results.rows[1].check.reason


def test_faults_in_the_loss_module_beside_a_random_draw_or_by_freezing_are_found(run):
    rows = run(user("faulty"), set="fault=none,head,with-a-draw,frozen", precision="bf16-true").rows
    assert [row.check.verdict for row in rows[1:]] == ["mismatch"] * 3
    assert rows[1].check.gradients.tensor == "loss_fn.weight"
    assert rows[3].check.reason == "loss_fn.bias is trained in only one of the two rows."
    assert rows[0].parameters == 64 * 64 + 2 * 65


def test_a_product_that_cublas_may_sum_in_16_bits_is_no_mismatch(run):
    results = run(user("split_head"), precision="bf16-true", set="parts=1,32", warmup=0, steps=1)
    assert results.rows[1].check.gradients.error == 0


@pytest.mark.slow
@pytest.mark.parametrize(("model", "shape"), [("mini-clip", {"seq": 16}), ("timm:test_vit", {})])
def test_bf16_weights_match_despite_a_shared_scale_error_and_a_cpus_layer_norm(run, model, shape):
    results = run(model, batch=2, precision="fp32,bf16-true", attention="eager", warmup=0, steps=1, **shape)
    assert verdicts(results) == ["match"] * 2


def test_gradients_that_are_all_zero_are_no_match(run):
    rows = run("mini-clip", batch=1, seq=8, set="text_config.hidden_act=gelu,relu", warmup=0, steps=1).rows
    assert rows[1].check.verdict == "skipped" and "all gradients are zero" in rows[1].check.reason
