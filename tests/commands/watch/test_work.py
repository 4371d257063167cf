"""The samples, tokens and FLOPs that `watch` counts in real training loops."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from stepbench.meters.profiler import operator_profiler
from stepbench.results.row import Row

pytestmark = pytest.mark.slow


def watched(folder, *names, environment):
    command = [sys.executable, Path(__file__).with_name("real_loops.py"), folder / "rows.json", *names]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, cwd=folder)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "rows.json").read_text())


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    pytest.importorskip("trl")
    pytest.importorskip("torchao")
    environment = {
        "CUDA_VISIBLE_DEVICES": "",
        "TQDM_MININTERVAL": "0",
    }  # so that the bar is drawn in each step
    return watched(tmp_path_factory.mktemp("loops"), environment=environment)


def row_of(loops, name):
    row = Row.model_validate(loops[name]["row"])
    assert (row.status, row.warnings, row.watch.steps) == ("ok", [], 3)
    return row


def work(row):
    (process,) = row.processes
    return process.samples_per_step, process.tokens_per_step, row.observed.get("padding")


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "trainer": (8, 96, 0.4),
        "trl": (8, 96, 0.4),
        "trl_padding_free": (8, 96, 0),
        "trl_padding_free_rounded": (8, 96, 0.25),
        "lightning": (8, 96, 0.4),
        "images": (26 / 3, None, None),
        "two_views": (26 / 3, None, None),
        "nano": (12, 144, None),
    }.items(),
)
def test_a_step_has_the_real_samples_and_tokens_of_all_its_batches(loops, name, expected):
    row = row_of(loops, name)
    assert work(row) == pytest.approx(expected)
    assert row.samples_per_s == pytest.approx(1000 * expected[0] / row.watch.mean_step_ms)
    assert sum(row.watch.other_parts_ms.values()) == pytest.approx(row.watch.mean_ms["other"])


def test_the_shapes_precision_parameters_and_attention(loops):
    trainer, images = row_of(loops, "trainer"), row_of(loops, "images")
    assert trainer.observed["inputs"]["input_ids"] == [4, 20]
    assert images.observed["inputs"] == {"input": [6, 3, 16, 16]}
    assert (trainer.observed["precision"], images.observed["precision"]) == ("fp32", "bf16-mixed")
    assert images.parameters == images.trainable_parameters == 224 + 152 + 66 + 645
    names = ("trainer", "trainer_eager_checkpointed", "nano", "images")
    kernels = [row_of(loops, name).observed["attention_kernel"] for name in names]
    assert kernels == ["flash", "eager", "flash", None]


@pytest.mark.parametrize(
    ("name", "counted", "times"),
    [
        ("trainer", "llama", 1),
        ("trainer_eager_checkpointed", "llama", 1),
        ("lightning", "llama", 1),
        ("images", "image", 26 / 3),
        ("two_views", "image", 52 / 3),
        ("nano", "nano", 1),
        ("frozen", "frozen", 1),
        ("frozen_fp8", "frozen", 1),
        ("frozen_fp8_checkpointed", "frozen", 1),
        ("frozen_fp8_reentrant", "frozen_but_inputs", 1),
    ],
)
def test_flops_are_those_that_run_counts_without_padding_recomputation_or_frozen_weights(
    loops, name, counted, times
):
    assert row_of(loops, name).flops_per_step == round(loops["flops"][counted] * times)


@pytest.mark.parametrize("name", ["trl", "trl_padding_free", "trl_padding_free_rounded"])
def test_trls_flops_differ_only_by_its_loss(loops, name):
    """The loss computes its logits again in backward, which is 3.3% more."""
    assert row_of(loops, name).flops_per_step == pytest.approx(loops["flops"]["llama"], rel=0.034)


def test_a_trainers_checkpoint_counts_as_saving(loops):
    saving, plain = row_of(loops, "trainer_saving").watch, row_of(loops, "trainer").watch
    assert saving.saving_ms == pytest.approx(3 * saving.other_parts_ms["saving"]) and plain.saving_ms is None
    assert {"zero_grad", "logging"} <= set(plain.other_parts_ms)


def test_passes_that_differ_get_no_flops(loops):
    row = row_of(loops, "gan")
    assert row.flops_per_step is row.mfu is None and "different calls" in row.watch.why_no_flops


def test_counting_changes_no_weight_and_gives_way_to_the_scripts_profiler(loops):
    assert loops["nano"]["returned"] == loops["unwatched_nano"]
    assert loops["own_profiler"]["returned"] is True
    assert "profiler of its own" in row_of(loops, "own_profiler").watch.why_no_flops


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_counting_is_silent_and_leaves_cudas_tracing_off(device, capfd):
    """Once CUPTI has traced CUDA's calls, each launch stays slower."""
    matrix = torch.ones(4, 4, device=device)
    with operator_profiler() as profile:
        matrix @ matrix
    events = {event.name(): event.shapes() for event in profile.kineto_results.events()}
    assert events["aten::mm"] == [[4, 4], [4, 4]] and all(name.startswith("aten::") for name in events)
    assert capfd.readouterr().err == ""


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    loops = watched(tmp_path, "trainer", "images", "nano", environment={})
    trainer, images, nano = (row_of(loops, name) for name in ("trainer", "images", "nano"))
    print([row.watch for row in (trainer, images, nano)])
    assert (work(trainer), work(nano)) == (pytest.approx((8, 96, 0.4)), (12, 144, None))
    assert trainer.flops_per_step == pytest.approx(loops["flops"]["llama"], rel=0.01)
    assert images.flops_per_step == round(loops["flops"]["image"] * 26 / 3)
    assert nano.flops_per_step == loops["flops"]["nano"]
    assert nano.watch.copied_bytes == 4 * 2 * 3 * 12 * 8 and nano.watch.copy_ms > 0
    assert trainer.watch.copied_bytes >= 3 * 80 * 8  # it may have fetched a batch ahead
    assert any(line.startswith("trainer.py:") for line in trainer.watch.gpu_waits_ms)
    assert trainer.observed["attention_kernel"] in ("efficient", "cudnn", "flash")
