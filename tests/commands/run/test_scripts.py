"""A training script as the MODEL of `run`, `tune` and `diff`."""

import shlex

import pytest
import torch
from helpers import make_request, rendered
from protecting import contents

import stepbench
from stepbench import UsageError
from stepbench.base import script_command
from stepbench.commands.diff.diff import Limits, diff
from stepbench.compat import patch_points
from stepbench.report.labels import command_of
from stepbench.report.sharing import shareable
from stepbench.results.consistency import problems
from stepbench.script.prefetch import empty_queues
from stepbench.script.timeline.work import InputReader, Work
from stepbench.spec.watch_protocol import StepReport
from stepbench.study.script.trial import _in_whole_rounds, _without_rare_saves

# It updates by hand, since torch.optim's first step imports for several seconds.
TRAIN = """
import sys, time, torch
batch, note = int(sys.argv[1]), sys.argv[2:]
assert note in ([], ["a b; $(touch hacked) '"], ["1e-4"]), note
assert batch < 100, "too large"
model = torch.nn.Linear(4, 2)
data = torch.utils.data.TensorDataset(torch.ones(4000, 4))
for step, (x,) in enumerate(torch.utils.data.DataLoader(data, batch)):
    model(x).sum().backward()
    with torch.no_grad():
        for param in model.parameters():
            param -= 0.01 * param.grad
    model.zero_grad()
    time.sleep(0.03)
    if step == 6:
        torch.save(model.state_dict(), "last.pt")
        time.sleep(1)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    (folder / "train.py").write_text(TRAIN)
    (folder / "last.pt").write_text("the user's")
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.slow
def test_settings_are_compared_by_throughput_and_can_be_resumed(project, tmp_path):
    before, out = contents(project), tmp_path / "r.json"
    options = {
        "set": {"b": [2, 16], "n": "a b; $(touch hacked) '"},
        "steps": 8,
        "out": out,
        "progress": False,
    }
    first = stepbench.run("train.py {b} {n}", rounds=1, **options)
    results = stepbench.run("train.py {b} {n}", rounds=2, resume=True, **options)
    small, large = results.rows
    assert contents(project) == before and list(problems(results)) == []
    assert small.processes[0] == first.rows[0].processes[0] and len(large.processes) == 2
    assert (small.samples_per_step, large.samples_per_step) == (2, 16)
    assert large.versus_baseline.speedup == pytest.approx(large.samples_per_s / small.samples_per_s)
    assert all(len(process.step_ms) == 7 for process in small.processes)  # one step saved
    assert "b=16" in rendered(results) and small.memory.process_bytes
    assert shlex.split(command_of(large)) == ["python", "train.py", "16", "a b; $(touch hacked) '"]

    old, new = (results.model_copy(update={"rows": [row]}) for row in (small, large))
    (gain,), (loss,) = (diff(*sides, Limits()).findings for sides in ((old, new), (new, old)))
    assert (gain.pair.work_ratio, loss.pair.work_ratio) == (8, 1 / 8)
    assert gain.time.ratio < 0.5 and loss.time.ratio > 2 and not gain.regressions


@pytest.mark.slow
def test_each_way_to_fail_gives_a_row_with_the_cause(project):
    scripts = {
        "raises.py": ("raise ValueError('no data')", "error", "ValueError: no data"),
        "exits.py": ("raise SystemExit('no GPU')", "error", "status 1. Output: no GPU"),
        "asks.py": ("input('sure?')", "error", "asks for input"),
        "idle.py": ("print('nothing')", "error", "never stepped an optimizer"),
        "model.py": ("def build(): pass", "error", "as in file.py:build"),
        "full.py": ("raise MemoryError", "oom", "out of memory"),
        "killed.py": ("import os; os.kill(os.getpid(), 9)", "crashed", "SIGKILL"),
        "hangs.py": ("import time; time.sleep(99)", "timeout", "before its first step"),
    }
    for name, (text, *_) in scripts.items():
        (project / name).write_text(text)
    rows = stepbench.run(*scripts, timeout=4, progress=False).rows
    for row, (_, status, cause) in zip(rows, scripts.values(), strict=True):
        assert row.status == status and cause in row.reason, row.reason


@pytest.mark.slow
def test_tune_finds_the_best_value_past_a_failing_one_and_prints_its_command(project):
    values = {"b": [400, 2, 32], "n": "1e-4"}
    results = stepbench.tune("train.py {b} {n}", set=values, compile="off", steps=3, rounds=1, progress=False)
    assert [row.status for row in results.rows] == ["error", "ok", "ok"]
    assert results.best.variant["set"]["b"] == 32 and "python train.py 32 1e-4" in rendered(results)


@pytest.mark.slow
def test_a_boosted_row_has_the_check_and_counts_the_same_work(project, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    (project / "hf.py").write_text(
        "import torch, transformers\n"
        "sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)\n"
        "model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))\n"
        "optimizer, mask = torch.optim.SGD(model.parameters(), 0.1), torch.ones(4, 8).tril(3).long()\n"
        "for _ in range(99):\n"
        "    ids = torch.randint(32, (4, 8))\n"
        "    labels = ids.masked_fill(mask == 0, -100)\n"
        "    model(input_ids=ids, attention_mask=mask, labels=labels, use_cache=False).loss.backward()\n"
        "    optimizer.step()\n"
        "    optimizer.zero_grad()\n"
    )
    plain, boosted = stepbench.run("hf.py", compile=["off", "step"], rounds=1, steps=3, progress=False).rows
    assert boosted.check.verdict == "match" and "unpad" in boosted.observed["techniques"], boosted.reason
    assert plain.tokens_per_step == boosted.tokens_per_step == 22 and boosted.versus_baseline.speedup
    assert plain.forward_ms and not boosted.forward_ms
    assert command_of(boosted) == "stepbench boost hf.py"


@pytest.mark.parametrize(
    ("command", "models", "options", "message"),
    [
        ("run", ["train.py"], {"batch": 8}, r'--batch is for the script.*"train.py --batch \{batch\}"'),
        ("run", ["train.py"], {"seed": 1}, "--seed is for the script"),
        ("run", ["train.py"], {"compile": "default"}, "off and step"),
        ("run", ["train.py {b}"], {}, r"\{b\} has no value"),
        ("run", ["train.py --hf_token {t}"], {"set": "t=abcdefgh12345"}, "stands for a secret"),
        ("run", ["train.py 'open"], {}, "no closing quotation"),
        ("run", ["train.py", "gpt2"], {}, "separate commands"),
        ("run", ["python train.py"], {}, "without python"),
        ("graph", ["train.py"], {}, "takes no training script"),
        ("tune", ["train.py"], {"emit": "loop.py"}, "winning command"),
        ("tune", ["train.py"], {"global_batch": 8}, "its own batch"),
    ],
)
def test_what_cannot_apply_to_a_script_is_refused_with_the_remedy(project, command, models, options, message):
    with pytest.raises(UsageError, match=message):
        make_request(models, options, command)


@pytest.mark.parametrize("typed", ["1e-4", "007", "0.10", "true", "8", "0.5", "{b}", "a b"])
def test_a_value_reaches_the_script_as_it_was_typed(project, typed):
    (values,) = make_request(["train.py --x={v} {{v}}"], {"set": f"v={typed}"}).values("set")
    assert script_command.filled(["--x={v}", "{{v}}"], values) == [f"--x={typed}", "{v}"]


def test_a_config_files_values_reach_the_script_as_they_were_typed(project):
    (project / "c.yaml").write_text("model: train.py {v}\nset:\n  v: [no, true, 1.10, 16, {a: true}]\n")
    given = [
        script_command.filled(["{v}"], v)[0] for v in make_request([], {"config": "c.yaml"}).values("set")
    ]
    assert given == ["no", "true", "1.10", "16", '{"a": true}']


@pytest.mark.slow
def test_a_shared_report_has_no_folder_from_a_scripts_path_or_arguments(project):
    (project / "fails.py").write_text("raise SystemExit('private words')")
    results = stepbench.run(f"{project}/fails.py --data=/home/someone/data/x.bin", progress=False)
    text = shareable(results).model_dump_json()
    assert not any(word in text for word in ("someone", project.parent.name[:8], "private words")), text


@pytest.mark.slow
def test_rounds_of_different_code_are_never_pooled(project, tmp_path):
    (project / "train.py").write_text(f"import sys, parts\nsys.argv.pop()\n{TRAIN}")
    options = {"steps": 3, "out": tmp_path / "r.json", "resume": True, "progress": False}

    def resumed(name, text, rounds):
        (project / name).write_text(text)
        return stepbench.run("train.py 2 --config=c.yaml", rounds=rounds, **options).rows[0]

    (project / "parts.py").write_text("WIDTH = 1")
    first = resumed("c.yaml", "width: 1", rounds=1)
    assert resumed("c.yaml", "width: 2", rounds=1).processes != first.processes
    assert "edited between rounds" in resumed("parts.py", "WIDTH = 22", rounds=2).reason


@pytest.mark.parametrize(
    ("rows", "tokens"),
    [
        ([[5, 6, 0, 0, 0, 0], [5, 6, 7, 8, 9, 0], [5, 6, 7, 8, 9, 9]], 13),
        ([[3, 3, 3, 3, 5, 6], [3, 5, 6, 7, 8, 9]], 7),
        ([[5, 6, 7, 7, 7, 8], [1, 1, 1, 1, 1, 1]], 12),
    ],
)
def test_padding_is_no_work_whatever_its_mask_is_called(rows, tokens):
    ids, work = torch.tensor(rows), Work()
    work.add_call(InputReader().read(torch.nn.Embedding(10, 2), [ids], {"src_key_padding_mask": ids == 0}))
    assert (work.tokens, work.rows) == (tokens, len(rows))


@pytest.mark.parametrize(("saving", "kept"), [({1}, 5), ({0, 2, 4}, 7), ({6}, 6)])
def test_saving_counts_only_if_it_is_part_of_the_usual_step(saving, kept):
    step = StepReport("measured", [], 0, 0, 0, False, 0, 0)
    messages = [("step", step._replace(saving_ms=float(at in saving))) for at in range(7)]
    assert [content[0] for _, content in _without_rare_saves(messages, 6)].count("measured") == kept


@pytest.mark.parametrize(
    ("steps", "workers", "kept", "warns"), [(7, 3, 6, False), (3, 2, 3, True), (5, 8, 5, True)]
)
def test_evening_out_the_workers_leaves_enough_steps(steps, workers, kept, warns):
    times = [100.0] + [1.0] * (steps - 1)
    messages = [("step", StepReport("measured", [ms], 0, 0, 0, False, 0, 0)) for ms in times]
    found = _in_whole_rounds([("workers", workers), *messages], steps)
    assert [content[0] for topic, content in found if topic == "step"].count("measured") == kept
    assert any(topic == "warning" for topic, _ in found) == warns


PREFETCHES = """
import time, torch

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 21

    def __getitem__(self, index):
        return time.sleep(0.3) or torch.ones(4)

