"""diffusers' UNets and diffusion transformers, with generated latents and conditions and the denoising loss.

The VAE and the text encoders are not part of the step, as in training on cached latents and embeddings.
"""

import inspect
import json
import math
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from stepbench.axes import attention, precision, shape
from stepbench.base.errors import UnsupportedError, UsageError, nearest, summary
from stepbench.base.files import short_digest
from stepbench.introspection.structure import diffusers_attention_layers, parameter_names
from stepbench.introspection.trees import move
from stepbench.results.observed import Observed
from stepbench.results.row import Variant
from stepbench.spec.job import ModelFacts
from stepbench.spec.model_spec import ModelSpec
from stepbench.spec.presets import PRESETS
from stepbench.spec.settings import Settings
from stepbench.workloads import quantization
from stepbench.workloads.diffusion import config as configs
from stepbench.workloads.diffusion import inputs, loss, weights
from stepbench.workloads.diffusion.families import FAMILIES, Family
from stepbench.workloads.workload import OWN_FUNCTION, Workload


def describe(spec: ModelSpec, overrides: dict[str, Any], settings: Settings, fed: bool) -> ModelFacts:
    saved = configs.load(spec)
    model = _empty(spec, saved, overrides)
    config = SimpleNamespace(**configs.with_overrides(spec, saved, overrides))
    in_4_bits = quantization.nf4_fields(config)
    facts = ModelFacts(
        digest=short_digest(json.dumps([saved.denoiser, saved.parts, spec.adapter], sort_keys=True).encode()),
        adapter_rank=spec.adapter["r"] if spec.adapter else None,
        defaults={},
        set_keys=[*configs.arguments(type(model)), configs.QUANTIZATION_KEY],
        module_names=parameter_names(model),
        unsupported=(_refusal(spec, model) if fed else None) or quantization.refusal(config),
        is_nf4=bool(in_4_bits),
        saved_dtype=(in_4_bits or {}).get("bnb_4bit_compute_dtype"),
    )
    if not fed:
        return facts
    if facts.unsupported:  # so that the shape flags are accepted, and its rows give the reason
        facts.defaults = {name: shape.DEFAULTS[name] for name in ("batch", "seq", "image_size")}
        return facts
    if settings.weights == "pretrained":
        weights.find_pretrained(spec)
    family = configs.training(model, saved, overrides)
    facts.set_keys = [*(facts.set_keys or ()), *configs.training_keys(family)]
    facts.defaults = _default_shape(spec, model, family)
    facts.attention = "sdpa" if diffusers_attention_layers(model) else None
    return facts


def build(spec: ModelSpec, variant: Variant, settings: Settings, device: torch.device) -> Workload:
    if variant["loss"] != "model":
        raise UnsupportedError(f"--loss {variant['loss']} needs a model that returns logits.")
    saved, dtype = configs.load(spec), precision.dtypes(variant["precision"])[0]
    warnings: list[str] = []
    model = weights.construct(spec, saved, variant, settings, device, warnings)
    if variant["parallel"] == "fsdp":  # it needs one dtype, also for the modules that diffusers keeps in fp32
        for param in filter(torch.is_floating_point, model.parameters()):
            param.data = param.data.to(dtype)
    warnings += _misspelt_keys(spec, saved, model)
    family = configs.training(model, saved, variant["set"])
    latents = inputs.latents(model.config, family, saved.scheduler, variant["image_size"])
    sides = model.config.get("sample_size")
    if isinstance(sides, list | tuple) and len(set(sides)) > 1:
        same_area = round(math.sqrt(math.prod(sides))) * family.vae_scale_factor
        warnings.append(
            f"its config's samples are {' × '.join(map(str, sides))}, but the images here are square. "
            f"An --image-size near {same_area} has as many pixels."
        )
    attention.set_in_diffusers(model, variant["attention"])

    def draw_batch(seed: int) -> Any:
        generator = torch.Generator().manual_seed(seed)
        noisy, rest = loss.noised(family, latents, saved.scheduler, variant["batch"], generator)
        conditions = inputs.Conditions(model, family, latents, variant, dtype, generator).make()
        return move({inputs.latents_name(model): noisy.to(dtype), **conditions, **rest}, device)

    is_known = configs.vae_scale_factor(model, saved) or "vae_scale_factor" in variant["set"]
    observed: Observed = {
        "task": "denoising",
        "denoising": {
            "prediction_type": family.prediction_type,
            "learned_variance": latents.learns_variance,
            "latents": latents.shape,
            "num_frames": family.num_frames,
            "vae_scale_factor": family.vae_scale_factor,
            "vae_assumed": not is_known and spec.kind != "preset",
        },
    }
    return Workload(
        model,
        draw_batch(settings.seed),
        loss.denoising_loss,
        draw_batch=draw_batch,
        attention=attention.implementation(variant["attention"]),
        made_inputs=True,
        observed=observed,
        warnings=warnings,
    )


