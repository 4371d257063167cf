"""From the ranks' steps to stragglers and the report."""

import io
import random

import pytest
from rich.console import Console

from stepbench.commands.views import print_results
from stepbench.commands.watch.stragglers import mark_stragglers
from stepbench.results.consistency import problems
from stepbench.results.results import Results
from stepbench.results.row import Row
from stepbench.results.watch import Watch
from stepbench.spec.watch_protocol import STEP_PHASES, StepReport
from stepbench.study.script.step_totals import WatchedSteps

USUAL = {"data": 1, "forward": 30, "backward": 60, "optimizer": 5, "other": 4}


def ranks(*extras, steps=20):
    """Each rank's milliseconds beyond the usual, by phase: a number, or one for each step."""
    rows = []
    for rank, extra in enumerate(extras):
        watched = WatchedSteps()
        more = {phase: ms if isinstance(ms, list) else [ms] * steps for phase, ms in extra.items()}
        for step in range(steps):
            times = [USUAL[phase] + (more[phase][step] if phase in more else 0) for phase in STEP_PHASES]
            watched.add(StepReport("measured", times, 0, 0, 0, False, 10**8, (100 + rank) * 10**6))
        variant = {"set": {"arguments": []}, "world_size": len(extras), "parallel": "ddp"}
        row = Row(id=str(rank), model="train.py", variant=variant, observed={"rank": rank, "host": "a"})
        row.watch = Watch(exit_status=0, ending="finished")
        watched.fill(row, row.watch)
        rows.append(row)
    mark_stragglers(rows)
    return rows


def named(rows):
    return {rank: row.watch.straggler.phase for rank, row in enumerate(rows) if row.watch.straggler}


def text_of(rows):
    output = io.StringIO()
    results = Results(command="watch", rows=rows)
    assert list(problems(results)) == []  # or it could not be opened again
    print_results(results, Console(file=output, width=80))
    assert max(map(len, output.getvalue().splitlines())) <= 80
    return " ".join(output.getvalue().split())


@pytest.mark.parametrize(
    ("slow", "waits"),
    [
        ("data", "backward"),
        ("data", "forward"),
        ("data", "other"),
        ("forward", "backward"),
        ("other", "forward"),
    ],
)
def test_the_straggler_is_the_rank_that_works_and_not_the_one_that_waits(slow, waits):
    rows = ranks({waits: 40}, {slow: 40})
    assert named(rows) == {1: slow} and rows[1].watch.straggler.late_ms == pytest.approx(40)


def test_a_slow_machine_and_a_stall_every_few_steps():
    stalls = [200, 0, 0, 0] * 5
    assert named(ranks(*[{"backward": stalls}] * 2, *[{"data": stalls}] * 2)) == {2: "data", 3: "data"}


@pytest.mark.parametrize(
    "extras",
    [
        pytest.param([{"backward": 3}, {"data": 3}], id="too small"),
        pytest.param([{"backward": [900] + [0] * 19}, {"data": [900] + [0] * 19}], id="one stall"),
        pytest.param([{}, {"other": 40}], id="a barrier while rank 0 evaluates"),
    ],
)
def test_no_straggler(extras):
    assert "The measurements show no straggler" in text_of(ranks(*extras))


def test_a_rank_with_slower_data_that_still_arrives_first_is_none():
    assert named(ranks({"data": 20, "backward": 40}, {"forward": 60})) == {1: "forward"}


def test_noise_names_nobody():
    draw = random.Random(0)
    for _ in range(100):
        work = [[draw.expovariate(1 / 30) for _ in range(10)] for _ in range(4)]
        last = list(map(max, *work))
        extras = [{"data": own, "backward": [a - b for a, b in zip(last, own, strict=True)]} for own in work]
        assert not named(ranks(*extras, steps=10))


def test_too_few_steps_to_tell():
    assert "It takes 10 measured steps" in text_of(ranks({"backward": 40}, {"data": 40}, steps=9))


def test_the_table_of_many_ranks_keeps_those_that_matter():
    extras = [{"backward": 40}] * 64
    extras[40], extras[50] = {"data": 40}, {"backward": 42}
    text = text_of(ranks(*extras))
    assert "64 ranks with DDP" in text and "16 of 64 ranks" in text
    assert " 40 140 41.0 30.0 60.0 5.00 4.00 140 MB 50 142 " in text and " 163 MB" in text
    assert "142 ms on average on the slowest rank. Rank 40 is a straggler" in text


def test_the_rank_that_failed_is_told_from_those_that_it_brought_down():
    rows = ranks({}, {}, {}, {})
    endings = [
        ("failed", 1, "RuntimeError: [gloo/transport/tcp/pair.cc:561] Connection closed by peer"),
        ("killed", 143, None),
        ("failed", 1, "ValueError: planted"),
        ("killed", 143, None),
    ]
    for row, ending in zip(rows, endings, strict=True):
        row.watch.ending, row.watch.exit_status, row.watch.exception = ending
        row.warnings = [f"status {ending[1]}."]
    text = text_of(rows)
    assert "The script failed on rank 2." in text and "ranks 1, 3: status 143." in text
    rows[2].status, rows[2].watch = "crashed", None
    text = text_of(rows)
    assert "No measurements came from rank 2." in text and "failed on" not in text
