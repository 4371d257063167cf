import math
import random
import runpy

import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

from stepbench.base.gpus import peak_tflops
from stepbench.results.stats import Rule, rounds_to_settle, verdict, within_process

times = st.lists(st.floats(0, 1e6), min_size=1, max_size=30)


@pytest.fixture
def simulation(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return runpy.run_path(str(ROOT / "benchmarks" / "verdicts.py"))


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (0.99, 1.01, "same"),
        (1.005, 1.015, "same"),
        (1.005, 1.03, "faster"),
        (0.9, 0.999, "slower"),
        (0.97, 1.01, "unclear"),
    ],
)
def test_verdicts(low, high, expected):
    assert verdict(low, high) == expected


def test_fixed_rounds_give_students_interval():
    found = Rule(3, sequential=False).speedup([0.1, 0.2, 0.3])
    half = 4.3027 * 0.1 / math.sqrt(3)
    expected = [math.exp(0.2 + offset) for offset in (0, -half, half)]
    assert [found.speedup, found.low, found.high] == pytest.approx(expected, rel=1e-4)


def test_one_round_gives_a_ratio_and_no_verdict():
    found = Rule(1, sequential=False).speedup([math.log(10)])
    assert (round(found.speedup), found.low, found.high, found.verdict) == (10, None, None, "unclear")


def test_more_steps_in_a_process_do_not_narrow_the_interval_across_processes():
    few, many = (Rule().timing([[level] * steps for level in (10, 11, 12)]) for steps in (1, 1000))
    assert few == many


@given(st.lists(times, min_size=1, max_size=6))
def test_an_interval_holds_its_own_estimate(processes):
    timing = Rule().timing(processes)
    assert timing.low is None or 0 <= timing.low <= timing.median <= timing.high < math.inf


@given(st.lists(st.floats(-1, 1), min_size=2, max_size=10))
def test_swapping_the_two_sides_inverts_a_speedup(log_ratios):
    one, other = Rule().speedup(log_ratios), Rule().speedup([-log for log in log_ratios])
    assert [one.speedup * other.speedup, one.low * other.high] == pytest.approx([1, 1])
    assert {one.verdict, other.verdict} not in ({"faster"}, {"slower"})


@pytest.mark.parametrize("count", [3, 6, 10, 50])
def test_the_interval_within_a_process_covers_the_median(count):
    rng = random.Random(0)
    timings = [within_process([rng.lognormvariate(0, 0.1) for _ in range(count)]) for _ in range(2000)]
    assert sum(timing.low <= 1 <= timing.high for timing in timings) / 2000 >= 0.93


@pytest.mark.slow
def test_a_variant_is_rarely_told_apart_from_itself_under_any_drift(simulation):
    rng = random.Random(0)
    for drift in simulation["DRIFTS"]:
        found = [simulation["simulate"](rng, drift)[0] for _ in range(1500)]
        assert (found.count("faster") + found.count("slower")) / len(found) <= 0.05, drift.__name__


def test_a_ten_percent_slowdown_is_found(simulation):
    rng = random.Random(0)
    found = [simulation["simulate"](rng, simulation["steady"], 0.1) for _ in range(300)]
    assert sum(verdict == "slower" for verdict, _ in found) >= 270
    assert {3, 4} <= {rounds for _, rounds in found} <= set(range(3, 11))


def test_the_advised_rounds_would_settle_it():
    ratios = [0.0, 0.1, 0.02, 0.08]
    assert Rule().speedup(ratios).verdict == "unclear"
    assert Rule().speedup((ratios * 50)[: rounds_to_settle(ratios) + 1]).verdict == "faster"


def test_peaks_need_the_exact_device_and_a_rate_for_the_precision():
    assert peak_tflops("NVIDIA H100 80GB HBM3", "bf16-mixed") == 989.4
    assert peak_tflops("NVIDIA H100 80GB HBM3", "fp32") == 66.9
    assert (peak_tflops("NVIDIA L4", "fp16-true"), peak_tflops("NVIDIA L40", "fp16-true")) == (121, None)
    assert peak_tflops("Tesla T4", "bf16-true") is None
