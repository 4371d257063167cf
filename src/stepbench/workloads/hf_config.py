"""A transformers config from a preset, a file or the Hub, with `--set` applied."""

import json
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from stepbench.core.errors import UsageError, nearest, summary, unknown
from stepbench.core.files import read_text
from stepbench.core.model_spec import ModelSpec
from stepbench.core.presets import PRESETS

# They have flags of their own, and a row must not say one thing and run another.
_OWN_FLAGS = {
    "dtype": "--precision",
    "torch_dtype": "--precision",
    "attn_implementation": "--attention",
    "_attn_implementation": "--attention",
    "gradient_checkpointing": "--checkpointing",
}


def load(spec: ModelSpec, overrides: dict[str, Any], trust_remote_code: bool, refresh: bool = False) -> Any:
    """Keys of `overrides` that the config lacks are ignored here; the planner reports them."""
    for key in overrides.keys() & _OWN_FLAGS.keys():
        raise UsageError(f"choose {key} with {_OWN_FLAGS[key]}, not with --set.")
    config_class, fields = _source(spec, trust_remote_code, refresh)
    try:
        plain = config_class.from_dict(dict(fields))
        known = set(settable_keys(plain))
        # A training step has no use for a KV cache, but transformers builds one unless told not to.
        wanted = {"use_cache": False, **overrides}
        changes = {plain.attribute_map.get(key, key): value for key, value in wanted.items() if key in known}
        # Built anew, so that derived fields such as head_dim follow what was changed.
        config = config_class.from_dict({**fields, **changes})
    except Exception as error:
        changed = f" with --set {overrides}" if overrides else ""
        raise UsageError(f"the config of {spec.name}{changed} is not valid: {summary(error)}") from error
    config.name_or_path = spec.location if spec.kind != "config" else str(Path(spec.location).parent)
    return config


def settable_keys(config: Any) -> list[str]:
    return [key for key in (*config.to_dict(), *config.attribute_map) if not key.startswith("_")]


def _source(spec: ModelSpec, trust_remote_code: bool, refresh: bool) -> tuple[Any, dict[str, Any]]:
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
    has_own_code = "AutoConfig" in (fields.get("auto_map") or {})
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
    text = read_text(path)
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is cut short or is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise UsageError(f"{path} is not a transformers config: it is not a JSON object.")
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
