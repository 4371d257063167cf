"""--lengths and --packing."""

import json
import runpy
import sys

import numpy as np
import pytest
import torch
from helpers import config_file, make_request, rendered, user, verdicts
from transformers import DataCollatorWithFlattening

import stepbench
from stepbench.axes import AXES
from stepbench.axes.lengths import population
from stepbench.base.length_list import read_lengths
from stepbench.commands.diff.pairs import pair_rows
from stepbench.meters.flops import FlopCounter
from stepbench.worker.measure import timing
from stepbench.worker.steps.step import Step
from stepbench.workloads.stream import CYCLE, Stream

RAGGED = {"lengths": "lognormal:12", "seq": 48, "batch": 3}
SMALL = {
    "vocab_size": 64,
    "max_position_embeddings": 64,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}


def lengths_file(folder, text):
    (path := folder / "lengths.txt").write_bytes(text.encode())
    return path


def model_file(folder, model_type, cls, **fields):
    return config_file(folder, model_type=model_type, architectures=[cls], **SMALL, **fields)


@pytest.mark.parametrize(
    "text",
    [
        "12\n300\n7\n",
        "\ufeff# tokens\r\n 12  # the first\r\n\r\n300\r\n7",
        "12, 300, 7,\n",
        "12 300  7",
        "[12, 300, 7]",
        "[ 12 300\n   7]",
        json.dumps({"lengths": [12, 300, 7]}, indent=1),
        "1.200000000000000000e+01\n3.000000000000000000e+02\n7.000000000000000000e+00\n",
        "length\n12.0\n300.0\n7.0\n",
        ",0\n0,12\n1,300\n2,7\n",
        "My data\nid;Num Tokens;score\n1;12;0,5\n2;300;0,25\n3;7;1\n",
        'text,seq_len\n"a; 1, b\n2 # c",12\nd,300\ne,7\n',
        "id\tlength\n1\t12\n2\t300\n3\t7\n",
    ],
)
def test_lengths_are_read_as_people_save_them(tmp_path, text):
    assert read_lengths(lengths_file(tmp_path, text)) == [12, 300, 7]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("length\n", "has no lengths"),
        ("12\n0\n", "line 2: 0 is out of range"),
        ("12\n7.5\n", "line 2: '7.5' is not a whole number"),
        ("12\n1.024\n", "line 2: '1.024' is not a whole number"),
        ("12x\n13\n", "line 1: '12x'"),
        ("12\n1,500\n", "line 2 has 2 values.*thousands"),
        ("length\n12\n1,500\n", "line 3 does not have the columns"),
        ("1,024", "thousands separator"),
        ("0,12\n1,300\n", "no header names"),
        ("input_len,output_len\n1,2\n3,4\n", "just one column"),
        ("length,count\n12,100\n13,50\n", "histogram"),
        ("id,length\n1,12\n2,13\nTotal,25\n", "line 4 sums up"),
        ("[[1, 2], [3]]", "not one flat list"),
        ("[12, 300", "cut short"),
        ("[\n12,\nnull\n]", "line 3: 'null'"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(tmp_path, text, message):
    with pytest.raises(stepbench.UsageError, match=message):
        make_request(["gpt2"], {"lengths": lengths_file(tmp_path, text)})


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("mini-llama", {"lengths": "lognormal"}, "give the median"),
        ("mini-llama", {"lengths": "lognormal:1"}, "at least 2"),
        ("mini-llama", {"lengths": "lognormal:200:150"}, "sigma 150"),
        ("mini-llama", {"lengths": "normal:200"}, "neither lognormal:MEDIAN nor"),
        ("mini-llama", {"lengths": [12, 30]}, "neither lognormal:MEDIAN nor"),
        ("mini-llama", {**RAGGED, "padding": 0.2}, "leave out --padding"),
        ("mini-llama", {"packing": "off,on"}, "it needs --lengths"),
        ("mini-clip", RAGGED, "text alone"),
        (user("linear"), RAGGED, "makes its own batch"),
    ],
)
def test_a_bad_request_names_its_cause(run, model, options, message):
    with pytest.raises(stepbench.UsageError, match=message):
        run(model, **options)


def test_a_value_is_the_same_however_it_is_written(tmp_path):
    parse = AXES["lengths"].parse
    assert parse("LogNormal:2e2") == parse("lognormal:200:0.7") == "lognormal:200"
    assert np.median(population("lognormal:200:1.1")) == 200
    first = parse(lengths_file(tmp_path, "3\n4\n"))
    assert parse(first) == parse(lengths_file(tmp_path, "[4, 3]")) == first
    assert parse(lengths_file(tmp_path, "3\n5\n")) != first
    with pytest.raises(stepbench.UsageError, match="has changed"):  # as in a worker, between two rounds
        population(first)


def stream_of(batch, seed=0, rank=0):
    variant = {"lengths": "lognormal:200", "seq": 1024, "batch": batch}
    return Stream(variant, seed, rank, lambda seed, lengths: lengths, None)


