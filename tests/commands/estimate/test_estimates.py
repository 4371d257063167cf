"""Whether a row fits, the largest batch, and what would make it fit."""

import json
import sys
from types import SimpleNamespace

import jsonschema
import pytest
from helpers import ROOT, make_request, rendered, user, variant
from hypothesis import given
from hypothesis import strategies as st

import stepbench
from stepbench.base import gpus, parse
from stepbench.commands.estimate.estimator import Estimator
from stepbench.commands.estimate.max_batch import largest_batch
from stepbench.commands.estimate.remedies import find_remedies
from stepbench.commands.run import preflight
from stepbench.results.row import Memory, Row
from stepbench.spec.job import Facts
from stepbench.spec.model_spec import parse_model
from stepbench.spec.settings import Settings
from stepbench.study import grid
from stepbench.study.probe import probe

LONG = {"batch": 64, "seq": 1024}


@pytest.fixture
def is_too_large(launcher):
    """For a row with changes. `estimate` would go on to search for remedies."""

    def check(row, gpu_memory, **changes):
        estimator = Estimator(launcher, Settings(), gpus.target(None, parse.memory_size(gpu_memory)))
        return estimator.row(parse_model(row.model), row.variant | changes).fits in ("marginal", "no")

    return check


@pytest.mark.slow
def test_fits_is_marginal_between_the_peak_and_the_whole_process(estimate):
    memory = estimate("mini-llama", **LONG).rows[0].memory
    sizes = [memory.peak_bytes, memory.peak_bytes + gpus.CONTEXT_BYTES, memory.process_bytes * 1.03]
    rows = [estimate("mini-llama", **LONG, gpu_memory=int(size)).rows[0] for size in sizes]
    assert [row.fits for row in rows] == ["no", "marginal", "yes"]
    assert [bool(row.remedies) for row in rows] == [True, True, False]


@pytest.mark.slow
def test_the_largest_batch_fits_and_the_next_does_not(estimate, is_too_large):
    results = estimate("mini-llama", seq=1024, gpu_memory="2GB", max_batch=True)
    (row,) = results.rows
    assert row.variant["batch"] == row.max_batch > 10
    (same,) = estimate("mini-llama", seq=1024, gpu_memory="2GB", batch=row.max_batch).rows
    assert (same.id, same.fits) == (row.id, "yes") and is_too_large(row, "2GB", batch=row.max_batch + 1)
    assert f"sure to fit is {row.max_batch}." in rendered(results)


@given(st.integers(0, 5000), st.integers(1, 300), st.integers(0, 2000))
def test_the_search_is_exact_and_short(limit, start, flat_until):
    tried = set()

    def fake(changes):
        batch = changes["batch"]
        tried.add(batch)
        memory = Memory(peak_bytes=1000 + max(batch, flat_until))
        return Row(id="", model="", variant={}, memory=memory, fits="yes" if batch <= limit else "no")

    assert largest_batch(fake, start, capacity=int((1000 + limit) * 1.05)) == limit
    assert len(tried) <= 22


@pytest.mark.slow
def test_each_remedy_fits_and_the_mildest_comes_first(estimate, is_too_large):
    options = {**LONG, "attention": "eager", "gpu_memory": "3GB"}
    (row,) = estimate("mini-llama", **options).rows
    assert row.fits == "no"
    assert row.remedies[0].changes == {"attention": "sdpa"}
    split = row.remedies[1].changes
    assert split["batch"] * split["accumulate"] == 64
    assert is_too_large(row, "3GB", batch=2 * split["batch"])
    for remedy in row.remedies:
        (changed,) = estimate("mini-llama", **options | remedy.changes).rows
        assert (changed.fits, changed.memory.peak_bytes) == ("yes", remedy.peak_bytes)


