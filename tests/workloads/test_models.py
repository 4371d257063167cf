import pytest
import torch
import transformers
from helpers import TINY, config_file, user, verdicts
from hypothesis import assume, given
from hypothesis import strategies as st

import stepbench
from stepbench import UsageError
from stepbench.introspection.structure import enter_train_mode
from stepbench.spec.model_spec import parse_model
from stepbench.workloads.hf import config as hf_config
from stepbench.workloads.hf import text


def test_set_reaches_aliases_and_derived_fields():
    assert hf_config.load(parse_model("gpt2"), {"num_hidden_layers": 3}, False).n_layer == 3
    assert hf_config.load(parse_model("mini-llama"), {"hidden_size": 256}, False).head_dim == 64


@given(st.integers(1, 40), st.integers(2, 300), st.floats(0, 0.95))
def test_padding_is_the_share_that_was_asked_for(batch, seq, share):
    total = round(batch * seq * (1 - share))
    assume(total >= 2 * batch)
    lengths = text.real_lengths(batch, seq, share)
    assert sum(lengths) == total and 2 <= min(lengths) <= max(lengths) <= seq


def test_a_config_file_is_built_in_the_rows_precision_not_its_own(run, tmp_path):
    path = config_file(
        tmp_path, model_type="qwen2", vocab_size=99, num_key_value_heads=1, torch_dtype="bfloat16"
    )
    full, half = run(path, batch=1, seq=8, precision="fp32,bf16-true").rows
    assert full.observed["model_class"] == "Qwen2ForCausalLM"
    assert full.memory.by_kind["parameters"] == 4 * full.parameters == 2 * half.memory.by_kind["parameters"]


def test_a_functions_16_bit_weights_stay_so_unless_precision_says_otherwise(run, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import peft, torch\n"
        "def build():\n"
        "    base = torch.nn.Sequential(*(torch.nn.Linear(64, 64, False) for _ in range(2))).bfloat16()\n"
        "    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=['0']))\n"
        "    return model, torch.randn(8, 64).bfloat16(), lambda model, x: model(x).float().square().mean()\n"
    )
    name, frozen, adapters = f"{tmp_path}/mine.py:build", 2 * 64 * 64, 2 * 2 * 64
    own = run(name, optimizer_impl="loop,foreach")
    assert verdicts(own) == ["match"] * 2 and own.rows[0].fingerprint.compute_roundoff == 2**-8
    assert own.rows[0].variant["precision"] == "bf16-true"
    assert own.rows[0].memory.by_kind["parameters"] == 2 * frozen + 4 * adapters
    for precision, width in (("bf16-true", 2), ("fp32", 4)):
        model, *_ = stepbench.build(name, precision=precision, device="cpu")
        assert sum(weight.nbytes for weight in model.parameters()) == width * frozen + 4 * adapters


def test_an_image_classifier_takes_image_size(run, tmp_path):
    path = config_file(tmp_path, model_type="vit", patch_size=8)
    small, large = run(path, image_size="16,32").rows
    assert (small.variant["seq"], small.tokens_per_s, small.samples_per_step) == (None, None, 4)
    assert large.flops_per_step > 3 * small.flops_per_step


def test_positions_that_start_after_the_padding_index(run, tmp_path):
    path = config_file(tmp_path, model_type="roberta", max_position_embeddings=34, vocab_size=99)
    assert run(path).rows[0].variant["seq"] == 32
    with pytest.raises(UsageError, match="beyond the 32 positions"):
        run(path, seq=33)


@pytest.mark.slow
def test_pretrained_weights_are_loaded_and_trained_in_train_mode(run, tmp_path):
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, vocab_size=99)
    )
    torch.nn.init.normal_(model.transformer.wte.weight, std=5)
    model.save_pretrained(tmp_path)
    options = {"seq": 16, "checkpointing": "off,on"}
    loaded, random = run(tmp_path, weights="pretrained", **options), run(tmp_path, **options)
    assert loaded.rows[0].fingerprint.loss > 10 * random.rows[0].fingerprint.loss
    assert verdicts(loaded) == ["match"] * 2
    assert loaded.rows[1].versus_baseline.memory_saved > 0.1  # nothing in eval mode


def test_a_hub_id_needs_only_its_config(run):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("distilbert/distilgpt2", "config.json", etag_timeout=10)
    except Exception as error:
        pytest.skip(f"the Hub cannot be reached: {error}")
    (row,) = run("distilbert/distilgpt2", batch=1, seq=8, set=["n_layer=1", "vocab_size=100"]).rows
    assert row.parameters == 100 * 768 + 1024 * 768 + 12 * 768**2 + 15 * 768


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "no model_type"),
        ({"model_type": "lama"}, "Did you mean 'llama'"),
        ({"model_type": "theirs", "auto_map": {"AutoConfig": "code.Config"}}, "--trust-remote-code"),
        ({"model_type": "bert", "architectures": ["BertForMultipleChoice"]}, "def build"),
    ],
)
def test_a_config_that_cannot_be_used_says_why(run, tmp_path, fields, message):
    with pytest.raises(UsageError, match=message):
        run(config_file(tmp_path, **fields))


def test_a_models_own_code_runs_when_trusted(run, tmp_path):
    (tmp_path / "theirs.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class TheirConfig(LlamaConfig):\n    model_type = 'theirs'\n"
        "class TheirModel(LlamaForCausalLM):\n    config_class = TheirConfig\n"
    )
    auto_map = {"AutoConfig": "theirs.TheirConfig", "AutoModelForCausalLM": "theirs.TheirModel"}
    config_file(tmp_path, model_type="theirs", auto_map=auto_map, vocab_size=99)
    (row,) = run(tmp_path, seq=8, trust_remote_code=True).rows
    assert row.observed.get("model_class") == "TheirModel", row.reason


def test_a_function_gets_the_arguments_it_names_and_any_batch_is_cast(run):
    (row,) = run(user("nested"), batch=3, precision="bf16-true").rows
    assert (row.status, row.samples_per_step, row.memory.by_kind["parameters"]) == ("ok", 3, 2 * 20)


def test_a_function_in_a_module_brings_its_optimizer_unless_flags_replace_it(run):
    (theirs,) = run("user_models:with_optimizer").rows
    assert (theirs.variant["optimizer_impl"], theirs.variant["optimizer_arg"]["lr"]) == ("loop", 1e-4)
    (ours,) = run("user_models:with_optimizer", optimizer="sgd").rows
    assert ours.variant["optimizer"] == "sgd" and "replace the model's own" in ours.warnings[0]


def test_train_mode_reaches_a_wrapped_pretrained_model_but_not_parts_frozen_on_purpose():
    def loaded():
        return transformers.BertModel(transformers.BertConfig(**TINY, vocab_size=9)).eval()

    model = torch.nn.Sequential(loaded(), loaded().requires_grad_(False), torch.nn.BatchNorm1d(2).eval())
    assert enter_train_mode(model)
    assert [part.training for part in model] == [True, False, False]


def test_a_model_without_attention_has_no_kernel(run, tmp_path):
    path = config_file(tmp_path, model_type="resnet", depths=[1], hidden_sizes=[8], embedding_size=8)
    (row,) = run(path, image_size=16).rows
    assert (row.status, row.variant["attention"], row.observed["attention_kernel"]) == ("ok", None, None)
