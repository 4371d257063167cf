"""Several GPUs, a run's duration and cost, and how predictions are shown."""

import json
import re
import subprocess
import sys

import jsonschema
import pytest
import torch
from helpers import ROOT, make_request, rendered

import stepbench
from stepbench.base.gpus import target
from stepbench.commands.tune.search.executor import Executor
from stepbench.report.figures.bar_figures import phase_figure, sections_of
from stepbench.report.figures.cost import cost_figure
from stepbench.report.labels import Labels
from stepbench.script.simulation import typical
from stepbench.spec.settings import Settings
from stepbench.study import grid
from stepbench.study.probe import probe

STEP = {"batch": 64, "seq": 1024}


@pytest.fixture(scope="module")
def priced(estimate, tmp_path_factory):
    out = tmp_path_factory.mktemp("priced") / "estimates.json"
    prices = "t4=0.01,a100=1.5,h100=50"
    return estimate("mini-llama", **STEP, gpu="t4,a100,h100", tokens="2B", price=prices, out=out), out


def test_each_gpu_has_a_row_with_its_hours_and_cost(priced):
    results, out = priced
    assert [(row.gpu, row.price) for row in results.rows] == [("t4", 0.01), ("a100-80gb", 1.5), ("h100", 50)]
    for row in results.rows:
        assert row.duration_s == pytest.approx(2e9 / (64 * 1024) * row.step_ms.median / 1000)
        assert row.cost == pytest.approx(row.price * row.duration_s / 3600)
        assert row.cost_high / row.cost == pytest.approx(row.step_ms.high / row.step_ms.median)
    schema = json.loads((ROOT / "docs/results.schema.json").read_text())
    jsonschema.validate(json.loads(out.read_text()), schema)
    assert stepbench.load(out) == results


def test_the_conclusion_names_the_cheapest_and_the_quickest_as_predictions(priced):
    text = rendered(priced[0])
    assert max(map(len, text.splitlines())) <= 80
    for said in (
        "The cheapest is t4",
        "The quickest is h100",
        "at a predicted",
        "These are predictions.",
    ):
        assert said in " ".join(text.split())


def test_the_conclusion_says_once_what_holds_for_both_cost_and_time(priced):
    results = priced[0].model_copy(deep=True)
    for row, seconds, fits in zip(results.rows, (1000, 2000, 2100), ("marginal", "yes", "yes"), strict=True):
        row.fits = fits
        row.duration_low_s, row.duration_s, row.duration_high_s = 0.9 * seconds, seconds, 1.1 * seconds
        row.cost_low, row.cost, row.cost_high = 0.9 * seconds, seconds, 1.1 * seconds
    assert (
        "The intervals do not separate a100-80gb from h100 in cost or time. "
        "Not sure to fit, though cheaper and quicker: t4."
    ) in words(results)


def words(results):
    return " ".join(rendered(results).split())


def test_an_intervals_line_goes_through_its_point(priced):
    rows = priced[0].rows
    (plot,) = cost_figure(rows, Labels(rows)).plots
    assert [line.corners[1] for line in plot.lines] == [
        (row.duration_s * (1 / 3600), row.cost) for row in rows
    ]


def test_a_predicted_bar_has_only_the_interval_that_its_caption_explains(priced):
    rows, labels = priced[0].rows, Labels(priced[0].rows)
    (chart,) = phase_figure(rows, sections_of(rows, labels), labels).bars
    assert [(bool(bar.interval), list(bar.part_intervals)) for bar in chart.bars] == [(True, [])] * 3


def test_the_cheapest_is_not_claimed_over_a_gpu_without_a_price(estimate):
    text = words(estimate("mini-llama", batch="32,64", seq=1024, gpu="l4,h100", tokens="2B", price="h100=2"))
    assert "The cheapest that has a price is h100" in text and "There is no price for l4." in text


def test_gpus_are_still_compared_if_the_runs_size_is_in_the_wrong_unit(estimate):
    text = words(estimate(f"{ROOT}/tests/simulator/timed_models.py:matmuls", gpu="t4,h100", tokens="2B"))
    assert "Give the run's size with --samples" in text and "The quickest is h100" in text
    assert "for 2B tokens" not in text


@pytest.mark.slow
def test_a_lone_row_says_what_its_predicted_time_assumes_and_leaves_out(estimate):
    options = {"parallel": "ddp", "world_size": 2, "compile": "blocks", "host_speed": 1.5}
    text = words(estimate("mini-llama", gpu="h100", tokens="2B", price=2, **options))
    assert re.search(r"2B tokens would take a predicted [\d.]+ hours \(\S+\), at a cost of", text)
    for said in (
        "compiling and start-up are not",
        "assume --host-speed 1.5",
        "comm. is the part of the phases",
    ):
        assert said in text


