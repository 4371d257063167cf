"""A transformers config from a preset, a file or the Hub, with `--set` applied."""

import copy
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from stepbench.core.errors import UsageError, nearest, summary, unknown
from stepbench.core.files import read_json
from stepbench.core.limits import MODEL_CONFIG_BYTES, require_buildable, require_shallow
from stepbench.core.model_spec import ModelSpec
from stepbench.core.presets import PRESETS
from stepbench.workloads.hf.text import configs_within

# They have flags of their own, and a row must not say one thing and run another.
_OWN_FLAGS = {
    "dtype": "--precision",
    "torch_dtype": "--precision",
    "attn_implementation": "--attention",
    "_attn_implementation": "--attention",
    "gradient_checkpointing": "--checkpointing",
}
_MODEL_CLASS = re.compile(r"^[A-Z]\w*(Model|For[A-Z]|LMHead|WithProjection|WithTeacher|Backbone)")
_NO_MODEL = re.compile(r"^(Auto(Model|Backbone)|DataCollator|PreTrained)|PreTrainedModel$|Config$|Processor")
# Configs take these, but do not list them.
_UNLISTED = ("num_labels", "experts_implementation")


def load(spec: ModelSpec, overrides: dict[str, Any], trust_remote_code: bool, refresh: bool = False) -> Any:
    """Keys of `overrides` that the config lacks are ignored here; the planner reports them."""
    for key in overrides.keys() & _OWN_FLAGS.keys():
        raise UsageError(f"choose {key} with {_OWN_FLAGS[key]}, not with --set.")
    for key in overrides:
        if key.rpartition(".")[2] == "image_size":
            raise UsageError(f"choose {key} with --image-size, not with --set.")
    config_class, fields = _source(spec, trust_remote_code, refresh)
    require_buildable(fields)
    require_buildable(overrides)
    try:
        plain = config_class.from_dict(copy.deepcopy(fields))
        known = set(settable_keys(plain))
        # A training step has no use for a KV cache, but transformers builds one unless told not to.
        wanted = {key: False for key in known if key.rpartition(".")[2] == "use_cache"} | overrides
        # Built anew, so that derived fields such as head_dim follow what was changed.
        changed_fields = copy.deepcopy(fields)
        for key in filter(known.__contains__, wanted):
            _assign(changed_fields, plain, key, copy.deepcopy(wanted[key]))  # configs write into dicts
        config = config_class.from_dict(changed_fields)
    except Exception as error:
        raise UsageError(
            f"the config of {spec.with_set(overrides)} is not valid: {summary(error)}"
        ) from error
    config.name_or_path = spec.location if spec.kind != "config" else str(Path(spec.location).parent)
    return config


def settable_keys(config: Any) -> list[str]:
    """With those of its parts, as in `text_config.hidden_size`."""
    own = [key for key in (*config.to_dict(), *config.attribute_map, *_UNLISTED) if not key.startswith("_")]
    parts = {name: getattr(config, name, None) for name in config.sub_configs}
    nested = [
        f"{name}.{key}"
        for name, part in parts.items()
        if hasattr(part, "sub_configs")
        for key in settable_keys(part)
    ]
    return [key for key in own + nested if key.rpartition(".")[2] not in _OWN_FLAGS]


def misspelt_keys(spec: ModelSpec, config: Any, trust_remote_code: bool) -> Iterator[str]:
    """Warnings. transformers takes any key, and gives the one that was meant its default."""
    if spec.kind in ("folder", "config"):
        yield from _misspelt(_source(spec, trust_remote_code, refresh=False)[1], config)


def _misspelt(fields: dict[str, Any], config: Any) -> Iterator[str]:
    names = [*(field.name for field in dataclasses.fields(config)), *config.attribute_map.values()]
    declared = {name: name for name in names} | config.attribute_map
    given = {declared.get(key) for key in fields}
    unset = [key for key, field in declared.items() if field not in given]
    for key, value in fields.items():
        if isinstance(value, dict) and hasattr(part := getattr(config, key, None), "sub_configs"):
            yield from _misspelt(value, part)
        # Tokens' names differ by a letter, and old configs have many that are no longer declared.
        is_stray = key not in declared and key in vars(config) and not key.endswith("_token_id")
        if is_stray and (meant := nearest(key, unset, cutoff=0.9)):
            yield f"its config has {key!r}, which {type(config).__name__} lacks. Did you mean {meant!r}?"