model, loader = torch.nn.Linear(4, 2), torch.utils.data.DataLoader(Slow(), num_workers=3, prefetch_factor=3)
for step, x in enumerate(loader):
    model(x).sum().backward()
    with torch.no_grad():
        model.weight -= 0.01 * model.weight.grad
    time.sleep(1.5 * (step == 0))
"""


@pytest.mark.slow
def test_batches_that_were_queued_during_the_warmup_do_not_hide_a_slow_loader(project):
    (project / "prefetches.py").write_text(PREFETCHES)
    (row,) = stepbench.run("prefetches.py", rounds=1, steps=7, progress=False).rows
    assert row.watch.steps == 6  # two batches from each worker
    assert row.samples_per_s < 15  # the workers give 10, and the queue hundreds


@pytest.mark.parametrize("length", [3, 12])
def test_an_epoch_keeps_all_its_batches_when_the_queue_is_emptied(monkeypatch, length):
    monkeypatch.setattr(*patch_points.NEXT_BATCH, getattr(*patch_points.NEXT_BATCH))
    empty_queues(lambda *_: None, lambda: 1)
    given = [int(batch) for batch in torch.utils.data.DataLoader(range(length), num_workers=2)]
    assert given == [*range(4, length), *range(min(4, length))]


ATTENDS = """
import sys, time, torch
from torch.nn import attention, functional

class Model(torch.nn.Linear):
    def forward(self, x):
        with attention.sdpa_kernel(attention.SDPBackend.CUDNN_ATTENTION):
            return functional.scaled_dot_product_attention(*[super().forward(x)] * 3)

model = Model(64, 64, device="cuda", dtype=torch.bfloat16)
optimizer = torch.optim.SGD(model.parameters())
for step in range(99):
    x = torch.ones(2, 2, 64 + step * int(sys.argv[1]), 64, device="cuda", dtype=torch.bfloat16)
    model(x).sum().backward()
    time.sleep(0.05)
    optimizer.step()
"""


@pytest.mark.gpu
def test_cudnns_plans_for_new_shapes_are_no_part_of_a_scripts_step(project):
    (project / "attends.py").write_text(ATTENDS)
    fixed, ragged = stepbench.run("attends.py {g}", set={"g": [0, 1]}, rounds=1, steps=8, progress=False).rows
    assert not any("plans" in warning for warning in fixed.warnings)
    assert any("in which cuDNN built attention plans" in warning for warning in ragged.warnings)
    assert 45 < ragged.step_ms.median < 2 * fixed.step_ms.median  # a step's two plans take over 100 ms
