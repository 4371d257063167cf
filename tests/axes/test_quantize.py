"""--quantize nf4, with bitsandbytes' CPU backend."""

import sys

import peft
import pytest
import torch
import transformers
from bitsandbytes.nn import Linear4bit
from helpers import TINY, config_file, make_study, rendered, variant
from recipe_rows import checked_rows
from torch import nn

import stepbench
from stepbench.axes.phases import OPTIMIZER_ALONE
from stepbench.base.errors import UnsupportedError, UsageError
from stepbench.report.labels import Labels
from stepbench.report.precision_notes import approximation_notes, recipe_notes
from stepbench.results.row import Row
from stepbench.spec.model_spec import parse_model
from stepbench.spec.settings import Settings
from stepbench.study.progress import Listener
from stepbench.worker.steps.assemble import assemble
from stepbench.workloads import nf4
from stepbench.workloads.adopt import adopt
from stepbench.workloads.deferred_weights import DeferredWeights

LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 128}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
SMALL = {"batch": 2, "seq": 16}


def built(model, **options):
    return stepbench.build(model, **{"device": "cpu", **SMALL, **options})


def layers(model):
    return {name: part for name, part in model.named_modules() if type(part) is Linear4bit}


def as_users_load(folder, **fields):
    config = transformers.BitsAndBytesConfig(
        **{**NF4, "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": torch.bfloat16, **fields}
    )
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.bfloat16, device_map={"": "cpu"}
    ).train()


def assert_same_state(ours, theirs):
    own, other = ours.state_dict(), theirs.state_dict()
    assert own.keys() == other.keys() and layers(theirs)
    assert [name for name in own if not torch.equal(own[name], other[name])] == []


@pytest.mark.parametrize("preset", ["mini-llama", "mini-gpt2"])
def test_random_weights_are_those_that_from_pretrained_makes_of_the_unquantized_rows(tmp_path, preset):
    built(preset, precision="bf16-true")[0].save_pretrained(tmp_path)
    model, batch, loss_fn, _ = built(preset, precision="bf16-true", quantize="nf4")
    assert any(isinstance(part, peft.tuners.lora.bnb.Linear4bit) for part in model.modules())
    loss_fn(model, batch).backward()
    assert all(param.grad is not None for param in model.parameters() if param.requires_grad)
    assert_same_state(model.unload(), as_users_load(tmp_path))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_deferred_weights_take_no_memory_and_have_an_ordinary_builds_values(device):
    def make():
        torch.manual_seed(0)
        with torch.device(device):
            model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
            nn.init.normal_(model[0].weight)
            model[1].weight.data.mul_(2)
            nn.init.trunc_normal_(model[2].weight)
            return model, torch.rand(3)

    plain, next_sample = make()
    with DeferredWeights(torch.device(device)) as deferred:
        model, sample = make()
        assert [model[at].weight.untyped_storage().nbytes() for at in (0, 3)] == [0, 0]
        deferred.restore(model)
    assert torch.equal(sample, next_sample)
    assert all(map(torch.equal, model.parameters(), plain.parameters()))


def test_only_one_layer_is_in_16_bits_at_a_time(monkeypatch):
    held, convert, quantize = [], nf4.convert, nf4.in_4_bits

    def watched(model, config, device):
        def counting(*args):
            linears = [part for part in model.model.modules() if type(part) is nn.Linear]
            held.append(sum(part.weight.untyped_storage().nbytes() for part in linears))
            return quantize(*args)

        monkeypatch.setattr(nf4, "in_4_bits", counting)
        convert(model, config, device)

    monkeypatch.setattr(nf4, "convert", watched)
    built("mini-llama", quantize="nf4", precision="bf16-true")
    assert held == [0] * 14


def test_a_classifiers_head_stays_whole_though_it_has_a_bias(tmp_path):
    transformers.BertModel(transformers.BertConfig(**TINY, vocab_size=128)).save_pretrained(tmp_path)
    for weights in ("random", "pretrained"):
        head = {"architectures": "BertForSequenceClassification"}
        model, batch, loss_fn, _ = built(tmp_path, quantize="nf4", weights=weights, set=head)
        assert len(layers(model)) == 13 and type(model.classifier) is nn.Linear
        assert loss_fn(model, batch).isfinite()


def test_a_configs_own_fields_are_honoured(tmp_path):
    fields = {
        "bnb_4bit_compute_dtype": "float16",
        "bnb_4bit_quant_storage": "bfloat16",
        "llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"],
    }
    config_file(tmp_path, **LLAMA, quantization_config=NF4 | fields)
    found = layers(built(tmp_path)[0])
    assert len(found) == 11 and not any("layers.1.mlp" in name for name in found)
    assert {
        (layer.compute_dtype, layer.weight.dtype, layer.weight.quant_state.nested) for layer in found.values()
    } == {(torch.float16, torch.bfloat16, False)}
    assert not layers(built(tmp_path, quantize="off")[0])
    with pytest.raises(UnsupportedError, match="4-bit weights cannot be trained"):
        built(tmp_path, train="all")


def test_an_invalid_config_is_named(tmp_path):
    config_file(tmp_path, **LLAMA, quantization_config=NF4 | {"bnb_4bit_compute_dtype": "bf16"})
    with pytest.raises(UsageError, match=r"quantization_config is invalid: .*bf16"):
        built(tmp_path)


def test_weights_that_are_packed_in_floats_are_never_cast():
    options = {"device": "cpu", "batch": 1, "precision": "fp32"}
    packed = {"quantization_config": NF4 | {"bnb_4bit_quant_storage": "bfloat16"}}
    model, batch, loss_fn, _ = stepbench.build("mini-dit", set=packed, **options)
    assert {layer.weight.dtype for layer in layers(model).values()} == {torch.bfloat16}
    with pytest.raises(UnsupportedError, match="destroys them"):
        adopt(model, batch, loss_fn, variant(precision="fp16-true"), torch.device("cpu"))


