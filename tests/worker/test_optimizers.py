"""`--optimizer muon` and `adamw-8bit`, and a function's several optimizers."""

import runpy
import sys
from fnmatch import fnmatchcase

import pytest
import torch
from helpers import ROOT, TINY, rendered, variant
from optimizer_models import Classifier, muon_and_adamw
from torch import nn
from training import build, points, squares

import stepbench
from stepbench.axes import train
from stepbench.axes.optimizer import params_of
from stepbench.commands.tune.emit.script import training_script
from stepbench.introspection.parameter_roles import hidden_matrices, name_patterns
from stepbench.introspection.structure import repeated_blocks
from stepbench.report.optimizer_notes import optimizer_notes
from stepbench.runtime.combined_optimizer import parts_of
from stepbench.spec.model_spec import parse_model
from stepbench.spec.settings import Settings
from stepbench.worker.steps.assemble import assemble
from stepbench.workloads import nf4

MODELS = ROOT / "tests" / "optimizer_models.py"
SMALL = {"batch": 2, "seq": 8, "precision": "fp32", "attention": "sdpa"}
MUON_ARGS = {"lr": 0.01, "adamw.lr": 0.001, "ns_steps": 1}  # bf16 matmuls are slow on some CPUs
MUON = {"optimizer": "muon", "optimizer_arg": MUON_ARGS, "optimizer_impl": "loop"}
EIGHT_BIT = {"optimizer": "adamw-8bit", "optimizer_arg": {"lr": 0.01}, "optimizer_impl": "loop"}


def assembled(model, **values):
    return assemble(parse_model(model), variant(**values), Settings(device="cpu"), torch.device("cpu"))


def hidden_names(model):
    hidden = hidden_matrices(model)
    return [name for name, param in model.named_parameters() if param in hidden and param.requires_grad]


@pytest.mark.parametrize(
    ("name", "adapt", "modules"),
    [
        ("llama", "all", "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"),
        ("gpt2", "all", "c_attn c_proj c_fc"),
        ("t5", "all", "q k v o wi wo"),  # a block also holds an embedding, of relative positions
        ("llama", "lora:2:q_proj+lm_head", "q_proj"),
    ],
)
def test_muon_gets_the_matrices_of_the_blocks(name, adapt, modules):
    names = hidden_names(train.apply(build(name, "cpu"), adapt))
    assert {name.partition(".lora_")[0].removesuffix(".weight").split(".")[-1] for name in names} == {
        *modules.split()
    }


def test_without_blocks_muon_gets_all_linear_layers_but_the_last_and_no_tied_one():
    layers = [nn.Embedding(4, 4), nn.Conv1d(4, 4, 1), nn.LayerNorm((4, 4)), nn.GRU(4, 4)]
    model = nn.Sequential(*layers, *(nn.Linear(4, 4) for _ in range(3)))
    model[4].weight = model[0].weight
    assert hidden_names(model) == ["3.weight_ih_l0", "3.weight_hh_l0", "5.weight"]


@pytest.mark.parametrize("quantized", [False, True])
def test_adapters_and_4_bits_do_not_make_a_layer_a_block(quantized):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
    if quantized:
        nf4.convert(model, nf4.settings("fp32"), torch.device("cpu"))
    assert not repeated_blocks(model)
    names = hidden_names(train.apply(model, "lora:2"))
    assert [name.split(".")[2] for name in names] == ["0", "0", "1", "1"]


def test_patterns_select_exactly_the_given_parameters():
    names = {torch.ones(1): name for name in ("0.weight", "1.weight", "2.weight", "a.0.w[0]", "a.1.w[0]")}
    chosen = [param for param, name in names.items() if name != "2.weight"]
    patterns = name_patterns(chosen, names)
    assert len(patterns) == 3
    assert [name for name in names.values() if not any(fnmatchcase(name, p) for p in patterns)] == [
        "2.weight"
    ]


