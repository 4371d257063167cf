"""--parallel, on real gloo ranks and on one NCCL rank."""

import time
from pathlib import Path

import psutil
import pytest
from helpers import make_request, rendered, verdicts

from stepbench import UsageError
from stepbench.commands.profile.study import ProfileStudy
from stepbench.results.row import SINGLE_PROCESS
from stepbench.study.progress import Listener

pytestmark = pytest.mark.slow

RANKED = Path(__file__).with_name("ranked.py")
BOTH = {"parallel": "ddp,fsdp", "world_size": 2, "warmup": 2}
SMALL = {"batch": 2, "seq": 16}


def held_to_one_process(row):
    assert (row.status, row.check.verdict) == ("ok", "match"), (row.reason, row.check.reason, row.log)
    return row.fingerprint.single.loss == pytest.approx(row.fingerprint.loss, rel=0.01)


def test_ranks_train_as_one_process_does(run):
    results = run(
        "mini-llama", **SMALL, parallel="none,ddp,fsdp", world_size=2, warmup=2, clip=0.1, accumulate=2
    )
    alone, ddp, fsdp = results.rows
    for row in (ddp, fsdp):
        assert held_to_one_process(row) and not any("same batch" in text for text in row.warnings)
        assert (row.tokens_per_step, row.flops_per_step) == (
            2 * alone.tokens_per_step,
            2 * alone.flops_per_step,
        )
        assert row.step_ms.median == max(rank.step_ms.median for rank in row.ranks)
        assert row.memory.peak_bytes == max(rank.peak_bytes for rank in row.ranks)
        assert row.versus_baseline.speedup == pytest.approx(row.tokens_per_s / alone.tokens_per_s)
        assert row.scaling.efficiency == pytest.approx(row.versus_baseline.speedup / 2)
        assert row.observed["backend"] == "gloo"
    weights = alone.memory.by_kind["parameters"]
    assert ddp.memory.peak_bytes - alone.memory.peak_bytes == pytest.approx(weights, rel=0.01)  # the buckets
    assert (fsdp.memory.by_kind["parameters"], fsdp.observed["sharded_blocks"]) == (weights // 2, 2)
    text = rendered(results)
    assert "1 of 2" in text and max(map(len, text.splitlines())) <= 80


def test_sharding_leaves_loras_frozen_weights_narrow(run):
    options = {"train": "lora:4", "precision": "bf16-true", "checkpointing": "on"}
    (row,) = run("mini-llama", **SMALL, **BOTH | {"parallel": "fsdp"}, **options).rows
    assert held_to_one_process(row)
    frozen = row.parameters - row.trainable_parameters
    assert row.memory.by_kind["parameters"] == (2 * frozen + 4 * row.trainable_parameters) // 2


def test_an_awkward_model_in_mixed_precision(run):
    ddp, fsdp = run(f"{RANKED}:awkward", **BOTH, precision="fp16-mixed", optimizer="sgd").rows
    assert held_to_one_process(ddp) and ddp.observed["find_unused_parameters"]
    assert held_to_one_process(fsdp) and fsdp.variant["optimizer_impl"] != "fused"
    assert (fsdp.observed["sharded_blocks"], fsdp.observed["gathered_as"]) == (1, "float16")


def test_gradients_that_are_summed_are_a_mismatch(run):
    results = run(f"{RANKED}:summing", **BOTH)
    assert verdicts(results) == ["mismatch"] * 2
    assert {row.check.gradients.reference for row in results.rows} == {SINGLE_PROCESS}
    assert "mismatch with a single process" in rendered(results)


def test_what_one_process_cannot_repeat_is_said_and_not_guessed(run):
    ddp, row = run(f"{RANKED}:talking", **BOTH, timeout=60).rows
    assert ddp.check.reason == row.check.reason and ddp.communication_ms
    assert (row.status, row.check.verdict) == (
        "ok",
        "skipped",
    ) and "talks to the other ranks" in row.check.reason
    assert row.communication_ms is None and any("router" in text for text in row.warnings)


def test_ddps_trial_pass_leaves_no_trace_and_sparse_gradients_have_no_bucket(run):
    alone, ddp = run(f"{RANKED}:embedding", parallel="none,ddp", warmup=2, phases="forward+backward").rows
    assert held_to_one_process(ddp) and alone.check.verdict == "match"
    assert ddp.memory.peak_bytes == pytest.approx(alone.memory.peak_bytes, rel=0.02)


def test_only_the_last_micro_batch_communicates(run, tmp_path):
    ddp, fsdp = run(f"{RANKED}:seeded", **BOTH, accumulate=3, trace=tmp_path).rows
    steps, units = 4, 4
    assert Path(ddp.trace).read_text().count('"c10d::allreduce_"') == steps
    assert Path(fsdp.trace).read_text().count('"c10d::_reduce_scatter_base_"') == steps * units
    assert any("all ranks have the same batch" in text for text in ddp.warnings)


def test_the_collectives_of_a_sharded_update_count_as_communication(run):
    options = {
        "parallel": "fsdp",
        "optimizer": "adamw,muon",
        "optimizer_arg": {"lr": 0.001},
        "steps": 2,
        "warmup": 1,
    }
    adamw, muon = run(f"{RANKED}:slow_link", **BOTH | options).rows
    assert adamw.communication_ms.median < 100 < muon.communication_ms.median


def test_a_failing_rank_is_named_and_the_grid_goes_on(run, tmp_path):
    faults = {"fault": ["kill", "oom", "raise", "none"], "folder": str(tmp_path)}
    killed, full, raised, well = run(f"{RANKED}:faulty", **BOTH | {"parallel": "ddp"}, set=faults).rows
    assert (killed.status, full.status, raised.status, well.status) == ("crashed", "oom", "error", "ok")
    assert killed.reason.startswith("rank 1: the process was killed by SIGKILL")
    assert full.reason.startswith("rank 1: out of memory")
    assert raised.reason.startswith("rank 1: ValueError: planted (ranked.py") and "_strike" in raised.log
    seen = list(tmp_path.iterdir())
    assert len(seen) == 4 * 3 and not any(psutil.pid_exists(int(file.name)) for file in seen)
    assert {file.read_text() for file in seen} == {"127.0.0.1"}


def test_a_hanging_rank_is_named_within_the_timeout(run, tmp_path):
    options = {"parallel": "fsdp", "set": {"fault": "hang", "folder": str(tmp_path)}, "timeout": 6}
    (row,) = run(f"{RANKED}:faulty", **BOTH | options).rows
    assert row.status == "timeout" and row.reason.startswith("rank 1 kept the others waiting")
    assert "ranked.py" in row.reason
    files = list(tmp_path.iterdir())
    assert time.time() - min(file.stat().st_mtime for file in files) < 6 + 2
    assert not any(psutil.pid_exists(int(file.name)) for file in files)


def test_a_straggler_is_named_and_is_the_rank_that_is_profiled(launcher):
    options = {**BOTH, "parallel": "ddp", "device": "cpu", "steps": 2, "set": {"fault": "slow"}}
    results = ProfileStudy(make_request([f"{RANKED}:faulty"], options, "profile"), Listener()).run(launcher)
    (row,) = results.rows
    assert row.straggler == row.observed["traced_rank"] == 1 and "rank 1 (" in rendered(results)
    assert row.ranks[0].work_ms.median < 100 <= row.ranks[1].work_ms.median
    assert row.communication_ms.median < 50  # waiting for it is none
    assert [found.rule for found in row.profile.diagnoses] == ["host-bound"]
    assert row.profile.kernel_ms <= row.profile.profiled_step_ms and "communication" in row.profile.by_kind


def test_what_cannot_run_is_refused_before_it_starts(run):
    crowded, captured = run(f"{RANKED}:plain", parallel="fsdp", world_size=5000, compile="off,step").rows
    assert crowded.status == captured.status == "unsupported"
    assert "no room for 5000 ranks" in crowded.reason and "--compile blocks" in captured.reason
    with pytest.raises(UsageError, match="--world-size needs --parallel"):
        run("mini-llama", world_size=2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "fp16-mixed", "clip": 1, "accumulate": 2},
        {"precision": "bf16-true", "train": "lora:4", "checkpointing": "on"},
        {"compile": "blocks"},
    ],
    ids=str,
)
def test_one_nccl_rank(run, options):
    alone, *rows = run("mini-llama", device="cuda", parallel="none,ddp,fsdp", warmup=None, **options).rows
    for row in rows:
        assert held_to_one_process(row) and row.observed["backend"] == "nccl"
        assert row.ranks[0].device == "cuda:0" and row.flops_per_step == alone.flops_per_step


@pytest.mark.gpu
def test_more_ranks_than_gpus(run):
    import torch

    (row,) = run("mini-llama", device="cuda", parallel="ddp", world_size=torch.cuda.device_count() + 1).rows
    assert row.status == "unsupported" and "a GPU of its own" in row.reason


@pytest.mark.gpu
def test_a_model_that_no_gpu_holds_is_sharded_from_the_host(run):
    (row,) = run(f"{RANKED}:too_large", device="cuda", parallel="fsdp").rows
    assert (row.status, row.observed["built_on"]) == ("ok", "cpu"), row.reason
    assert "does not fit one device" in row.check.reason
