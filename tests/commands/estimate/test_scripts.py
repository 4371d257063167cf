"""Estimates of whole training scripts, each of which runs in a process of its own."""

import textwrap
from pathlib import Path

import pytest
import transformers
from helpers import ROOT, make_request, rendered

from stepbench.base.errors import UsageError

TRAIN = Path(__file__).with_name("train.py")
WHOLE_RUNS = ROOT / "benchmarks" / "scripts" / "whole_runs.py"
VOCABULARY, LONGEST = 4096, 512
slow = pytest.mark.slow


@pytest.fixture
def estimate_code(estimate, tmp_path, monkeypatch):
    """Estimate a script with the given source, and return its row."""
    monkeypatch.chdir(tmp_path)

    def run(source, **options):
        (tmp_path / "train.py").write_text(textwrap.dedent(source))
        return estimate("train.py", gpu="rtx-4090", **options).rows[0]

    return run


@slow
def test_the_peak_is_that_of_the_built_step_on_the_rare_longest_batch(estimate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("weights.pt").write_text("the user's own")
    results = estimate(f"{TRAIN} {{b}} workers+late", set={"b": 4}, gpu="rtx-4090", scan_time=4)
    (row,) = results.rows
    options = {"precision": "fp32", "optimizer": "adamw", "optimizer_impl": "fused", "gpu": "rtx-4090"}
    (built,) = estimate(f"{TRAIN}:build", batch=4, **options).rows
    assert row.memory.peak_bytes == pytest.approx(built.memory.peak_bytes, rel=0.001)
    for kind in ("parameters", "gradients", "optimizer_state"):
        assert row.memory.by_kind[kind] == pytest.approx(built.memory.by_kind[kind], rel=0.001)
    assert [(scan["examples"], scan["largest"]) for scan in row.observed["scans"]] == [
        (2001, {"": [4, LONGEST]})
    ]
    assert Path("weights.pt").read_text() == "the user's own"
    # Its evaluation comes at a step that is out of reach, so the row must not say that it fits.
    assert (row.fits, row.observed["stand_in_fits"], row.observed["evaluated"]) == (None, "yes", False)
    text = " ".join(rendered(results).split())
    assert "scanned all 2,001 examples" in text and "looks like evaluation, and was not reached" in text


@slow
def test_evaluation_at_the_end_of_an_epoch_counts_with_the_results_that_it_keeps(estimate):
    (row,) = estimate(f"{TRAIN} 4 evaluates+keeps", gpu="rtx-4090", gpu_memory="2GB", scan_time=4).rows
    logits, kept = 32 * LONGEST * VOCABULARY * 4, 2001 * 64 * VOCABULARY * 4
    assert row.memory.peak_phase == "evaluation" and row.fits in ("no", "marginal")
    assert kept < row.memory.peak_bytes < 2 * kept + 2 * logits


@slow
@pytest.mark.parametrize("run", ["trainer", "trl", "lightning"])
def test_a_framework_trains_on_the_simulated_gpu_and_evaluates_early(estimate, run):
    (row,) = estimate(f"{WHOLE_RUNS} {run} --tiny", gpu="rtx-4090").rows
    assert (row.status, row.fits) == ("ok", "yes"), (row.reason, row.observed.get("doubts"), row.log)
    assert {scan["use"] for scan in row.observed["scans"]} == {"training", "evaluation"}
    assert row.memory.by_phase["evaluation"] > row.memory.bytes_of("parameters", "optimizer_state")
    assert row.observed["simulated_updates"] < 8  # an epoch has at least as many
    assert row.memory.by_kind["optimizer_state"] == pytest.approx(8 * row.trainable_parameters, rel=0.01)


@slow
def test_pretrained_models_come_without_their_weights(estimate_code, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    row = estimate_code(
        """
        import safetensors.torch, timm, torch, torchvision, transformers

        sizes = {"hidden_size": 2048, "num_hidden_layers": 2, "num_attention_heads": 16, "vocab_size": 50000}
        config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True, dtype="bfloat16")
        config.save_pretrained("only-a-config")
        model = transformers.AutoModelForCausalLM.from_pretrained("only-a-config", device_map="auto").train()
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert (model.device.type, model.dtype) == ("cuda", torch.bfloat16)
        assert abs(torch.cuda.memory_allocated() - 2 * model.num_parameters()) < 10**4

        timm.create_model("resnet10t", pretrained=True)
        small = torchvision.models.squeezenet1_1(weights="DEFAULT").cuda()
        torch.save({"model": small.state_dict(), "data": torch.arange(5)}, "checkpoint.pt")
        saved = torch.load("checkpoint.pt", map_location="cuda")
        small.load_state_dict(saved["model"])
        assert saved["data"].is_cuda and saved["data"].tolist() == [0, 1, 2, 3, 4]
        safetensors.torch.save_file({"data": torch.arange(5)}, "data.safetensors")
        loaded = safetensors.torch.load_file("data.safetensors", device="cuda")["data"]
        assert loaded.is_cuda and loaded.sum() == 10

        optimizer = torch.optim.SGD(model.parameters())
        while True:
            ids = torch.randint(50000, (1, 16), device="cuda")
            model(ids, labels=ids).loss.backward()
            optimizer.step()
        """
    )
    assert (row.status, row.fits) == ("ok", "yes"), (row.reason, row.log)
    assert row.memory.by_kind["gradients"] == 2 * row.parameters


@slow
@pytest.mark.parametrize("set_to_none", [True, False])
def test_the_gradients_of_the_last_update_are_reserved_once(estimate_code, set_to_none):
    row = estimate_code(
        f"""
        import torch

        model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(16))).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        while True:
            model(torch.ones(8, 4096, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none={set_to_none})
        """
    )
    # Each weight, gradient and moment fills a segment. Adding to kept gradients takes one more.
    segments = 4 * 16 + (not set_to_none)
    assert 0 < row.memory.reserved_bytes - segments * 4 * 4096**2 < 80e6  # cuBLAS's workspaces
    assert row.memory.peak_bytes <= row.memory.reserved_bytes


LOOP = """
    import itertools, torch

    model = torch.nn.Linear(1000, 1000).to("{device}")
    optimizer = torch.optim.Adam(model.parameters())
    for step in itertools.count():
        if step % 10**6 == 0:
            with torch.no_grad():
                model.eval()(torch.empty(50000, 1000, device="{device}"))
        model(torch.ones({rows}, 1000, device="{device}")).sum().backward()
        optimizer.step()
"""


@slow
def test_a_loop_without_a_loader_that_evaluates_before_its_first_update(estimate_code):
    row = estimate_code(LOOP.format(device="cuda", rows="1 + step"))
    assert row.fits is None and "come from no DataLoader" in row.observed["doubts"][0]
    memory, input_and_output = row.memory, 2 * 50000 * 1000 * 4
    assert memory.peak_phase == "evaluation" and memory.at_peak["optimizer_state"] >= 8 * row.parameters
    assert memory.at_peak["temporaries"] > input_and_output


@slow
def test_a_check_of_shapes_does_not_stand_for_an_evaluation_in_another_folder(
    estimate, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for folder in ("scripts", "library"):
        (tmp_path / folder).mkdir()
    (tmp_path / "library" / "metrics.py").write_text("def score(model):\n    model.eval()\n")
    header = "import sys; sys.path.append('library'); import metrics"
    (tmp_path / "scripts" / "train.py").write_text(
        header + textwrap.dedent(LOOP.format(device="cuda", rows=1))
    )
    (row,) = estimate("scripts/train.py", gpu="rtx-4090", scan_time=1).rows
    assert row.fits is None and "metrics.py:2 looks like evaluation" in row.observed["doubts"][0]


STAGES = """
import torch
from torch.utils.data import DataLoader

def loader(count, rows, length):
    return DataLoader(torch.ones(count, length, 8), rows)

def loss_of(model, x):
    return model(x.cuda()).sum()

@torch.no_grad()
def evaluate(batches):
    model.eval()
    return [loss_of(model, x).item() for x in batches]

@torch.no_grad()
def average():
    return dict(zip(["weight", "bias"], enumerate_weights()))

def enumerate_weights():
    return model[1].parameters()

def train(batches, epochs, each_epoch=lambda epoch: None, each_step=lambda x: x):
    for epoch in range(epochs):
        each_epoch(epoch)
        model.train()
        for x in batches:
            loss_of(model, each_step(x)).backward()
            optimizer.step()
        average()

model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 16000)).cuda()
optimizer, training, held_out = torch.optim.SGD(model.parameters()), loader(40, 4, 64), loader(8, 4, 64)
"""
VALIDATES = "train(training, 2, lambda epoch: epoch and evaluate(held_out))"


@slow
@pytest.mark.parametrize(
    "source",
    [
        f"test = loader(4, 4, 2**17)\n{VALIDATES}\nevaluate(test)",
        f"{VALIDATES}\nevaluate(loader(8, 8, 2**16))",
        "train(training, 2)\nwith torch.no_grad():\n    loss_of(model, torch.ones(2**19, 8))",
        "train(training, 2)\ntrain([torch.ones(2**19, 8)] * 2, 1)",
    ],
    ids=["longer test", "later loader", "no_grad alone", "second stage"],
)
def test_what_follows_the_training_is_reached(estimate_code, source):
    row = estimate_code(STAGES + source, scan_time=8)
    assert row.fits == "no" and row.memory.peak_bytes > 2**19 * 16000 * 4, (row.reason, row.observed)


RAGGED = """
    import torch
    from torch.utils.data import DataLoader

    examples = [torch.ones(8 + at % 50, 8) for at in range(4 * 26)]
    loader = DataLoader(examples, 4, shuffle=True, collate_fn=torch.nn.utils.rnn.pad_sequence)
    model = torch.nn.Linear(8, 8).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    while True:
        for step, batch in enumerate(loader, 1):
            assert {condition}, "too short"
            model(batch.transpose(0, 1).cuda()).sum().backward()
            if step % 8 == 0 or step == len(loader):
                optimizer.step()
                optimizer.zero_grad()
"""


@slow
def test_typical_batches_past_the_end_of_an_epoch_do_not_lengthen_the_update(estimate_code):
    row = estimate_code(RAGGED.format(condition=True), scan_time=4)
    assert (row.observed["micro_batches"], row.samples_per_step) == (8, 8 * 4)


@slow
def test_a_failure_on_the_typical_batches_is_named(estimate_code):
    row = estimate_code(RAGGED.format(condition="len(batch) == 57"), scan_time=4)
    assert row.step_ms is None and "failed on its typical batches" in row.observed["untimed"]
    assert "too short" in row.observed["untimed"]


@slow
def test_more_scan_time_is_not_advised_if_the_sample_had_enough(estimate_code):
    row = estimate_code(f"{STAGES}evaluate(held_out)\ntrain(loader(16 * 12 + 1, 16, 8), 9**9)")
    (warning,) = row.warnings  # the short last batch is one in 13, and none of the four that are timed
    assert "from the mean one" in warning and "--scan-time" not in warning


FROZEN = "model[0].requires_grad_(False)\n"


@slow
@pytest.mark.parametrize(
    ("source", "doubt"),
    [
        (f"{FROZEN}model[0].bias.requires_grad = True\ntest = loader(8, 4, 32)\n{VALIDATES}", None),
        ("train(training, 9**9, lambda epoch: model[0].requires_grad_(epoch > 999))", "may unfreeze"),
        (
            f"{FROZEN}def thaw(epoch):\n    if epoch > 999:\n        model[0].weight.requires_grad = True\n"
            "train(training, 9**9, thaw)",
            "may unfreeze",
        ),
        ("train(training, 2, each_step=lambda x: x[:, :8])", "resizes the loader's 4×64×8 to 4×8×8"),
        ("for n in range(64, 9**9):\n    train(loader(40, 4, n), 9**9)", "a training loader in each round"),
        (
            "kept = []\ntrain(training, 2, each_step=lambda x: kept.append(x.cuda().repeat(20, 1, 1)) or x)",
            "keeps",
        ),
    ],
    ids=["none", "in each epoch", "at some epoch", "curriculum", "stages", "growth"],
)
def test_a_script_that_may_need_more_later_gets_no_yes(estimate_code, source, doubt):
    row = estimate_code(f"{STAGES}evaluate(held_out)\n{source}", scan_time=2)
    doubts = row.observed.get("doubts", [])
    assert (row.fits, len(doubts)) == (("yes", 0) if doubt is None else (None, 1)), (row.reason, doubts)
    assert doubt is None or doubt in doubts[0]


@pytest.mark.parametrize(
    ("source", "options", "status", "cause"),
    [
        ("raise KeyError('no such column')", {}, "error", "no such column"),
        ("input('epochs? ')", {}, "error", "asks for input"),
        ("print('done')", {}, "error", "never stepped an optimizer"),
        ("import time; time.sleep(600)", {"timeout": 1}, "timeout", "before its first update"),
        pytest.param(LOOP.format(device="cpu", rows=1), {}, "error", "trains on the CPU", marks=slow),
    ],
)
def test_a_script_without_an_estimate_gives_a_row_with_the_cause(
    estimate_code, source, options, status, cause
):
    row = estimate_code(source, **options)
    assert (row.status, row.fits) == (status, None) and cause in row.reason


@pytest.mark.parametrize("option", [{"max_batch": True}, {"min_gpus": True}, {"batch": 8}])
def test_an_option_that_the_script_decides_is_refused_with_the_key_form(option):
    with pytest.raises(UsageError, match=r"--batch \{b\w*\}\" --set"):
        make_request([str(TRAIN)], {"gpu": "l4", **option}, "estimate")


QLORA = """
    import gc, peft, torch, transformers
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    load = AutoModelForCausalLM.from_pretrained
    try:
        load("whole", quantization_config=BitsAndBytesConfig(load_in_8bit=True))
    except Exception as error:
        assert "LLM.int8() cannot be estimated" in str(error), error
    else:
        raise AssertionError("an 8-bit model was loaded")

    options = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": "bfloat16"}
    nf4 = BitsAndBytesConfig(load_in_4bit=True, **{f"bnb_4bit_{key}": options[key] for key in options})
    config = transformers.AutoConfig.from_pretrained("whole")
    config.quantization_config = nf4
    config.save_pretrained("packed")
    packed = load("packed")
    size = torch.cuda.memory_allocated()
    model = load("whole", quantization_config=nf4, device_map="auto")
    assert abs(torch.cuda.memory_allocated() - 2 * size) < 10**4
    assert packed.model.layers[0].mlp.up_proj.weight.quant_state.absmax.is_cuda
    del packed
    gc.collect()

    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"])).train()
    model.save_pretrained("adapter")
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    ids = torch.randint(1000, (4, 512), device="cuda")
    while True:
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@slow
def test_from_pretrained_in_4_bits_takes_what_quantize_nf4_does(estimate_code, estimate, tmp_path):
    pytest.importorskip("bitsandbytes")
    sizes = {"hidden_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 8, "vocab_size": 1000}
    transformers.LlamaConfig(**sizes, dtype="bfloat16", use_cache=False).save_pretrained(tmp_path / "whole")
    row = estimate_code(QLORA)
    assert (row.status, row.fits) == ("ok", "yes"), (row.reason, row.observed.get("doubts"), row.log)
    options = {"batch": 4, "seq": 512, "quantize": "nf4", "train": "lora:16", "gpu": "rtx-4090"}
    (built,) = estimate(str(tmp_path / "whole"), precision="bf16-true", **options).rows
    assert row.parameters == built.parameters
    assert row.memory.by_kind["parameters"] == pytest.approx(built.memory.by_kind["parameters"], rel=0.001)
    assert row.memory.peak_bytes == pytest.approx(built.memory.peak_bytes, rel=0.01)
