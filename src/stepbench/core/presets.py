"""Models that are built with no network."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Preset:
    architecture: str
    model_type: str
    parameters: int
    batch: int
    seq: int
    hub_id: str | None = None  # where --weights pretrained finds its weights
    config: dict[str, Any] = field(default_factory=dict)  # what differs from transformers' defaults


_MINI = {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "vocab_size": 1024,
}
_MINI_GPT2 = {**_MINI, "bos_token_id": 1, "eos_token_id": 2}
_MINI_LLAMA = {**_MINI, "intermediate_size": 352, "num_key_value_heads": 2}
_MINI_BERT = {**_MINI, "intermediate_size": 512}
_LLAMA_2 = {"max_position_embeddings": 4096}

PRESETS = {
    "gpt2": Preset("GPT2LMHeadModel", "gpt2", 124_439_808, 24, 512, "openai-community/gpt2"),
    "bert-base": Preset("BertForMaskedLM", "bert", 109_514_298, 32, 512, "google-bert/bert-base-uncased"),
    "llama-2-7b": Preset(
        "LlamaForCausalLM", "llama", 6_738_415_616, 1, 512, "meta-llama/Llama-2-7b-hf", _LLAMA_2
    ),
    "mini-gpt2": Preset("GPT2LMHeadModel", "gpt2", 658_944, 4, 128, config=_MINI_GPT2),
    "mini-llama": Preset("LlamaForCausalLM", "llama", 631_424, 4, 128, config=_MINI_LLAMA),
    "mini-bert": Preset("BertForMaskedLM", "bert", 676_992, 4, 128, config=_MINI_BERT),
}
