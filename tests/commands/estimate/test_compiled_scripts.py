"""Estimates of scripts with torch.compile and under boost, against those of the same built step."""

from pathlib import Path
from unittest import mock

import pytest
from helpers import rendered

from stepbench.base.gpus import Target
from stepbench.commands.estimate.boosted_row import under_boost
from stepbench.results.row import Memory, Row
from stepbench.spec.job import Outcome
from stepbench.study.script.trial import Trial

SCRIPT = Path(__file__).with_name("language_model.py")
BUILT = {"precision": "bf16-mixed", "optimizer": "adamw", "optimizer_impl": "fused", "gpu": "h100"}
pytestmark = pytest.mark.slow


@pytest.fixture
def script(estimate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda modes, **options: estimate(f"{SCRIPT} {modes}", **({"gpu": "h100"} | options))


def built(estimate, compile, loss):
    return estimate(f"{SCRIPT}:build", compile=compile, set={"loss": loss}, **BUILT).rows[0]


def matmul_ms(row):
    return row.prediction.kernel_ms["matmul"]


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_scripts_own_compile_has_the_figures_of_the_built_step(script, estimate, mode):
    (row,), step = script(mode).rows, built(estimate, mode, "dense")
    assert row.fits == "yes" and "estimated_as" not in row.observed
    assert row.memory.peak_bytes == pytest.approx(step.memory.peak_bytes, rel=0.01)
    assert row.memory.by_kind["activations"] == pytest.approx(step.memory.by_kind["activations"], rel=0.01)
    assert row.prediction.gpu_ms == pytest.approx(step.prediction.gpu_ms, rel=0.02)
    assert row.prediction.host_ms == pytest.approx(step.prediction.host_ms, rel=0.2)


@pytest.mark.parametrize(
    ("modes", "compile", "cause"),
    [
        ("default+prints", "off", "graph break"),
        ("default+ragged", "off", "the shapes that it has seen"),
        ("max-autotune", "off", "mode='max-autotune'"),
        ("reads", "step", "(`print(loss.item())`) reads a value"),
        ("counts", "step", "the step changes `blocks"),
        ("draws", "step", "torch.rand([]) < 2"),
        ("ragged+own-loss", "step", "uses an output at each position"),
        ("reduce-overhead", "step", "keeps CUDA graphs beside those of boost"),
    ],
)
def test_what_cannot_be_predicted_has_no_time_and_no_verdict(script, modes, compile, cause):
    (row,) = script(modes, compile=compile).rows
    assert (row.status, row.fits, row.step_ms) == ("ok", None, None)
    assert row.observed["estimated_as"] == {"compile": "off"} and cause in row.observed["untimed"]


@pytest.mark.parametrize(("modes", "compile"), [("default", "off"), ("plain", "step")])
def test_compiled_bf16_is_not_predicted_on_a_gpu_that_emulates_it(script, modes, compile):
    (row,) = script(modes, compile=compile, gpu="t4").rows
    assert (row.status, row.fits, row.step_ms) == ("ok", None, None)
    assert "which this GPU only emulates" in row.observed["untimed"]


def test_eager_bf16_gets_a_warning_only_on_a_gpu_that_emulates_it(script):
    rows = script("plain", gpu="t4,h100").rows
    assert [any("only emulates" in text for text in row.warnings) for row in rows] == [True, False]


def test_a_boosted_script_needs_room_for_its_first_steps(script, estimate):
    results = script("unfused", compile="off,step")
    written, boosted = results.rows
    assert {"graph", "compile", "head", "direct", "update"} <= set(boosted.observed["techniques"])
    assert matmul_ms(boosted) == pytest.approx(matmul_ms(built(estimate, "step", "dense")), rel=0.05)
    assert boosted.step_ms.median < written.step_ms.median
    later = boosted.observed["steady_memory"]["peak_bytes"]
    assert boosted.fits == "yes" and boosted.memory.peak_bytes == written.memory.peak_bytes > 2 * later
    assert "boost runs its first steps as written" in " ".join(rendered(results).split())
    (tight,) = script("unfused", compile="step", gpu_memory=written.memory.peak_bytes).rows
    assert tight.fits == "no"


@pytest.mark.parametrize(
    ("modes", "compile", "runs"),
    [("plain", "off,step", 2), ("reads", "step,off", 2), ("default", "off,step", 3)],
)
def test_rows_share_their_run_as_written_unless_the_script_compiles(script, modes, compile, runs):
    with mock.patch.object(Trial, "run", autospec=True, side_effect=Trial.run) as run:
        rows = {row.variant["compile"]: row for row in script(modes, compile=compile).rows}
    assert run.call_count == runs and rows["off"].id != rows["step"].id
    assert rows["off"].fits == "yes" and rows["off"].step_ms and "techniques" not in rows["off"].observed
    assert (rows["off"].memory.peak_bytes == rows["step"].memory.peak_bytes) == (runs == 2)


def test_a_row_that_is_marginal_for_boosts_check_says_so():
    target, gradients = Target("gpu", (9, 0), 10 * 10**9, is_named=True), 2 * 10**9
    memory = Memory(peak_bytes=7 * 10**9, process_bytes=9 * 10**9, by_kind={"gradients": gradients})
    written = Row(id="row", model="train.py", variant={}, source="estimated", memory=memory, fits="yes")
    row = under_boost(written, Outcome(row=written.model_copy(deep=True)), target)
    assert row.fits == "marginal" and "takes 2.00 GB more for gradients" in row.warnings[0]


def test_boost_packs_an_epochs_short_last_batch_too(script):
    (row,) = script("ragged+short", compile="step").rows
    assert row.fits == "yes" and row.step_ms, row.observed["untimed"]
    assert row.samples_per_step == (16 + 4) / 2


def test_held_logits_cost_a_copy_of_the_parameters(script):
    (dropped,), (held,) = (script(modes, compile="step").rows for modes in ("plain", "holds"))
    more = held.observed["steady_memory"]["peak_bytes"] - dropped.observed["steady_memory"]["peak_bytes"]
    assert held.memory.by_kind["parameters"] <= more < 1.5 * held.memory.by_kind["parameters"]


def test_boost_computes_only_the_real_tokens_of_ragged_batches(script):
    written, boosted = script("ragged", compile="off,step").rows
    assert "unpad" in boosted.observed["techniques"] and boosted.fits == "yes"
    real = 1 - written.observed["padding"]
    assert real < 0.3 and boosted.tokens_per_step == written.tokens_per_step
    assert real * matmul_ms(written) < 1.1 * matmul_ms(boosted) < 2 * real * matmul_ms(written)


def test_a_short_boosted_step_under_trainer_has_a_verdict_but_no_time(script):
    (row,) = script("ragged+trainer", compile="step").rows
    assert row.fits == "yes" and "unpad" in row.observed["techniques"]
    assert row.step_ms is None and "the trainer's own Python" in row.observed["untimed"]


def test_a_built_step_skips_padding_only_if_its_loss_ignores_it(estimate):
    dense, masked, counted = (built(estimate, "step", loss) for loss in ("dense", "masked", "all"))
    assert matmul_ms(counted) == pytest.approx(matmul_ms(dense), rel=0.05)
    assert matmul_ms(masked) < 0.4 * matmul_ms(dense) and masked.memory.peak_bytes < dense.memory.peak_bytes
    assert masked.prediction.kernel_ms["attention"] < 0.5 * dense.prediction.kernel_ms["attention"]


def test_blocks_that_cannot_be_packed_have_no_prediction(estimate):
    (row,) = estimate(
        "mini-llama", gpu="h100", compile="step", lengths="lognormal:40", attention="eager"
    ).rows
    assert (row.fits, row.step_ms) == (None, None) and "`unpad` may not pack" in row.observed["untimed"]