def test_numbered_modules_are_named_once_for_all_blocks():
    row = assembled(f"{MODELS}:listed_early", precision="fp32", optimizer=None).row("1", "model")
    assert next(optimizer_notes(row)).endswith("3 tensors: blocks.*.0.") and not row.warnings


def test_trained_parameters_in_no_optimizer_give_a_warning():
    assembly = assembled(f"{MODELS}:listed_early", precision="fp32", optimizer=None, train="lora:2")
    assert assembly.observed["lora_targets"] == ["0"]
    assert "no optimizer has 6 of the 6 trained tensors" in assembly.warnings[-1]


@pytest.mark.slow
def test_a_grid_of_optimizers_says_where_each_parameter_and_argument_went(run):
    args = {"momentum": 0.8, "betas": (0.8, 0.9), "ns_steps": 1, "weight_decay": 0.05, "adamw.lr": 2e-5}
    results = run("mini-llama", optimizer="adamw,adamw-8bit,muon", optimizer_arg=args, **SMALL)
    adamw, eight_bit, muon = results.rows
    assert [row.status for row in results.rows] == ["ok"] * 3 and not any(
        r.failed_check for r in results.rows
    )
    first, second = muon.observed["optimizer_parts"]
    assert first["call"]["keywords"] == {"lr": 1e-5, "momentum": 0.8, "ns_steps": 1, "weight_decay": 0.05}
    assert second["call"]["keywords"] == {
        "lr": 2e-5,
        "betas": [0.8, 0.9],
        "weight_decay": 0.05,
        "fused": True,
    }
    assert first["parameters"] + second["parameters"] == muon.trainable_parameters
    assert eight_bit.variant["optimizer_arg"] == adamw.variant["optimizer_arg"]
    assert eight_bit.check.verdict == "approximate" and 0 < eight_bit.check.approximation.update < 0.05
    assert muon.memory.by_kind["optimizer_state"] == pytest.approx(
        4 * first["parameters"] + 8 * second["parameters"], abs=100
    )
    shown = " ".join(rendered(results).split())
    assert "Muon updates" in shown and "q_proj" in shown and "32 bits for embed_tokens" in shown


def test_8_bit_state_is_counted_and_embeddings_keep_32_bits():
    step = assembled("mini-llama", **SMALL, **EIGHT_BIT).step
    step()
    table = step.model.get_input_embeddings().weight
    sizes = [(param.numel(), param is table or param.numel() < 4096) for param in step.trainable]
    # Two moments. In 8 bits, each has an fp32 scale for every 256 elements, and all share two tables.
    expected = sum(8 * size if in_fp32 else 2 * size + 8 * -(-size // 256) for size, in_fp32 in sizes) + 2048
    assert step.optimizer_bytes() == expected and not all(in_fp32 for _, in_fp32 in sizes)
    assert (
        "all state in 32 bits" in assembled(f"{MODELS}:several", precision="fp32", **EIGHT_BIT).warnings[-1]
    )


@pytest.mark.parametrize(
    ("model", "values"),
    [
        ("mini-gpt2", {**SMALL, **MUON, "precision": "fp16-mixed", "clip": 0.1}),
        ("mini-llama", {**SMALL, **MUON, "train": "lora:2"}),
        ("mini-llama", {**SMALL, **EIGHT_BIT}),
        (f"{MODELS}:several", {"precision": "fp32", "compile": "cudagraph"}),
    ],
    ids=["muon", "muon alone", "8-bit", "own"],
)
def test_an_emitted_script_trains_as_the_row_does(model, values, tmp_path, monkeypatch):
    monkeypatch.setattr("bitsandbytes.optim.GlobalOptimManager._instance", None)  # the script fills it
    assembly = assembled(model, **values)
    for _ in range(4):
        assembly.step()
    row = assembly.row("id", model)
    row.observed |= assembly.step.observations()
    (script := tmp_path / "train.py").write_text(
        training_script(row, parse_model(model), Settings(device="cpu"))
    )
    monkeypatch.setattr(sys, "argv", [str(script), "1"])
    trained = runpy.run_path(str(script))["model"]
    torch.testing.assert_close(trained.state_dict(), assembly.step.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["list", "tuple", "two lists", "no schedulers", "dicts", None])
def test_a_function_may_bring_several_optimizers_in_any_form_of_lightnings(form):
    name, options = (f"{MODELS}:several", {"form": form}) if form else (f"{MODELS}:factories", {})
    assembly = assembled(name, precision="fp32", set=options)
    assert (
        assembly.variant["optimizer"] == "muon+adamw" and assembly.variant["optimizer_arg"]["muon.lr"] == 0.02
    )
    assert assembly.observed["optimizer_parts"][0]["names"] == ["0.weight", "2.weight"]
    assembly.step()
    assert all(len(part.state) == len(params_of(part)) for part in parts_of(assembly.step.optimizer))


@pytest.mark.parametrize("form", ["dict", "one with its scheduler"])
def test_one_optimizer_in_a_form_of_lightnings_is_that_optimizer(form):
    assert type(stepbench.build(f"{MODELS}:several", set={"form": form}, device="cpu")[3]) is torch.optim.Muon


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ("none", "NoneType"),
        ("empty", "no optimizer"),
        ("flat", "a list with StepLR"),
        ("shared", "2 .* and 3"),
    ],
)
def test_what_cannot_be_stepped_is_named(form, message):
    with pytest.raises(stepbench.UsageError, match=message):
        assembled(f"{MODELS}:several", precision="fp32", set={"form": form})


