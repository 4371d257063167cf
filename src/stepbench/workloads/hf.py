"""Presets and Hugging Face models."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stepbench.axes import attention, precision, shape
from stepbench.core.errors import UnsupportedError, UsageError, summary
from stepbench.core.files import short_digest
from stepbench.core.job import ModelFacts
from stepbench.core.model_spec import ModelSpec
from stepbench.core.presets import PRESETS
from stepbench.core.results import Variant
from stepbench.core.settings import Settings
from stepbench.workloads import hf_config, hf_tasks
from stepbench.workloads.same_draws import DrawInFp32
from stepbench.workloads.structure import attention_implementation
from stepbench.workloads.trees import move
from stepbench.workloads.workload import Workload

_POSITIONS = "max_position_embeddings"


def describe(spec: ModelSpec, overrides: dict[str, Any], settings: Settings) -> ModelFacts:
    config = hf_config.load(spec, overrides, settings.trust_remote_code, refresh=True)
    task = hf_tasks.find_task(spec.name, config)
    if settings.weights == "pretrained":
        _weights_location(spec)
    try:
        with torch.device("meta"):
            model = task.loader.from_config(config, trust_remote_code=settings.trust_remote_code)
    except Exception as error:
        changed = f" with --set {overrides}" if overrides else ""
        raise UsageError(f"cannot build {spec.name}{changed}: {summary(error)}") from error

    max_seq = _positions(model)
    defaults = dict(shape.DEFAULTS)
    if spec.kind == "preset":
        defaults.update(batch=PRESETS[spec.location].batch, seq=PRESETS[spec.location].seq)
    if max_seq and defaults["seq"]:
        defaults["seq"] = min(defaults["seq"], max_seq)
    if isinstance(getattr(config, "image_size", None), int):
        defaults["image_size"] = config.image_size
    return ModelFacts(
        digest=short_digest(hf_config.load(spec, {}, settings.trust_remote_code).to_json_string().encode()),
        defaults={name: defaults[name] for name in task.shape},
        set_keys=hf_config.settable_keys(config),
        max_seq=max_seq,
        max_seq_key=config.attribute_map.get(_POSITIONS, _POSITIONS),
        attention=attention_implementation(model),
        module_names=[name for name, _ in model.named_parameters(remove_duplicate=False)],
    )


def build(spec: ModelSpec, variant: Variant, settings: Settings, device: torch.device) -> Workload:
    config = hf_config.load(spec, variant["set"], settings.trust_remote_code)
    task = hf_tasks.find_task(spec.name, config)
    dtype, _ = precision.dtypes(variant["precision"])
    wanted = attention.implementation(variant["attention"])
    options = {"dtype": dtype, "attn_implementation": wanted, "trust_remote_code": settings.trust_remote_code}
    # A vision transformer's position table is built for one size.
    if settings.weights == "random" and variant["image_size"] and hasattr(config, "image_size"):
        config.image_size = variant["image_size"]

    warnings: list[str] = []
    try:
        if settings.weights == "pretrained":
            model = _load(task.loader, spec, config, options, warnings).to(device)
        else:
            with device, DrawInFp32() if dtype != torch.float32 else contextlib.nullcontext():
                model = task.loader.from_config(config, **options)
    except (ValueError, ImportError) as error:
        if "attention" not in str(error).lower() or isinstance(error, UsageError):
            raise
        raise UnsupportedError(summary(error, 300)) from error
    if attention_implementation(model) != wanted:
        raise UnsupportedError(
            f"the model has {attention_implementation(model) or 'no'} attention, not {wanted}."
        )
    # Left unset, it is looked up with a logger call that breaks the compiled graph.
    if task is hf_tasks.CAUSAL and getattr(model, "loss_type", "") is None:
        model.loss_type = "ForCausalLM"

    batch = task.make_batch(config, variant, torch.Generator().manual_seed(settings.seed))
    return Workload(model, move(batch, device, dtype), attention=wanted, warnings=warnings)


def _positions(model: Any) -> int | None:
    count = getattr(model.config.get_text_config(), _POSITIONS, None)
    if not isinstance(count, int) or count <= 0:
        return None
    for name, module in model.named_modules():
        # RoBERTa and its kin start counting after the padding index.
        if name.endswith("position_embeddings") and isinstance(module, nn.Embedding) and module.padding_idx:
            return count - module.padding_idx - 1
    return count


def _weights_location(spec: ModelSpec) -> str:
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
    location = _weights_location(spec)
    try:
        model, loaded = loader.from_pretrained(location, config=config, output_loading_info=True, **options)
    except OSError as error:
        raise UsageError(f"cannot load the weights of {location}: {summary(error, 300)}") from error
    if missing := sorted(loaded["missing_keys"]):
        warnings.append(
            f"{len(missing)} tensors are not in the checkpoint and are random, such as {missing[0]}."
        )
    return model
