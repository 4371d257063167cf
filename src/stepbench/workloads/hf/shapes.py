"""The shape that a transformers model gets by default, and the longest that it takes."""

from typing import Any

from torch import nn

from stepbench.axes import shape
from stepbench.core.model_spec import ModelSpec
from stepbench.core.presets import PRESETS
from stepbench.workloads.hf import media, tasks

_POSITIONS = ("max_target_positions", "max_position_embeddings")
_SEQ_WITH_IMAGE = 1024  # an image alone often takes over 512 tokens


def default_shape(spec: ModelSpec, config: Any, task: tasks.Task, max_seq: int | None) -> dict[str, Any]:
    defaults: dict[str, Any] = dict(shape.DEFAULTS)
    if task is tasks.VISION_LANGUAGE:
        defaults["seq"] = _SEQ_WITH_IMAGE
    if spec.kind == "preset":
        preset = PRESETS[spec.location]
        defaults.update(batch=preset.batch, seq=preset.seq or defaults["seq"])
    if max_seq:
        defaults["seq"] = min(defaults["seq"], max_seq)
    if sized := media.image_config(config):
        defaults["image_size"] = sized.image_size
    return {name: defaults[name] for name in task.shape}


def positions(model: Any) -> tuple[int | None, str | None]:
    """The most tokens that the model takes, and the --set key that changes it."""
    config = model.config
    part, prefix = next(
        (
            (getattr(config, name), f"{name}.")
            for name in ("text_config", "decoder")
            if name in config.sub_configs
        ),
        (config, ""),
    )
    for key in _POSITIONS:
        count = getattr(part, key, None)
        if not isinstance(count, int) or count <= 0:
            continue
        for name, module in model.named_modules():
            # RoBERTa and its kin start counting after the padding index.
            if (
                name.endswith("position_embeddings")
                and isinstance(module, nn.Embedding)
                and module.padding_idx
            ):
                count -= module.padding_idx + 1
                break
        return count, prefix + part.attribute_map.get(key, key)
    return None, None
