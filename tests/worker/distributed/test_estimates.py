"""Estimates per rank, and the fewest GPUs that fit."""

import pytest
from helpers import ROOT, rendered, variant
from hypothesis import given
from hypothesis import strategies as st

import stepbench
from stepbench.base import gpus
from stepbench.commands.estimate import min_gpus
from stepbench.commands.estimate.estimator import Estimator
from stepbench.commands.estimate.remedies import find_remedies
from stepbench.commands.run import preflight
from stepbench.results.row import Memory, Row
from stepbench.simulator.memory.allocator import Allocator
from stepbench.simulator.memory.workspace import cublas_workspace
from stepbench.spec.job import Facts
from stepbench.spec.model_list import expand
from stepbench.spec.model_spec import ModelSpec
from stepbench.spec.settings import Settings
from stepbench.study.grid import Planned

MODELS = f"{ROOT}/tests/worker/distributed/estimated_models.py"
STACK = f"{MODELS}:stack"
LARGE = {"set": {"width": 4096, "layers": 8}, "precision": "fp32"}  # 4.3 GB of weights


def words(results):
    text = rendered(results)
    assert max(map(len, text.splitlines())) <= 80
    return " ".join(text.split())


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "accumulate"), [("ddp", 1), ("fsdp", 1), ("fsdp", 4)])
def test_the_estimate_is_within_3_percent_of_two_real_ranks(run, estimate, kind, accumulate):
    options = {"parallel": kind, "world_size": 2, "precision": "fp32", "accumulate": accumulate}
    workspaces = 2 * cublas_workspace(gpus.target(None, None).capability)  # which a CPU does not have
    results = estimate(STACK, **options)
    (real,), (row,) = run(STACK, **options).rows, results.rows
    assert (row.id, row.samples_per_step) == (real.id, real.samples_per_step)
    fullest = max(rank.peak_bytes for rank in real.ranks)
    assert row.memory.peak_bytes - workspaces == pytest.approx(fullest, rel=0.03)
    by_phase = {phase: peak - workspaces for phase, peak in row.memory.by_phase.items()}
    assert by_phase == pytest.approx(real.memory.by_phase, rel=0.03)

    at_peak, weights = row.memory.at_peak, 4 * row.parameters
    assert sum(at_peak.values()) == row.memory.peak_bytes
    assert at_peak["temporaries"] - workspaces < 0.1 * fullest
    if kind == "ddp":
        assert at_peak["buckets"] == pytest.approx(weights, rel=0.01) == at_peak["parameters"]
    else:
        assert at_peak["parameters"] == pytest.approx(weights / 2, rel=0.01)
        assert min(at_peak["gathered"], at_peak["buckets"]) > 0.05 * fullest
    assert all(said in words(results) for said in ("per rank", "NCCL", "buckets"))


def test_awkward_functions_are_estimated_with_a_scaler_and_clipping(estimate):
    options = {"parallel": "ddp,fsdp", "world_size": 3, "precision": "fp16-mixed", "clip": 1}
    ddp, fsdp = estimate(f"{MODELS}:awkward", **options).rows
    assert (ddp.reason, fsdp.reason) == (None, None)
    assert ddp.observed["find_unused_parameters"]


def test_buckets_that_are_never_sent_count_too(estimate):
    (row,) = estimate(STACK, parallel="ddp", world_size=2, phases="no-grad").rows
    assert row.memory.at_peak["buckets"] == pytest.approx(4 * row.parameters, rel=0.01)


def test_a_stream_cannot_use_what_another_has_freed():
    allocator = Allocator()
    for stream, segments in (("main", 1), ("main", 1), ("side", 2)):
        allocator.allocate("block", 2**25, stream)
        allocator.free("block")
        assert allocator.reserved == segments * 2**25


