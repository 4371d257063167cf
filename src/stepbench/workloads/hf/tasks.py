"""The head of a transformers model and the maker of its inputs, by its task."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from stepbench.core.errors import UsageError
from stepbench.core.results import Variant
from stepbench.workloads.hf import multimodal, text
from stepbench.workloads.workload import OWN_FUNCTION


@dataclass(frozen=True)
class Task:
    name: str
    head: str  # as in AutoModelFor<head>
    mapping: str  # as in MODEL_FOR_<mapping>_MAPPING_NAMES
    shape: tuple[str, ...]  # the shape axes that apply
    make_batch: Callable[[Any, Variant, torch.Generator], text.Batch]
    pretraining: bool = False  # what a config that names no head is trained with
    suits: Callable[[Any], bool] = lambda config: True

    @property
    def loader(self) -> Any:
        return getattr(transformers, f"AutoModelFor{self.head}")

    @property
    def class_names(self) -> dict[str, Any]:
        """By model type."""
        names: dict[str, Any] = getattr(modeling_auto, f"MODEL_FOR_{self.mapping}_MAPPING_NAMES")
        return names

    def offers(self, config: Any) -> list[str]:
        if not self.suits(config):
            return []
        names = self.class_names.get(config.model_type, ())
        own = (getattr(config, "auto_map", None) or {}).get(f"AutoModelFor{self.head}")
        return [*([own.rpartition(".")[2]] if own else []), *([names] if isinstance(names, str) else names)]


_TEXT, _IMAGE, _SOUND = ("batch", "seq", "padding"), ("batch", "image_size"), ("batch", "audio_seconds")

VISION_LANGUAGE = Task(
    "vision-language",
    "ImageTextToText",
    "IMAGE_TEXT_TO_TEXT",
    (*_TEXT, "image_size"),
    multimodal.vision_language,
    pretraining=True,
    suits=lambda config: getattr(config, "vision_config", True) is not None,  # some can be built without one
)
CAUSAL = Task("causal LM", "CausalLM", "CAUSAL_LM", _TEXT, text.language_modelling, pretraining=True)
SEQUENCE_CLASSIFICATION = Task(
    "sequence classification",
    "SequenceClassification",
    "SEQUENCE_CLASSIFICATION",
    _TEXT,
    text.sequence_classification,
)
# Where a class or a model type serves several tasks, the first wins: BART is a masked LM too.
TASKS = (
    Task(
        "image-text contrastive",
        "ZeroShotImageClassification",
        "ZERO_SHOT_IMAGE_CLASSIFICATION",
        (*_TEXT, "image_size"),
        multimodal.contrastive,
        pretraining=True,
    ),
    VISION_LANGUAGE,
    Task(
        "speech to text",
        "SpeechSeq2Seq",
        "SPEECH_SEQ_2_SEQ",
        (*_SOUND, "seq", "padding"),
        multimodal.speech_to_text,
        pretraining=True,
    ),
    Task("CTC", "CTC", "CTC", _SOUND, multimodal.transcription, pretraining=True),
    Task(
        "audio-language",
        "Seq2SeqLM",
        "SEQ_TO_SEQ_CAUSAL_LM",
        (*_SOUND, "seq", "padding"),
        multimodal.speech_to_text,
        pretraining=True,
        suits=lambda config: getattr(config, "audio_config", None) is not None,
    ),
    Task("seq2seq LM", "Seq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM", _TEXT, text.language_modelling, pretraining=True),
    Task("masked LM", "MaskedLM", "MASKED_LM", _TEXT, text.language_modelling, pretraining=True),
    CAUSAL,
    Task(
        "image classification",
        "ImageClassification",
        "IMAGE_CLASSIFICATION",
        _IMAGE,
        multimodal.image_classification,
        pretraining=True,
    ),
    Task(
        "audio classification",
        "AudioClassification",
        "AUDIO_CLASSIFICATION",
        _SOUND,
        multimodal.audio_classification,
        pretraining=True,
    ),
    SEQUENCE_CLASSIFICATION,
    Task(
        "token classification",
        "TokenClassification",
        "TOKEN_CLASSIFICATION",
        _TEXT,
        text.token_classification,
    ),
    Task("question answering", "QuestionAnswering", "QUESTION_ANSWERING", _TEXT, text.question_answering),
)


def named_classes(config: Any) -> list[str]:
    named = getattr(config, "architectures", None) or []
    return [named] if isinstance(named, str) else [str(name) for name in named]


def find_task(name: str, config: Any, exactly: bool) -> Task:
    """The task of the class that the config names. Unless `exactly`, one with no head gets the usual one."""
    named = named_classes(config)
    for task in TASKS:
        if set(named) & set(task.offers(config)):
            return task
    has_other_head = any("For" in one and not one.endswith("ForPreTraining") for one in named)
    usual = next((task for task in TASKS if task.pretraining and task.offers(config)), None)
    if usual and not has_other_head and not exactly:
        return usual
    heads = dict.fromkeys(head for task in TASKS for head in task.offers(config))
    others = f" It can for {', '.join(heads)}." if heads else ""
    what = "" if exactly else f", a {', '.join(named) or config.model_type}"
    raise UsageError(f"stepbench cannot make inputs and a loss for {name}{what}.{others} {OWN_FUNCTION}")