def test_pretrained_weights_load_whether_or_not_they_are_stored_in_4_bits(tmp_path):
    plain, packed, adapter = (tmp_path / name for name in ("plain", "packed", "adapter"))
    config = transformers.LlamaConfig(**TINY, vocab_size=128)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(plain)
    theirs = as_users_load(plain)
    theirs.save_pretrained(packed)
    peft.get_peft_model(as_users_load(plain), peft.LoraConfig(r=4)).save_pretrained(adapter)
    theirs.config.save_pretrained(adapter)  # says nf4, though the base that the adapter names is in 16 bits

    for folder, options in ((plain, {"quantize": "nf4"}), (packed, {}), (adapter, {})):
        model = built(folder, weights="pretrained", **options)[0]
        assert model.peft_config["default"].r == (4 if folder == adapter else 16)
        assert_same_state(model.unload(), theirs)
    with pytest.raises(UnsupportedError, match="stored quantized"):
        built(packed, weights="pretrained", quantize="off")
    with pytest.raises(UnsupportedError, match="stored with bnb_4bit_use_double_quant=True"):
        built(packed, weights="pretrained", set={"quantization_config": NF4})


@pytest.mark.parametrize(("axis", "value"), [("precision", "fp8"), ("compile", "fx"), ("parallel", "fsdp")])
def test_what_nf4_cannot_go_with_is_unsupported(run, axis, value):
    (row,) = run("mini-llama", quantize="nf4", **{axis: value}).rows
    assert row.status == "unsupported" and row.reason.startswith(f"--{axis}: ")


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_qlora_is_measured_against_lora_and_checked_strictly_against_itself(device):
    changes = [{"quantize": "nf4"}, {"quantize": "nf4", "checkpointing": "on"}, {}]
    rows = checked_rows("mini-llama", device, changes, train="lora:4", precision="bf16-true")
    qlora, checkpointed, lora = rows
    assert [row.check.verdict for row in rows] == ["approximate", "approximate", "skipped"]
    assert {(row.parameters, row.flops_per_step) for row in rows} == {(lora.parameters, lora.flops_per_step)}
    found = qlora.check.approximation
    assert found.reference == lora.id and 0.05 < found.gradients < 0.4 and found.loss < 0.01
    assert found.update is None  # on generated gradients, it would seem exact
    assert checkpointed.check.gradients.reference == qlora.id


@pytest.mark.slow
def test_tune_takes_nf4_when_it_is_listed_and_gives_its_error(run):
    pinned = {"compile": "off", "attention": "sdpa", "checkpointing": "off", "optimizer_impl": "fused"}
    results = run(
        "mini-llama", command="tune", quantize=["off", "nf4"], objective="memory", **pinned, **SMALL
    )
    lora, qlora = results.rows
    assert results.best.id == qlora.id and lora.variant["train"] == "lora:16"
    # 4 bits for each weight, and 8 for each block of 64.
    weights = 2 * (2 * 128 * 128 + 2 * 128 * 64 + 3 * 128 * 352)
    saved = lora.memory.by_kind["parameters"] - qlora.memory.by_kind["parameters"]
    assert saved == pytest.approx(weights * (4 - 0.5 - 1 / 64), rel=0.02)
    text = " ".join(rendered(results).split())
    assert "it changes the numbers (the error is" in text and "14 of 15 linear layers are in NF4" in text
    assert "gradients, with random weights)" in text and "--weights pretrained measures" in text


def test_a_function_that_quantizes_its_own_model_is_labelled_so(tmp_path):
    (tmp_path / "own.py").write_text(
        "import bitsandbytes, torch\n"
        "def build():\n"
        "    packed = bitsandbytes.nn.Linear4bit(64, 64, quant_type='fp4').to('cpu')\n"
        "    model = torch.nn.Sequential(packed, torch.nn.Linear(64, 2))\n"
        "    return model, torch.ones(2, 64), lambda model, x: model(x).sum()\n"
    )
    chosen = variant(precision="fp32", optimizer=None)
    made = assemble(parse_model(f"{tmp_path}/own.py:build"), chosen, Settings(), torch.device("cpu"))
    assert list(recipe_notes(made.row("1", "own"))) == [
        "the function has quantized its model itself, in fp4."
    ]


@pytest.mark.slow
def test_a_dry_run_marks_the_rows_whose_library_is_missing(launcher, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    study = make_study(["mini-llama"], {"quantize": "off,nf4", "dry_run": True}, "run", Listener())
    study.run(launcher)
    lora, qlora = study.planned_rows
    assert lora.reason is None and qlora.status == "unsupported"
    assert qlora.reason == "--quantize nf4 needs bitsandbytes: pip install bitsandbytes."


def test_optim_does_not_say_that_nf4_changes_its_numbers():
    rows = [
        Row(id=phases, model="model", variant=variant(quantize="nf4", phases=phases))
        for phases in ("step", OPTIMIZER_ALONE)
    ]
    assert [len(list(approximation_notes(row, Labels(rows)))) for row in rows] == [1, 0]


@pytest.mark.parametrize("is_random", [True, False])
def test_the_error_of_loaded_weights_takes_an_unquantized_checkpoint_to_measure(is_random):
    row = Row(id="1", model="model", variant=variant(quantize="nf4"), observed={"random_weights": is_random})
    (note,) = approximation_notes(row, Labels([row]))
    assert "--quantize off,nf4" in note and ("unquantized checkpoint" in note) != is_random
