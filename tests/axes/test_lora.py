import peft
import pytest
import torch
import transformers
from helpers import TINY, config_file, rendered

from stepbench.axes import train

MIXTURE = {
    "moe_intermediate_size": 16,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "num_key_value_heads": 2,
    "vocab_size": 100,
}


def adapted(model, value):
    return train.observations(train.apply(model, value), value)


def test_a_family_without_a_default_gets_query_and_value_and_the_table_says_so(estimate, tmp_path):
    path = config_file(tmp_path, model_type="qwen3_moe", architectures=["Qwen3MoeForCausalLM"], **MIXTURE)
    results = estimate(path, batch=1, seq=8, precision="bf16-true", train="lora:8")
    assert results.rows[0].trainable_parameters == 2 * 2 * 8 * (32 + 32)
    assert "LoRA adapts q_proj, v_proj in model.layers." in rendered(results)


@pytest.mark.slow
def test_the_frozen_base_keeps_the_type_of_its_config(estimate, tmp_path):
    path = config_file(tmp_path, model_type="llama", vocab_size=100, torch_dtype="bfloat16")

    def precisions(**options):
        return [row.variant["precision"] for row in estimate(path, batch=1, seq=8, **options).rows]

    assert precisions(train="all,lora:2") == ["bf16-mixed", "bf16-true"]
    assert precisions(train="lora:2", gpu="t4") == ["fp16-true"]
    assert precisions(train="lora:2", precision="bf16-mixed") == ["bf16-mixed"]


@pytest.mark.parametrize(
    ("preset", "precision", "width"),
    [("llama-3-8b", "bf16-true", 2), ("llama-2-7b", "fp16-true", 2), ("gpt2", "bf16-mixed", 4)],
)
def test_a_presets_frozen_base_has_the_dtype_of_its_published_config(estimate, preset, precision, width):
    (row,) = estimate(preset, batch=1, seq=8, train="lora:8", set={"num_hidden_layers": 1}).rows
    frozen = row.parameters - row.trainable_parameters
    assert row.variant["precision"] == precision
    assert row.memory.by_kind["parameters"] == width * frozen + 4 * row.trainable_parameters


def test_the_vision_tower_is_left_alone():
    config = transformers.Idefics3Config(
        text_config={**TINY, "model_type": "llama", "vocab_size": 100, "pad_token_id": 0}, vision_config=TINY
    )
    found = adapted(transformers.Idefics3ForConditionalGeneration(config), "lora:2")
    assert (found["lora_targets"], found["lora_within"]) == (
        ["q_proj", "v_proj"],
        ["model.text_model.layers"],
    )


def test_experts_are_named_by_their_parameters():
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**TINY, **MIXTURE))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    targets = train.observations(model, "lora:2")["lora_targets"]
    assert {"experts.down_proj", "experts.gate_up_proj"} <= set(targets) and "base_layer" not in targets


def test_a_model_without_attention_is_said_to_have_every_linear_layer_adapted(estimate):
    results = estimate("timm:resnet18", batch=2, image_size=32, train="lora:2")
    assert "LoRA adapts every linear layer (fc)." in rendered(results)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    assert not adapted(model, "lora:2:0")["lora_all_linear"]


def test_mamba_is_adapted_without_the_layer_that_peft_refuses():
    model = transformers.MambaForCausalLM(
        transformers.MambaConfig(vocab_size=64, hidden_size=16, num_hidden_layers=1)
    )
    assert adapted(model, "lora:2")["lora_targets"] == ["dt_proj", "in_proj", "x_proj"]