@pytest.mark.parametrize("batch", [1, 4, 32])
@pytest.mark.parametrize("seed", range(3))
def test_the_cycle_stands_for_a_long_training_and_the_largest_batch_bounds_it(batch, seed):
    stream = stream_of(batch, seed)
    training = np.random.default_rng(0).lognormal(np.log(200), 0.7, (20_000, batch)).clip(2, 1024)
    assert stream.mean_tokens == pytest.approx(training.sum(1).mean(), rel=0.05)
    assert stream.observations()["padding"] == pytest.approx(
        1 - training.mean() / training.max(1).mean(), abs=0.02
    )
    assert max(stream.largest) == 1024 and sum(stream.largest) >= max(map(sum, stream.batches))
    other = stream_of(batch, seed, rank=1)
    assert other.batches != stream.batches and sorted(other.batches) == sorted(stream.batches)
    assert other.batches[other.typical] == stream.batches[stream.typical]


def test_batches_are_those_of_transformers_collators():
    padded, packed = (
        stepbench.build("mini-llama", **RAGGED, packing=on, stream=True)[1] for on in (False, True)
    )
    assert len(padded) == CYCLE
    for batch, row in zip(padded, packed, strict=True):
        real = batch["attention_mask"].bool()
        assert real[:, -1].any() and torch.equal(batch["labels"] == -100, ~real)
        examples = [{"input_ids": ids[mask]} for ids, mask in zip(batch["input_ids"], real, strict=True)]
        torch.testing.assert_close(row, DataCollatorWithFlattening()(examples), rtol=0, atol=0)


@pytest.mark.slow
def test_packed_and_padded_rows_do_the_same_work_and_count_only_real_tokens(run):
    results = run("mini-llama", **RAGGED, packing="off,on", accumulate=2, steps=CYCLE + 1)
    padded, packed = results.rows
    assert verdicts(results) == ["match", "match"] and packed.check.gradients.reference == padded.id

    model, batches, loss_fn, _ = stepbench.build("mini-llama", **RAGGED, stream=True)
    lengths = [int(length) for batch in batches for length in batch["attention_mask"].sum(1)]
    with FlopCounter() as counter:
        for length in lengths:
            loss_fn(model, dict.fromkeys(("input_ids", "labels"), torch.full((1, length), 5))).backward()
    for row in results.rows:
        assert row.tokens_per_step == round(2 * sum(lengths) / CYCLE) and row.samples_per_step == 6
        assert row.flops_per_step == pytest.approx(2 * counter.flops / CYCLE, rel=1e-6)
        assert (len(row.processes[0].step_ms), row.processes[0].updates) == (2, 2 * CYCLE)
    share = 1 - sum(lengths) / sum(batch["input_ids"].numel() for batch in batches)
    assert (padded.observed["padding"], packed.observed["padding"]) == (pytest.approx(share), 0)
    assert f"{share:.0%}" in rendered(results) and "the largest batch, of" in rendered(results)

    (full,) = run("mini-llama", batch=3, seq=48, padding=0.3, accumulate=2).rows
    assert padded.observed["largest_batch"] == [3, 48]
    assert padded.memory.peak_bytes == pytest.approx(full.memory.peak_bytes, rel=0.01)


def test_warm_up_lasts_until_every_batch_is_ready_and_timing_covers_whole_cycles():
    seen = []

    class NeedsThreeCalls(Step):
        def __call__(self, mark):
            seen.append(self.batch)

        def is_ready(self):  # the cycle's last batch is ready at once
            return seen[-1] is stream.batches[-1] or seen.count(seen[-1]) >= 3

    stream, model = stream_of(4), torch.nn.Identity()
    step = NeedsThreeCalls(model, model, stream.batches[0], None, torch.device("cpu"), "all", stream=stream)
    timed = timing.time_step(step, 0, 10, None, own_process=False)
    assert seen == [stream.largest, *stream.batches] * 3 + stream.batches * 2
    assert len(timed.process.step_ms) == 2 and step.batch is stream.batches[0]


@pytest.mark.parametrize(
    ("model_type", "cls", "options", "cause"),
    [
        ("llama", "LlamaForSequenceClassification", {}, "one prediction for each row"),
        ("llama", "LlamaForCausalLM", {"set": {"use_cache": True}}, "key-value cache"),
        (
            "distilbert",
            "DistilBertForMaskedLM",
            {"precision": "bf16-true"},
            "ignores where position_ids restart",
        ),
        ("mamba", "MambaForCausalLM", {}, "conv1d runs along the row"),
    ],
)
def test_packing_that_is_not_exact_is_unsupported(run, estimate, tmp_path, model_type, cls, options, cause):
    for command in (run, estimate):
        (row,) = command(model_file(tmp_path, model_type, cls), **RAGGED, packing=True, **options).rows
        assert row.status == "unsupported" and cause in row.reason