def test_measure_restores_each_optimizer_and_trace_step_refuses_several():
    def training(measured):
        torch.manual_seed(0)
        model = Classifier("list")
        optimizers = muon_and_adamw(model)
        for seed in range(2):
            if measured:
                row = stepbench.measure(
                    model, points(9, "cpu"), optimizers, loss_fn=squares, warmup=1, steps=2
                )
                assert row.variant["optimizer"] == "muon+adamw" and row.memory.by_kind["optimizer_state"]
            squares(model, points(seed, "cpu")).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict(), [optimizer.state_dict()["state"] for optimizer in optimizers]

    torch.testing.assert_close(training(measured=True), training(measured=False), rtol=0, atol=0)
    model = Classifier("list")
    with pytest.raises(stepbench.UnsupportedError, match="several, Muon and AdamW"):
        stepbench.trace_step(model, muon_and_adamw(model), points(0, "cpu"), loss_fn=squares)


@pytest.mark.slow
def test_sharded_muon_rounds_differently_and_still_matches(run):
    options = {
        "optimizer": "muon,adamw-8bit",
        "parallel": "fsdp",
        "world_size": 2,
        "set": {**TINY, "num_hidden_layers": 1},
    }
    muon, eight_bit = run("mini-llama", **options, **SMALL).rows
    assert muon.check.verdict == "match" and muon.check.update.error > 0.005
    assert eight_bit.status == "unsupported" and "FSDP2" in eight_bit.reason


@pytest.mark.slow
def test_a_profile_does_not_take_muons_matmuls_for_memory_traffic(run):
    options = {"optimizer": "muon", "optimizer_arg": {"ns_steps": 30}, "set": TINY, **SMALL}
    (row,) = run("mini-llama", command="profile", rounds=None, **options).rows
    assert row.optimizer_ms.median > row.step_ms.median / 2
    assert {found.rule for found in row.profile.diagnoses}.isdisjoint(
        {"bandwidth-bound", "unfused optimizer"}
    )


@pytest.mark.gpu
def test_both_on_a_gpu(run):
    options = {"batch": 2, "seq": 64, "precision": "bf16-mixed", "device": "cuda"}
    rows = run("mini-llama", optimizer="adamw-8bit,muon", compile="off,cudagraph", **options).rows
    assert [(row.status, row.failed_check) for row in rows] == [("ok", False)] * 4
    assert all(row.observed["cuda_graphs"] for row in rows if row.variant["compile"] == "cudagraph")