def _assign(fields: dict[str, Any], plain: Any, key: str, value: Any) -> None:
    name, _, rest = key.partition(".")
    if not rest:
        if name == "num_labels":  # the names of the old ones would win
            fields.pop("id2label", None)
            fields.pop("label2id", None)
        if name == "architectures" and isinstance(value, str):
            value = [value]
        fields[plain.attribute_map.get(name, name)] = value
        return
    if not isinstance(fields.get(name), dict):
        fields[name] = getattr(plain, name).to_dict()
    _assign(fields[name], getattr(plain, name), rest, value)


def fill_in_tokens(config: Any, needs_padding: bool) -> None:
    """Default configs leave out ids that a tokenizer would bring, and that training needs."""
    needed = ["pad_token_id"] * (needs_padding or config.is_encoder_decoder)
    needed += ["decoder_start_token_id"] * config.is_encoder_decoder
    for part in configs_within(config):
        for name in needed:
            if getattr(part, name, None) is None:
                setattr(part, name, 0)


def class_names() -> list[str]:
    """The names that may be model classes, found without importing them."""
    names = set(transformers.__all__)  # its dir() gives the same, in quadratic time
    return sorted(name for name in names if _MODEL_CLASS.search(name) and not _NO_MODEL.search(name))


def _class_config(name: str) -> Any:
    if name not in class_names():
        raise unknown("transformers class", name, class_names(), "Name a model, such as BertForMaskedLM.")
    try:
        return getattr(transformers, name).config_class
    except Exception as error:
        raise UsageError(f"cannot import {name} from transformers: {summary(error, 200)}") from error


def _source(spec: ModelSpec, trust_remote_code: bool, refresh: bool) -> tuple[Any, dict[str, Any]]:
    if spec.kind == "hf":
        return _class_config(spec.location), {"architectures": [spec.location]}
    if spec.kind == "preset":
        preset = PRESETS[spec.location]
        fields = {
            CONFIG_MAPPING[preset.model_type].attribute_map.get(k, k): v for k, v in preset.config.items()
        }
        return CONFIG_MAPPING[preset.model_type], {**fields, "architectures": [preset.architecture]}
    path = _download(spec.location, refresh) if spec.kind == "hub" else Path(spec.location)
    path = path / "config.json" if path.is_dir() else path
    fields = _read(path)
    model_type = fields.get("model_type")
    has_own_code = isinstance(fields.get("auto_map"), dict) and "AutoConfig" in fields["auto_map"]
    if has_own_code and trust_remote_code:
        where = spec.location if spec.kind == "hub" else str(path.parent)
        try:
            return get_class_from_dynamic_module(fields["auto_map"]["AutoConfig"], where), fields
        except Exception as error:
            raise UsageError(f"cannot load the code of {spec.name}: {summary(error)}") from error
    if isinstance(model_type, str) and model_type in CONFIG_MAPPING:
        return CONFIG_MAPPING[model_type], fields
    if has_own_code:
        raise UsageError(f"{spec.name} comes with its own code. If you trust it, add --trust-remote-code.")
    if model_type is None:
        raise UsageError(f"{spec.name} is not a transformers config: it has no model_type.")
    raise unknown("model_type", model_type, CONFIG_MAPPING.keys(), "A newer transformers may have it.")


def _read(path: Path) -> dict[str, Any]:
    fields = read_json(path, MODEL_CONFIG_BYTES)
    require_shallow(fields, str(path))
    if not isinstance(fields, dict):
        raise UsageError(f"{path} is not a transformers config: it is not a JSON object.")
    # It saves infinity as an object, and undoes that only where it reads the file itself.
    fields = transformers.PreTrainedConfig._decode_special_floats(fields)
    # The axes decide these, whatever the checkpoint was saved with.
    return {key: value for key, value in fields.items() if key not in _OWN_FLAGS}


def _download(hub_id: str, refresh: bool) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(hub_id, "config.json", local_files_only=not refresh))
    except Exception as error:
        close = nearest(hub_id, [preset.hub_id for preset in PRESETS.values() if preset.hub_id], cutoff=0.85)
        hint = f" Did you mean {close!r}?" if close and close != hub_id else ""
        raise UsageError(
            f"{hub_id} is not a local folder, and its config cannot be had from the Hub "
            f"({summary(error, 160)}).{hint} Check the name, the network, and your access to gated models."
        ) from error