@pytest.mark.slow
def test_changes_are_combined_only_as_far_as_needed(estimate, is_too_large):
    options = {"batch": 1, "seq": 1024, "set": {"vocab_size": 1000, "n_layer": 3}, "gpu_memory": "1.45GB"}
    (row,) = estimate("gpt2", **options, attention="eager", optimizer_impl="foreach").rows
    mildest, *others = row.remedies
    assert len(mildest.changes) > 1
    for name in mildest.changes:
        assert is_too_large(row, "1.45GB", **mildest.changes | {name: row.variant[name]})
    assert [remedy.same_mathematics for remedy in (mildest, *others)] == [True] + [False] * len(others)


@pytest.mark.slow
def test_a_remedy_with_lora_names_the_precision_whose_default_lora_changes(estimate):
    sizes = {"num_hidden_layers": 2, "vocab_size": 1000}
    options = {"batch": 1, "seq": 8, "set": sizes, "gpu_memory": "3.9GB"}
    (row,) = estimate("llama-2-7b", **options).rows
    remedy = next(remedy for remedy in row.remedies if remedy.changes.get("train"))
    assert remedy.changes == {"train": "lora:16", "precision": "bf16-mixed"}
    (changed,) = estimate("llama-2-7b", **options | remedy.changes).rows
    assert (changed.fits, changed.memory.peak_bytes) == ("yes", remedy.peak_bytes)


@pytest.mark.parametrize(
    ("batch", "capacity", "milder", "most"),
    [
        (4, 85, {"batch": 2, "accumulate": 2}, 3),
        (256, 85, {"batch": 2, "accumulate": 128}, 3),
        (4, 41, {"batch": 2, "accumulate": 2, "checkpointing": "on"}, 4),
    ],
)
def test_a_model_that_needs_qlora_takes_few_estimates(batch, capacity, milder, most):
    """The sizes are a 70B Llama's, in GB."""
    pytest.importorskip("bitsandbytes")
    asked, tried = (
        variant(batch=batch, precision="bf16-mixed", optimizer="adamw", optimizer_impl="fused"),
        set(),
    )

    def fake(changes):
        tried.add(frozenset(changes.items()))
        now = asked | changes
        held = {
            "parameters": 38 if now["quantize"] == "nf4" else 276,
            "optimizer_state": 552 if now["train"] == "all" else 0,
            "activations": now["batch"] * (1 if now["checkpointing"] == "on" else 19),
        }
        held = {kind: gb * 10**9 for kind, gb in held.items()}
        memory = Memory(
            peak_bytes=(peak := sum(held.values())), process_bytes=peak, at_peak=held, by_kind=held
        )
        return Row(
            id="", model="", variant=now, memory=memory, fits="yes" if peak < capacity * 10**9 else "no"
        )

    facts = Facts(device="cuda", bf16=True, environment={}, optimizers={})
    (remedy,) = find_remedies(fake({}), fake, facts, capacity * 10**9)
    assert remedy.changes == milder | {"train": "lora:16", "quantize": "nf4"}
    assert len(tried - {frozenset()}) <= most


def test_remedies_that_could_not_be_tried_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    asked = variant(batch=1, precision="bf16-true", checkpointing="on", optimizer="adamw")
    held = {"parameters": 10**9, "optimizer_state": 10**11}
    row = Row(id="", model="", variant=asked, memory=Memory(at_peak=held, by_kind=held), fits="no")
    failed = Row(id="", model="", variant=asked, status="error", reason="ImportError: no libcudart.")
    facts = Facts(device="cuda", bf16=True, environment={}, optimizers={})
    assert find_remedies(row, lambda changes: failed, facts, 10**10) == []
    assert row.observed["untried_remedies"] == [
        "QLoRA was not tried: pip install bitsandbytes.",
        "A change of --train failed: ImportError: no libcudart.",
    ]


