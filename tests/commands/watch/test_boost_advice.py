"""When the report of `watch` recommends `boost`, and with which command."""

import shlex

import pytest
from helpers import rendered

from stepbench.commands.watch.study import WatchStudy
from stepbench.results.watch import Watch
from stepbench.spec.torchrun import Torchrun
from stepbench.spec.watch_protocol import StepReport
from stepbench.study.script.step_totals import WatchedSteps

IN_THE_MODEL, WAITING = (1, 30, 60, 5, 4), (50, 15, 30, 3, 2)


def watched(*ranks, script="train.py", arguments=(), host_data_ms=1, ending="finished", **observed):
    """The results of a script with these times by phase on each rank."""
    torchrun = Torchrun(0, 0, len(ranks), "", 0, 0) if len(ranks) > 1 else None
    study = WatchStudy(script, arguments, 20, None, torchrun)
    results = study.so_far()
    results.rows = [study.blank_row(rank) for rank in range(len(ranks))]
    for row, phases in zip(results.rows, ranks, strict=True):
        steps = WatchedSteps()
        steps.add(StepReport("measured", list(phases), host_data_ms, 0, 0, False, 10**8, 10**8))
        row.watch = Watch(exit_status=int(ending == "failed"), ending=ending)
        row.observed |= {"devices": ["cuda:0"], "optimizers": ["AdamW"], "host": "a", **observed}
        steps.fill(row, row.watch)
    return results


def command(results):
    """The words of the recommended command, as a shell would read its line."""
    lines = [line for line in rendered(results).splitlines() if line.startswith("  ") and " boost " in line]
    return shlex.split(lines[0]) if lines else None


def test_the_command_can_be_pasted_and_has_no_options_of_watch():
    arguments = ["--name", "it's $HOME; [b]", "", "watch", "--steps", "x" * 90]
    results = watched(IN_THE_MODEL, script="my runs/train.py", arguments=arguments)
    assert command(results) == ["stepbench", "boost", "my runs/train.py", *arguments]
    assert command(watched(IN_THE_MODEL, script="-a.py")) == ["stepbench", "boost", "--", "-a.py"]


def test_the_command_shows_no_secret():
    assert command(watched(IN_THE_MODEL, arguments=["--password", "hunter22"]))[-1] == "<secret>"


def test_torchrun_goes_first():
    results = watched(IN_THE_MODEL, IN_THE_MODEL)
    assert shlex.join(command(results)) == "torchrun --nproc-per-node 2 -m stepbench boost train.py"
    results.rows[1].observed["host"] = "b"
    assert shlex.join(command(results)) == "torchrun OPTIONS -m stepbench boost train.py"


@pytest.mark.parametrize(
    ("ranks", "facts"),
    [
        ([WAITING], {}),
        ([(30, 25, 40, 3, 2)], {}),
        ([IN_THE_MODEL], {"host_data_ms": 80}),
        ([(1, 10, 20, 5, 64)], {}),
        ([IN_THE_MODEL], {"devices": ["cpu"]}),
        ([IN_THE_MODEL], {"optimizers": []}),
        ([IN_THE_MODEL], {"ending": "failed"}),
        ([IN_THE_MODEL, WAITING], {}),
    ],
    ids=["data", "some data", "hidden wait", "other work", "CPU", "by hand", "failed", "one slow rank"],
)
def test_it_is_not_recommended_where_it_would_not_help(ranks, facts):
    assert "boost" not in rendered(watched(*ranks, **facts))
