import pytest
from helpers import simulate, user

from stepbench.base.numbers import format_number
from stepbench.report.conclusion import conclusion
from stepbench.results.row import Compilation
from stepbench.results.stats import Rule
from stepbench.study.compare import compare


@pytest.mark.slow
def test_planted_waits_show_in_their_phases_in_fresh_interleaved_processes(run):
    results = run(user("sleepy"), set={"forward_ms": 30, "backward_ms": [20, 120]}, rounds=3, steps=3)
    quick, slow = results.rows
    # Lower bounds and order only: a busy machine can add time, but not take it away.
    assert 30 <= quick.forward_ms.median < slow.backward_ms.median
    assert 20 <= quick.backward_ms.median < 120 <= slow.backward_ms.median
    assert slow.interval == "across-processes"
    assert slow.versus_baseline.baseline == quick.id and quick.versus_baseline is None
    assert slow.versus_baseline.phases["backward"].speedup < slow.versus_baseline.speedup < 1
    assert len({process.pid for row in results.rows for process in row.processes}) == 6
    assert [process.round for process in slow.processes] == [0, 1, 2]


def test_the_baseline_is_the_first_ok_row_of_each_shape():
    cases = [
        ({"batch": 1, "clip": 1.0}, "oom", None),
        ({"batch": 1}, 10, 1000),
        ({"batch": 1, "clip": 2.0}, 5, 160),
    ]
    failed, baseline, faster, alone = simulate([*cases, ({"batch": 2}, 30, 1)]).rows
    assert failed.step_ms is baseline.versus_baseline is alone.versus_baseline is None
    assert (faster.versus_baseline.baseline, faster.versus_baseline.verdict) == (baseline.id, "faster")
    assert faster.versus_baseline.speedup == pytest.approx(2, rel=0.01)
    assert faster.versus_baseline.memory_saved == pytest.approx(0.84)


def test_a_speedup_is_a_ratio_of_throughputs():
    _, accumulating = simulate([({}, 10, 1), ({"accumulate": 4}, 40, 1)]).rows
    assert accumulating.versus_baseline.verdict == "same"


def test_settled_rows_stop_while_unclear_ones_go_on_with_the_baseline():
    rows = simulate([({}, 10, 1), ({"clip": 1.0}, 100, 1), ({"clip": 2.0}, 10, 1)], noise=0.05).rows
    assert [len(row.processes) for row in rows] == [10, 3, 10]
    assert rows[2].versus_baseline.verdict == "unclear"
    assert "rounds" in rows[2].versus_baseline.advice


@pytest.mark.parametrize(("compiled_ms", "expected"), [(60, 500), (140, None)])
def test_compiling_pays_off_against_the_same_variant_uncompiled(compiled_ms, expected):
    cases = [({"attention": "eager"}, 900, 1), ({"attention": "sdpa"}, 100, 1)]
    rows = simulate([*cases, ({"attention": "sdpa", "compile": "default"}, compiled_ms, 1)], noise=0).rows
    rows[2].compilation = Compilation(cold_s=19.99, graphs=1, graph_breaks=0)
    compare(rows, Rule())
    assert rows[2].compilation.break_even_steps == expected


@pytest.mark.slow
def test_a_cost_that_comes_every_few_steps_counts_against_throughput(run):
    steady, spiky = run(user("periodic"), set="every=1,3", rounds=2, steps=3).rows
    assert spiky.step_ms.median < steady.step_ms.median
    assert spiky.versus_baseline.speedup < 1 and spiky.samples_per_s < steady.samples_per_s
    assert any("use the mean" in text for text in spiky.warnings)
    mean_ms = 1000 * spiky.samples_per_step / spiky.samples_per_s
    assert f"takes {format_number(mean_ms)} ms on average" in conclusion([spiky])


def test_a_gain_that_is_unclear_has_no_break_even():
    rows = simulate([({}, 100, 1), ({"compile": "default"}, 90, 1)], rounds=2, noise=0.04).rows
    rows[1].compilation = Compilation(cold_s=20, graphs=1, graph_breaks=0)
    compare(rows, Rule(2, sequential=False))
    assert rows[1].versus_baseline.speedup > 1 and rows[1].versus_baseline.verdict == "unclear"
    assert rows[1].compilation.break_even_steps is None