@pytest.mark.slow
def test_the_eager_step_of_a_compiled_row_gets_only_the_time_that_is_left(launcher, monkeypatch):
    """The clock moves 400 s with each real job."""
    allowed, run = [], launcher.run

    def run_and_note(job, timeout):
        allowed.append(timeout)
        return run(job, timeout)

    source = f"{ROOT}/tests/simulator/timed_models.py:pointwise"
    request = make_request(
        [source], {"compile": "default", "set": "then=prints", "batch": 8, "gpu": "h100"}, "estimate"
    )
    (entry,) = grid.plan(request, *probe(request, launcher))
    monkeypatch.setattr(launcher, "run", run_and_note)
    monkeypatch.setattr(
        "stepbench.commands.estimate.estimator.time", SimpleNamespace(monotonic=lambda: 400 * len(allowed))
    )
    estimator = Estimator(launcher, request.settings, request.target)
    assert (estimator.row(entry.model, entry.variant, 300).status, allowed) == ("timeout", [300])
    assert estimator.row(entry.model, entry.variant, 1000).observed["estimated_as"] == {"compile": "off"}
    assert allowed == [300, 1000, 600]


def test_a_compiled_row_does_not_get_the_eager_verdict(estimate):
    results = estimate("mini-llama", **LONG, compile="fx", memory_budget="100MB", gpu_memory="1GB")
    (row,) = results.rows
    assert (row.fits, row.observed["stand_in_fits"], row.remedies) == (None, "no", None)
    assert "unknown" in rendered(results) and "An estimate cannot tell whether it fits." in rendered(results)


@pytest.mark.slow
def test_a_grid_is_saved_and_shown(estimate, tmp_path):
    out = tmp_path / "estimates.json"
    results = estimate("gpt2", precision="bf16-true,fp32", compile="max-autotune", gpu_memory="1GB", out=out)
    jsonschema.validate(
        json.loads(out.read_text()), json.loads((ROOT / "docs/results.schema.json").read_text())
    )
    assert stepbench.load(out) == results
    text = rendered(results)
    assert max(map(len, text.splitlines())) <= 80
    for said in ("the eager-mode estimate", "optimizer's state alone take 747 MB", "0 of 2 rows will fit"):
        assert said in " ".join(text.split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "h10"}, "Choices: h100,"),
        ({"gpu_memory": 40}, "with its unit"),
        ({"gpu_memory": "-4GB"}, "is not a size"),
        ({"max_batch": True}, "needs --gpu"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(stepbench.UsageError, match=message):
        stepbench.estimate("gpt2", **options)


def test_a_function_that_returns_the_wrong_thing_is_bad_input(estimate, tmp_path):
    (tmp_path / "model.py").write_text("def build():\n    return 3\n")
    with pytest.raises(stepbench.UsageError, match="must return"):
        estimate(f"{tmp_path}/model.py:build", out=tmp_path / "out.json")
    assert not (tmp_path / "out.json").exists()


def test_sizes_and_names_are_read_as_people_write_them():
    assert list(map(parse.memory_size, ["40GB", "24 GiB", "512mb", 8e10])) == [4e10, 24 * 2**30, 512e6, 8e10]
    assert list(map(gpus.parse_gpu, ["H100", "RTX 4090", "Tesla T4"])) == ["h100", "rtx-4090", "t4"]


def test_run_foresees_only_eager_rows_that_are_sure_not_to_fit(launcher):
    options = {
        "batch": "1,2,64",
        "seq": 1024,
        "attention": "eager",
        "compile": "off,default",
        "gpu_memory": "3GB",
    }
    request = make_request(["mini-llama", user("attention")], options, "estimate")
    planned = grid.plan(request, *probe(request, launcher))
    estimator = Estimator(launcher, request.settings, request.target)
    (row,) = preflight.predicted_ooms(planned, estimator, 3 * 10**9, budget_s=300)
    assert (row.model, row.variant["batch"], row.variant["compile"]) == ("mini-llama", 64, "off")
    assert not list(preflight.predicted_ooms(planned, estimator, 3 * 10**9, budget_s=0))
