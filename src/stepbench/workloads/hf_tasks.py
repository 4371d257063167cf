"""The head and the inputs of a transformers model, by its task."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from stepbench.core.errors import UsageError
from stepbench.core.results import Variant

_IGNORED_LABEL = -100
_FEWEST_TOKENS = 2  # a causal loss needs one token to predict from and one to predict

_OWN_FUNCTION = """Describe it in a function, and run that as file.py:build:

    def build(batch, seq):
        model = ...
        inputs = {"input_ids": ..., "labels": ...}
        return model, inputs, lambda model, inputs: model(**inputs).loss"""

Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Task:
    auto_class: str
    class_names: dict[str, Any]  # by model type
    shape: tuple[str, ...]  # the shape axes that apply
    make_batch: Callable[[Any, Variant, torch.Generator], Batch]

    @property
    def loader(self) -> Any:
        return getattr(transformers, self.auto_class)

    def offers(self, config: Any) -> set[str]:
        names = self.class_names.get(config.model_type, ())
        own = (getattr(config, "auto_map", None) or {}).get(self.auto_class)
        return {*([names] if isinstance(names, str) else names), *([own.rpartition(".")[2]] if own else [])}


def real_lengths(batch: int, seq: int, padding: float) -> list[int]:
    """Evenly spread lengths that leave the given share of the batch as padding."""
    total = round(batch * seq * (1 - padding))
    if total < batch * _FEWEST_TOKENS:
        raise UsageError(
            f"--padding {padding:g} leaves fewer than {_FEWEST_TOKENS} of {seq} tokens a sample."
        )
    mean = total / batch
    reach = min(seq - mean, mean - _FEWEST_TOKENS) if batch > 1 else 0
    lengths = [int(mean + reach * (1 - 2 * index / max(batch - 1, 1))) for index in range(batch)]
    short = [index for index, length in enumerate(lengths) if length < seq]
    for index in short[: total - sum(lengths)]:
        lengths[index] += 1
    return lengths


def _text_batch(config: Any, variant: Variant, generator: torch.Generator) -> Batch:
    size = (variant["batch"], variant["seq"])
    ids = torch.randint(config.get_text_config().vocab_size, size, generator=generator)
    if variant["padding"] is None:
        return {"input_ids": ids, "labels": ids}
    real = torch.arange(size[1]) < torch.tensor(real_lengths(*size, variant["padding"]))[:, None]
    return {"input_ids": ids, "attention_mask": real.long(), "labels": ids.masked_fill(~real, _IGNORED_LABEL)}


def _image_batch(config: Any, variant: Variant, generator: torch.Generator) -> Batch:
    batch, side = variant["batch"], variant["image_size"]
    return {
        "pixel_values": torch.randn(
            batch, getattr(config, "num_channels", 3), side, side, generator=generator
        ),
        "labels": torch.randint(config.num_labels, (batch,), generator=generator),
    }


_TEXT = ("batch", "seq", "padding")
CAUSAL = Task("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, _TEXT, _text_batch)
# Masked first: BERT has a causal head too, and is not trained with it.
_TASKS = (
    Task("AutoModelForMaskedLM", modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, _TEXT, _text_batch),
    CAUSAL,
    Task(
        "AutoModelForImageClassification",
        modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        ("batch", "image_size"),
        _image_batch,
    ),
)


def find_task(name: str, config: Any) -> Task:
    """The task of the head that the config names, or the usual one for a config without a head."""
    named = set(getattr(config, "architectures", None) or ())
    for task in _TASKS:
        if named & task.offers(config):
            return task
    has_other_head = any("For" in name and not name.endswith("ForPreTraining") for name in named)
    if not has_other_head and not getattr(config, "is_encoder_decoder", False):
        for task in _TASKS:
            if task.offers(config):
                return task
    what = ", ".join(sorted(named)) or config.model_type
    raise UsageError(
        f"stepbench makes inputs for causal and masked language models and for image classifiers, "
        f"and {name} is a {what}. {_OWN_FUNCTION}"
    )