def test_a_model_with_other_positions_or_two_stacks_is_not_packed(tmp_path):
    roberta = model_file(tmp_path, "roberta", "RobertaForCausalLM", is_decoder=True)
    for model, cause in ((roberta, "positions from 0"), ("mini-t5", "encoder-decoder")):
        with pytest.raises(stepbench.UnsupportedError, match=cause):
            stepbench.build(model, **RAGGED, packing=True)


def test_a_task_that_does_not_shift_its_labels_keeps_them_all(run, tmp_path):
    model = model_file(tmp_path, "llama", "LlamaForTokenClassification")
    assert verdicts(run(model, **RAGGED, packing="off,on")) == ["match", "match"]


@pytest.mark.slow
def test_other_tasks_train_on_ragged_batches_but_a_traced_graph_cannot(run, tmp_path):
    classifier = model_file(tmp_path, "bert", "BertForSequenceClassification")
    rows = run("mini-t5", classifier, **RAGGED, compile="off,fx").rows
    assert [row.status for row in rows] == ["ok", "unsupported"] * 2
    assert rows[0].tokens_per_step == rows[2].tokens_per_step and "one shape" in rows[1].reason
    assert not any("FLOPs" in warning for row in rows for warning in row.warnings)


@pytest.mark.slow
def test_an_estimate_is_for_the_largest_batch(estimate, tmp_path):
    rare = lengths_file(tmp_path, "10\n" * 100_000 + "100\n")
    results = estimate("mini-llama", lengths=rare, packing="off,on", batch=16, gpu="l4")
    (padded, packed), (full,) = (
        results.rows,
        estimate("mini-llama", batch=16, seq=100, padding=0.3, gpu="l4").rows,
    )
    assert (padded.observed["largest_batch"], packed.observed["largest_batch"]) == ([16, 100], [1, 250])
    assert packed.memory.peak_bytes < padded.memory.peak_bytes == full.memory.peak_bytes
    assert padded.tokens_per_step == packed.tokens_per_step == 160
    assert "largest batch" in rendered(results) and "no values to check" in packed.warnings[0]


def test_a_changed_file_is_neither_resumed_nor_paired(run, tmp_path):
    options = {"lengths": lengths_file(tmp_path, "5\n9\n"), "phases": "no-grad"}
    old = run("mini-llama", **options, out=tmp_path / "r.json")
    assert run("mini-llama", **options, out=tmp_path / "r.json", resume=True).rows == old.rows
    lengths_file(tmp_path, "5\n10\n")
    with pytest.raises(stepbench.UsageError, match=r"lengths\.txt have changed"):
        run("mini-llama", **options, out=tmp_path / "r.json", resume=True)
    assert not any(pair.old and pair.new for pair in pair_rows(old, run("mini-llama", **options)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mode", "kernels", "captures"), [("cudagraph", "off", True), ("step", "liger", False)]
)
def test_only_a_row_with_a_graph_for_each_shape_is_warned_of_captures(run, mode, kernels, captures):
    options = {"device": "cuda", "lengths": "lognormal:10", "set": {"num_hidden_layers": 1}}
    (row,) = run("mini-llama", compile=mode, kernels=kernels, **options).rows
    assert row.status == "ok", row.reason
    assert ("graph" in row.observed["techniques"]) == captures
    assert any("costs a capture" in warning for warning in row.warnings) == captures


def test_a_profile_describes_a_typical_batch(run):
    results = run("mini-llama", command="profile", rounds=None, **RAGGED)
    assert results.rows[0].profile.kernels and "% padding" in rendered(results)


@pytest.mark.slow
def test_ranks_match_a_single_process_whether_packed_or_not(run):
    results = run("mini-llama", **RAGGED, packing="off,on", parallel="ddp", world_size=2)
    assert verdicts(results) == ["match", "match"]
    assert results.rows[0].tokens_per_step == results.rows[1].tokens_per_step


@pytest.mark.slow
def test_tune_tries_packing_and_its_script_trains_on_the_stream(run, tmp_path, monkeypatch, capsys):
    pinned = {"compile": "off", "attention": "sdpa", "optimizer_impl": "fused", "checkpointing": "off"}
    options = {"lengths": lengths_file(tmp_path, "4\n" * 9 + "60\n"), "warmup": None, "steps": None, **pinned}
    assert run("mini-llama", command="tune", dry_run=True, **options).tuning.space == {
        "packing": ["off", "on"]
    }
    results = run("mini-llama", command="tune", packing=True, emit=tmp_path / "train.py", **options)
    assert "packing=on" in results.tuning.not_in_trainer
    monkeypatch.setattr(sys, "argv", ["train.py", "3"])
    script = runpy.run_path(str(tmp_path / "train.py"))
    assert script["steps"] == len(script["batches"]) == CYCLE and "position_ids" in script["batches"][0]
    assert "ms a step" in capsys.readouterr().out
