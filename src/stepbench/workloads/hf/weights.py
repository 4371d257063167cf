"""A transformers model on its device, with random or pretrained weights."""

import contextlib
from pathlib import Path
from typing import Any

import torch

from stepbench.axes import attention, precision
from stepbench.core.errors import UnsupportedError, UsageError, summary
from stepbench.core.model_spec import ModelSpec
from stepbench.core.presets import PRESETS
from stepbench.core.results import Variant
from stepbench.core.settings import Settings
from stepbench.workloads.hf import tasks
from stepbench.workloads.same_draws import DrawInFp32
from stepbench.workloads.structure import attention_implementation


def construct(
    spec: ModelSpec,
    config: Any,
    task: tasks.Task,
    variant: Variant,
    settings: Settings,
    device: torch.device,
    warnings: list[str],
) -> Any:
    dtype, _ = precision.dtypes(variant["precision"])
    wanted = attention.implementation(variant["attention"])

    def with_attention(chosen: str | None) -> Any:
        options = {
            "dtype": dtype,
            "attn_implementation": chosen,
            "trust_remote_code": settings.trust_remote_code,
        }
        if settings.weights == "pretrained":
            return _load(task.loader, spec, config, options, warnings).to(device)
        with device, DrawInFp32() if dtype != torch.float32 else contextlib.nullcontext():
            return task.loader.from_config(config, **options)

    try:
        model = with_attention(wanted)
    except (ValueError, ImportError) as error:
        if "attention" not in str(error).lower() or isinstance(error, UsageError):
            raise
        # It may still be the model's own choice, which transformers applies to the parts that have it.
        model = with_attention(None) if wanted == "sdpa" and config.sub_configs else None
        if model is None or attention_implementation(model) != wanted:
            raise UnsupportedError(summary(error, 300)) from error
        warnings.append("a part of the model has no SDPA, and ran its eager attention.")
    if attention_implementation(model) != wanted:
        raise UnsupportedError(
            f"the model has {attention_implementation(model) or 'no'} attention, not {wanted}."
        )
    return model


def find_pretrained(spec: ModelSpec) -> str:
    if spec.kind == "hub":
        return spec.location
    if spec.kind == "preset":
        if hub_id := PRESETS[spec.location].hub_id:
            return hub_id
        raise UsageError(f"the preset {spec.name} has no pretrained weights. Use --weights random.")
    folder = Path(spec.location) if spec.kind == "folder" else Path(spec.location).parent
    if not any(folder.glob("*.safetensors")) and not any(folder.glob("pytorch_model*.bin")):
        raise UsageError(f"--weights pretrained found no weights in {folder}. Use --weights random.")
    return str(folder)


def _load(loader: Any, spec: ModelSpec, config: Any, options: dict[str, Any], warnings: list[str]) -> Any:
    location = find_pretrained(spec)
    try:
        model, loaded = loader.from_pretrained(
            location, config=config, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    except OSError as error:
        raise UsageError(f"cannot load the weights of {location}: {summary(error, 300)}") from error
    if missing := sorted([*loaded["missing_keys"], *(entry[0] for entry in loaded["mismatched_keys"])]):
        warnings.append(
            f"{len(missing)} tensors are random, as the checkpoint has none that fit: {missing[0]}."
        )
    return model