@pytest.mark.slow
def test_the_page_plots_cost_against_time_and_diff_gates_no_prediction(priced, tmp_path):
    def command(*arguments):
        done = subprocess.run([sys.executable, "-m", "stepbench", *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return " ".join(done.stdout.split())

    command("report", priced[1], "--out", tmp_path / "page.html")
    assert "cost against" in (tmp_path / "page.html").read_text().lower()
    assert "these times are predictions" in command("diff", priced[1], priced[1])


@pytest.mark.slow
def test_each_gpu_gets_its_own_largest_batch(estimate):
    small, large = estimate("mini-llama", seq=1024, gpu="t4,l40s", max_batch=True, tokens="1B").rows
    assert 2 * small.max_batch < large.max_batch == large.variant["batch"]
    assert large.tokens_per_step == 1024 * large.max_batch and large.duration_s < small.duration_s


@pytest.mark.slow
def test_a_gpu_that_is_too_small_has_no_cost_and_is_not_chosen(estimate):
    options = {"batch": 2048, "seq": 1024, "tokens": "1B", "price": {"t4": 0.01, "h200": 9}}
    results = estimate("mini-llama", gpu="t4,h200", **options)
    assert [(row.fits, row.cost is None) for row in results.rows] == [("no", True), ("yes", False)]
    assert "sure to fit and has a time is h200" in " ".join(rendered(results).split())


@pytest.mark.slow
def test_a_scripts_time_is_for_its_typical_batches_and_not_its_largest(estimate):
    train = ROOT / "tests/commands/estimate/train.py"
    (row,) = estimate(f"{train} 64 plain", gpu="rtx-4090", tokens="1M", scan_time=4).rows
    (largest,) = estimate(f"{train}:build", batch=64, gpu="rtx-4090", precision="fp32").rows
    # Its examples have up to 64 tokens, but for one of 512 in about every 30th batch.
    assert 0.11 < row.prediction.kernel_ms["matmul"] / largest.prediction.kernel_ms["matmul"] < 0.2
    assert row.samples_per_step == pytest.approx(2001 / 32, rel=0.03) and row.duration_s


def test_a_short_last_batch_is_not_typical_though_it_holds_the_longest_example():
    batches = [
        *(torch.ones(64, 60 + at % 5, dtype=torch.long) for at in range(31)),
        torch.ones(17, 512).long(),
    ]
    batches[7] = torch.ones(64, 512, dtype=torch.long)
    found = typical.sample(torch.utils.data.DataLoader(batches, batch_size=None), batches[7], seconds=5)
    assert [len(batch) for batch in found.batches] == [64] * 4


def test_tune_predicts_its_configs_side_by_side(launcher):
    request = make_request(["mini-llama"], {**STEP, "attention": "eager,sdpa", "gpu": "l4"}, "estimate")
    facts, models = probe(request, launcher)
    assert facts.gpu == target("l4", None)
    executor = Executor(launcher, Settings(), facts, None, None, None)
    eager, sdpa = executor.predict(grid.plan(request, facts, models), seconds=60)
    assert sdpa.step_ms.median < 0.5 * eager.step_ms.median


def test_measuring_the_host_needs_a_gpu(estimate):
    if torch.cuda.is_available():
        (row,) = estimate("mini-llama", gpu="h100", host_speed="measure").rows
        assert row.prediction.host_speed > 0
    else:
        with pytest.raises(stepbench.UsageError, match=r"^--host-speed measure: it times kernel launches"):
            estimate("mini-llama", gpu="h100", host_speed="measure")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokens": "2B"}, "needs --gpu"),
        ({"gpu": "l4", "price": 1}, "needs the size of the run"),
        ({"gpu": "l4,h100", "tokens": "2B", "price": 1}, "name the GPU of each price"),
        ({"gpu": "l4", "tokens": "2B", "price": "h100=2"}, "for no GPU of --gpu"),
        ({"gpu": "l4", "tokens": "2B", "price": -1}, "price"),
        ({"gpu": "l4", "tokens": "many"}, "tokens"),
        ({"gpu": "l4", "tokens": "2B", "samples": "1M"}, "either"),
        ({"gpu": "l4", "interconnect": "pcie"}, "needs --parallel"),
        ({"gpu": "l4", "parallel": "ddp", "interconnect": "pcie:4,ethernet:100"}, "is a list"),
        ({"gpu": "l4", "host_speed": 0}, "host-speed"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(stepbench.UsageError, match=message):
        stepbench.estimate("gpt2", **options)
