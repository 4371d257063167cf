"""The loops of loops.py, whose times are known exactly."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from stepbench.core.watch_protocol import StepReport

PLAIN = [50, 10, 20, 5, 1]  # data, forward, backward, optimizer, other


@pytest.fixture(scope="module")
def loops():
    done = subprocess.run([sys.executable, Path(__file__).with_name("loops.py")], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def said(loop, topic):
    return [content for own, content in loop["messages"] if own == topic]


def steps(loop, kind=None):
    return [step for step in map(StepReport._make, said(loop, "step")) if kind in (None, step.kind)]


def phases(loop):
    return [[ms and round(ms, 3) for ms in step.phases_ms] for step in steps(loop, "measured")]


def evaluation_ms(loop):
    return round(sum(step.evaluation_ms for step in steps(loop)) + said(loop, "totals")[0]["evaluation_ms"])


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "plain": PLAIN,
        "accumulation": [150, 30, 60, 5, 1],
        "no_loader": [None, 10, 20, 5, 1],
        "no_module": [50, None, 20, 5, 11],
        "loss_module_and_metric": [50, 13, 20, 5, 3],
        "closure": PLAIN,
        "closure_with_attributes": PLAIN,
        "subclass_and_wrapper": PLAIN,
        "step_inside_a_module": PLAIN,
        "in_a_thread": PLAIN,
        "gan": [50, 40, 60, 10, 2],
        "two_optimizers_one_loss": [50, 10, 20, 10, 1],
        "new_optimizer_each_step": PLAIN,
        "gradient_penalty": [50, 10, 40, 5, 1],
        "scaler": [50, 10, 20, 7, 1],
        "checkpoint": [50, 10, 30, 5, 1],
        "reentrant_checkpoint": [50, 10, 30, 5, 1],
        "trained_in_eval_mode": PLAIN,
        "gpu_waited_for": [50, 10, 20, 5, 0],
        "compiled_in_place": PLAIN,
        "compiled_function": PLAIN,
        "compiled_with_a_break": PLAIN,
        "compiled_whole_step": PLAIN,
        "compiled_clipping": PLAIN,
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_step_has_its_planted_phases(loops, name, expected):
    assert said(loops[name], "warning") == []
    assert phases(loops[name]) == [expected] * 5
    assert evaluation_ms(loops[name]) == 0


def test_the_first_step_leaves_out_the_scripts_setting_up(loops):
    assert steps(loops["plain"])[0].phases_ms == pytest.approx([50, 10, 20, 5, 0])


def test_only_passes_that_add_to_the_gradients_are_accumulation(loops):
    names = ("accumulation", "gradient_penalty", "gan")
    assert [said(loops[name], "described")[0]["variant"]["accumulate"] for name in names] == [3, 1, None]


def test_the_start_of_an_epoch_is_data(loops):
    assert [step[0] for step in phases(loops["epochs"])] == [50, 350, 50, 50, 50]


def test_skipped_updates_are_neither_warm_up_nor_measured(loops):
    assert "".join(step.kind[0] for step in steps(loops["scaler"])) == "swwwmmsmmm"


def test_steps_stops_the_script_at_once(loops):
    assert loops["stopped"]["returned"] == "stopped"
    assert [step.kind for step in steps(loops["stopped"])] == ["warmup"] * 3 + ["measured"] * 2


def test_evaluation_of_every_style_is_in_no_step(loops):
    names = [name for name in loops if name.startswith("evaluation-")]
    assert len(names) > 40
    # In every step, with neither eval() nor a loader, it is a metric of the step's own.
    for name in [name for name in names if re.match(r"evaluation-(?!grad)\w+-train-none-1-", name)]:
        assert phases(loops[name]) == [[50, 10, 20, 5, 53]] * 9
        assert evaluation_ms(loops[name]) == 2 * 52  # the first, which is no habit yet, and the last
        names.remove(name)
    assert {name: phases(loops[name]) for name in names} == dict.fromkeys(names, [PLAIN] * 9)
    for name in names:
        _, context, mode, loader, every, _ = name.split("-")
        once, count = 3 * 15 + 7 + (250 if loader == "own" else 0), 12 // int(every)
        # Before the first step, or with gradients after the last, there is no training to tell it from.
        unsure = (loader, every) == ("none", "1") or (context, mode) == ("grad", "train")
        assert evaluation_ms(loops[name]) in (once * count, once * (count - unsure)), name


def test_a_long_evaluation_and_a_compiled_one(loops):
    assert (phases(loops["long_evaluation"]), evaluation_ms(loops["long_evaluation"])) == (
        [PLAIN] * 5,
        65_007,
    )
    assert (phases(loops["compiled_model"]), evaluation_ms(loops["compiled_model"])) == ([PLAIN] * 5, 202)


def test_evaluation_on_the_training_loader(loops):
    assert phases(loops["evaluated_on_the_training_loader"]) == [PLAIN] * 5


@pytest.mark.parametrize("name", ["teacher", "teacher_after_evaluation"])
def test_a_teacher_is_part_of_forward(loops, name):
    assert (phases(loops[name]), evaluation_ms(loops[name])) == ([[50, 20, 20, 5, 1]] * 9, 906)
    assert {round(step.no_grad_ms) for step in steps(loops[name])} == {10}


def test_an_update_during_backward_ends_the_step(loops):
    assert phases(loops["update_in_backward"]) == [[50, 10, 25, None, 1]] * 5
    assert "during the backward pass" in said(loops["update_in_backward"], "warning")[0]


def test_an_update_within_a_graph_ends_the_step(loops):
    assert phases(loops["compiled_update"]) == [PLAIN] * 5
    assert "inside a compiled graph" in said(loops["compiled_update"], "warning")[0]


def test_a_late_compilation_is_left_out(loops):
    assert "".join(step.kind[0] for step in steps(loops["compiled_again"])) == "wwwmmcmm"


def test_dynamo_does_the_same_as_unwatched(loops):
    unwatched = loops["unwatched"]
    assert {name: loops[name]["returned"] for name in unwatched} == unwatched
    assert len(unwatched) == 8 and all(seen["graphs"] for seen in unwatched.values())


def test_a_gpu_loses_only_the_wait_that_it_stands_idle_for(loops):
    assert phases(loops["gpu_ahead"]) == [[16, 10, 20, 5, 0]] * 5
    assert {round(step.host_data_ms) for step in steps(loops["gpu_ahead"])} == {50}
    assert steps(loops["gpu_ahead"])[-1][-3:] == (1, 2, 3)
    assert {tuple(step[1:]) for step in phases(loops["gpu_evaluation"])} == {(10, 20, 5, 0)}


def test_events_are_reused_and_never_waited_for(loops):
    assert phases(loops["gpu_far_behind"]) == [[None, 10, 20, 5, 0]] * 197
    returned = loops["gpu_far_behind"]["returned"]
    assert returned["synchronisations"] == 0 and returned["events"] < 100


def test_nothing_is_recorded_during_a_capture(loops):
    (warning,) = said(loops["gpu_capture"], "warning")
    assert "captured in a CUDA graph" in warning and len(steps(loops["gpu_capture"])) == 7


def test_an_error_in_the_watcher_is_reported_and_spares_the_script(loops):
    assert said(loops["gpu_error"], "warning") == [
        "stepbench stopped measuring early: RuntimeError: CUDA error"
    ]
    assert loops["gpu_error"]["returned"] == "ran to its end" and phases(loops["gpu_error"])


def test_the_watcher_keeps_nothing_of_past_steps(loops):
    early, late = loops["many_steps"]["returned"]
    assert 0 < late < early + 2000
