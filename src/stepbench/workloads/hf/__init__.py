"""Hugging Face models, and the presets that are built by transformers."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn

from stepbench.axes import precision
from stepbench.core.errors import UsageError, summary, unknown
from stepbench.core.files import short_digest
from stepbench.core.job import ModelFacts
from stepbench.core.model_spec import ModelSpec
from stepbench.core.results import Variant
from stepbench.core.settings import Settings
from stepbench.workloads.hf import config as configs
from stepbench.workloads.hf import media, shapes, tasks, text, weights
from stepbench.workloads.structure import attention_implementation, parameter_names
from stepbench.workloads.trees import move
from stepbench.workloads.workload import OWN_FUNCTION, Workload


def describe(spec: ModelSpec, overrides: dict[str, Any], settings: Settings, fed: bool) -> ModelFacts:
    config = configs.load(spec, overrides, settings.trust_remote_code, refresh=True)
    task = _task(spec, config) if fed else None
    if fed and settings.weights == "pretrained":
        weights.find_pretrained(spec)
    try:
        model = _empty(spec, config, task, settings)
    except UsageError:
        raise
    except Exception as error:
        for key, value in overrides.items():
            if isinstance(error, KeyError) and error.args == (value,) and "act" in key:
                raise unknown(f"{key} in --set", value, transformers.activations.ACT2FN) from None
        raise UsageError(f"cannot build {spec.with_set(overrides)}: {summary(error)}") from error

    max_seq, max_seq_key = shapes.positions(model)
    return ModelFacts(
        digest=short_digest(configs.load(spec, {}, settings.trust_remote_code).to_json_string().encode()),
        defaults=shapes.default_shape(spec, config, task, max_seq) if task else {},
        set_keys=configs.settable_keys(config),
        max_seq=max_seq,
        max_seq_key=max_seq_key,
        attention=attention_implementation(model) if fed else None,
        module_names=parameter_names(model),
    )


def build(spec: ModelSpec, variant: Variant, settings: Settings, device: torch.device) -> Workload:
    config = configs.load(spec, variant["set"], settings.trust_remote_code)
    task = _task(spec, config)
    configs.fill_in_tokens(config, needs_padding=task is tasks.SEQUENCE_CLASSIFICATION)
    # A vision transformer's position table is built for one size.
    if settings.weights == "random" and variant["image_size"] and (sized := media.image_config(config)):
        sized.image_size = variant["image_size"]

    warnings: list[str] = []
    model = weights.construct(spec, config, task, variant, settings, device, warnings)
    if (named := tasks.named_classes(config)) and type(model).__name__ not in named:
        warnings.append(f"its config names {named[0]}, and it was trained as {type(model).__name__}.")
    warnings += [
        *configs.misspelt_keys(spec, config, settings.trust_remote_code),
        *_caveats(config, settings),
    ]
    # Left unset, it is looked up with a logger call that breaks the compiled graph.
    if task is tasks.CAUSAL and getattr(model, "loss_type", "") is None:
        model.loss_type = "ForCausalLM"

    def draw_batch(seed: int) -> Any:
        try:
            batch = task.make_batch(model, variant, torch.Generator().manual_seed(seed))
        except (text.BadShape, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise UsageError(
                f"cannot make inputs for {spec.name} ({summary(error, 350)}). {OWN_FUNCTION}"
            ) from error
        return move(batch, device, precision.dtypes(variant["precision"])[0])

    return Workload(
        model,
        draw_batch(settings.seed),
        draw_batch=draw_batch,
        attention=attention_implementation(model),
        made_inputs=True,
        observed={"task": task.name, **_experts(model)},
        warnings=warnings,
    )


def skeleton(spec: ModelSpec, variant: Variant, settings: Settings) -> nn.Module:
    config = configs.load(spec, variant["set"], settings.trust_remote_code)
    return _empty(spec, config, None, settings, precision.dtypes(variant["precision"])[0])


def _task(spec: ModelSpec, config: Any) -> tasks.Task:
    return tasks.find_task(spec.name, config, exactly=spec.kind == "hf")


def _empty(
    spec: ModelSpec,
    config: Any,
    task: tasks.Task | None,
    settings: Settings,
    dtype: torch.dtype = torch.float32,
) -> nn.Module:
    """Without a task, the very class that the config names."""
    known = [] if task or getattr(config, "auto_map", None) else configs.class_names()
    named = [name for name in tasks.named_classes(config) if name in known]
    with torch.device("meta"):
        if named:
            model: nn.Module = getattr(transformers, named[0])._from_config(config, dtype=dtype)
        else:
            loader = (task or _task(spec, config)).loader
            model = loader.from_config(config, dtype=dtype, trust_remote_code=settings.trust_remote_code)
    return model


def _caveats(config: Any, settings: Settings) -> Iterator[str]:
    if getattr(config, "quantization_config", None) and settings.weights == "random":
        yield "its config is of a quantized model, and random weights are not quantized."
    for part in text.configs_within(config):
        for name, rate in vars(part).items():
            if name.endswith("layerdrop") and rate:
                yield (
                    "LayerDrop skips random layers, so times vary, and memory and FLOPs are those of one "
                    f"draw. Setting {name} to 0 with --set gives the largest step."
                )
                return


def _experts(model: Any) -> dict[str, str]:
    """How a mixture of experts multiplies, which matters as much as the attention kernel."""
    for module in model.modules():
        chosen = getattr(getattr(module, "config", None), "_experts_implementation", None)
        if chosen and type(module).__name__.endswith("Experts"):
            return {"experts_implementation": str(chosen)}
    return {}