def skeleton(spec: ModelSpec, variant: Variant, settings: Settings) -> nn.Module:
    dtype, _ = precision.dtypes(variant["precision"])
    model: nn.Module = _empty(spec, configs.load(spec), variant["set"], dtype)
    return model


def _empty(
    spec: ModelSpec, saved: configs.Configs, overrides: dict[str, Any], dtype: torch.dtype = torch.float32
) -> Any:
    """Build the model on the meta device."""
    cls, fields = configs.model_class(saved), configs.with_overrides(spec, saved, overrides)
    try:
        return weights.from_config(cls, fields, torch.device("meta"), dtype)
    except Exception as error:
        raise UsageError(f"cannot build {spec.with_set(overrides)}: {summary(error)}") from error


def _refusal(spec: ModelSpec, model: Any) -> str | None:
    """Return why the model cannot be fed, if it cannot. Raises if it is no denoiser at all."""
    name = type(model).__name__
    arguments = inspect.signature(type(model).forward).parameters
    if not any(re.search("^t$|timestep|_time$", argument) for argument in arguments):
        raise UsageError(
            f"{spec.name} is no denoiser: {name} takes no timestep. Name a pipeline, or its unet or "
            f"transformer. Another model needs a loss of your own. {OWN_FUNCTION}"
        )
    if name not in FAMILIES:
        return f"stepbench cannot make inputs and a loss for {name}. {OWN_FUNCTION}"
    if entry := inputs.other_condition(model.config):
        return f"stepbench cannot make the condition that {entry} asks for. {OWN_FUNCTION}"
    return None


def _default_shape(spec: ModelSpec, model: Any, family: Family) -> dict[str, Any]:
    defaults: dict[str, Any] = {"batch": shape.DEFAULTS["batch"], "image_size": family.image_size}
    if family.num_frames:
        defaults["batch"] = 1
    elif side := model.config.get("sample_size"):
        defaults["image_size"] = (side if isinstance(side, int) else side[0]) * family.vae_scale_factor
    if inputs.takes_text(model):
        defaults["seq"] = family.text_length
    if inputs.takes_text_mask(model):
        defaults["padding"] = None
    if spec.kind == "preset":
        defaults["batch"] = PRESETS[spec.location].batch
    return defaults


def _misspelt_keys(spec: ModelSpec, saved: configs.Configs, model: Any) -> Iterator[str]:
    """Yield a warning for each key of a local config that looks like a typo, which diffusers would ignore."""
    known = configs.arguments(type(model))
    unset = [key for key in known if key not in saved.denoiser]
    for key in saved.denoiser if spec.kind in ("folder", "config") else ():
        if key not in known and (meant := nearest(key, unset, cutoff=0.9)):
            yield f"its config has {key!r}, which {type(model).__name__} lacks. Did you mean {meant!r}?"