@pytest.mark.slow
def test_the_fewest_gpus_fit_and_one_fewer_does_not(estimate, launcher):
    results = estimate(STACK, **LARGE, gpu="h100", gpu_memory="6.5GB", min_gpus=True)
    (row,) = results.rows
    ranks = row.min_gpus
    estimator = Estimator(launcher, Settings(), gpus.target("h100", int(6.5e9)))
    fewer = estimator.row(expand(STACK)[0], row.variant | {"world_size": ranks - 1})
    (same,) = estimate(STACK, **LARGE, parallel="fsdp", world_size=ranks).rows
    assert (row.id, row.fits) == (same.id, "yes") and fewer.fits in ("marginal", "no")
    # The allocator is short of room, and the whole model would not fit: building it has not decided.
    assert same.memory.process_bytes > row.memory.process_bytes
    assert 4 * row.parameters > 6.5e9 - (row.memory.process_bytes - row.memory.reserved_bytes)
    # FSDP2's streams keep their own memory, and the update's traffic is that of one shard.
    assert same.memory.reserved_bytes > 1.1 * same.memory.peak_bytes
    products, update = 6 * 64 * row.parameters / 66.9e9, 28 * row.parameters / ranks / 3350e6
    assert row.floor_ms == pytest.approx(products + update, rel=0.03)
    assert f"with --parallel fsdp: {ranks}." in words(results)


@pytest.mark.slow
def test_one_gpu_is_not_sharded_unasked_and_no_world_holds_huge_activations(estimate):
    results = estimate(STACK, batch=[64, 2**21], gpu_memory="2GB", min_gpus=True)
    small, huge = results.rows
    assert (small.min_gpus, small.variant["parallel"], huge.min_gpus) == (1, "none", 0)
    assert "no number of GPUs is sure to fit" in words(results)


@given(st.integers(1, 3000), st.integers(0, 120), st.floats(0.7, 0.98))
def test_the_search_is_exact_and_short(shared, fixed, share):
    tried = set()

    def fits(ranks):
        return fixed + shared / ranks <= share * 100

    def fake(changes):
        ranks = changes["world_size"]
        tried.add(ranks)
        peak, part = int(1e6 * (fixed + shared / ranks)), int(1e6 * shared / ranks)
        memory = Memory(peak_bytes=peak, by_phase={"backward": peak}, by_kind={"parameters": part})
        variant = {"parallel": "fsdp", "world_size": ranks}
        return Row(id="", model="", variant=variant, memory=memory, fits="yes" if fits(ranks) else "no")

    row = min_gpus.smallest_world(fake, 100 * 10**6)
    found = row.variant["world_size"] if row.fits == "yes" else None
    assert found == next(filter(fits, range(1, min_gpus.LIMIT + 1)), None)
    assert len(tried) <= (10 if found and found <= 32 else 15)


@pytest.mark.slow
def test_replicas_that_do_not_fit_are_offered_shards(estimate):
    options = {"set": {"width": 8192, "layers": 2}, "batch": 1, "precision": "bf16-true"}
    (row,) = estimate(STACK, **options, parallel="ddp", world_size=8, gpu_memory="10GB").rows
    assert (row.fits, row.remedies[0].changes) == ("no", {"parallel": "fsdp"})


def test_shards_are_offered_a_combination_without_micro_batches():
    asked = variant(parallel="fsdp", world_size=8, batch=8, precision="bf16-true", attention="eager")

    def fake(changes):
        now = asked | changes
        fits = (now["attention"], now["checkpointing"], now["accumulate"]) == ("sdpa", "on", 1)
        memory = Memory(peak_bytes=1, process_bytes=1)
        return Row(id="", model="", variant=now, memory=memory, fits="yes" if fits else "no")

    facts = Facts(device="cuda", bf16=True, environment={}, optimizers={})
    (remedy,) = find_remedies(fake({}), fake, facts, 10**10)
    assert remedy.changes == {"attention": "sdpa", "checkpointing": "on"}


def test_a_roomy_sharded_row_does_not_vouch_for_replicas():
    class Fake:
        def row(self, model, variant, timeout):
            roomy = variant["parallel"] == "fsdp"
            memory, fits = Memory(peak_bytes=1 if roomy else 200), "yes" if roomy else "no"
            return Row(id="", model="", variant=variant, memory=memory, fits=fits)

    spec = ModelSpec("gpt2", "preset", "gpt2")
    planned = [
        Planned(kind, spec, variant(parallel=kind, world_size=8, batch=batch, precision="fp32"))
        for kind, batch in (("fsdp", 8), ("ddp", 4))
    ]
    assert [row.variant["parallel"] for row in preflight.predicted_ooms(planned, Fake(), 100)] == ["ddp"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--min-gpus needs --gpu"),
        ({"gpu": "h100", "world_size": 4}, "leave out --world-size"),
        ({"gpu": "h100", "max_batch": True}, "give --min-gpus first"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(stepbench.UsageError, match=message):
        stepbench.estimate("gpt2", min_gpus=True, **options)
