"""Random images and audio, in the form that a model's own preprocessing gives them."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import feature_extraction_auto, image_processing_auto

from stepbench.base.errors import UsageError
from stepbench.results.row import Variant
from stepbench.workloads.hf.text import BadShape, Batch, configs_within

# A preprocessor's argument, and what configs call it where that differs.
_IMAGE_ARGUMENTS = {
    "patch_size": (),
    "temporal_patch_size": (),
    "merge_size": ("spatial_merge_size",),
    "image_grid_pinpoints": (),
    "max_image_tiles": ("max_num_tiles",),
}
_AUDIO_ARGUMENTS = {"feature_size": ("num_mel_bins", "input_feat_per_channel"), "num_mel_bins": ()}
_AUDIO_MASKS = ("input_features_mask", "feature_attention_mask")
TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")  # 0 for text, and 1 for an image or audio

ImageMaker = Callable[[int], Batch]


def accepted(function: Callable[..., Any], inputs: Batch) -> Batch:
    """Return the inputs for which the function has a named parameter."""
    names = inspect.signature(function).parameters
    return {name: value for name, value in inputs.items() if name in names}


def image_config(config: Any) -> Any:
    """Return the config or sub-config that sets the image size, or None."""
    parts = list(configs_within(config))
    sized = (part for part in (*parts[1:], config) if isinstance(vars(part).get("image_size"), int))
    return next(sized, None)


def square_images(config: Any, count: int, side: int, generator: torch.Generator) -> Batch:
    channels = getattr(image_config(config) or config, "num_channels", 3)
    return {"pixel_values": torch.randn(count, channels, side, side, generator=generator)}


def image_forms(model: Any, variant: Variant, generator: torch.Generator) -> Iterator[ImageMaker]:
    """Yield functions that make images in each format that the model might take, the most likely first."""
    config, side = model.config, variant["image_size"]

    def plain(count: int) -> Batch:
        return square_images(config, count, side, generator)

    def processed(count: int) -> Batch:
        images = torch.randint(256, (count, 3, side, side), generator=generator, dtype=torch.uint8)
        processor = _image_processor(config, side)
        return accepted(model.forward, dict(processor([[image] for image in images], return_tensors="pt")))

    def one_tile(count: int) -> Batch:
        return {"pixel_values": plain(count)["pixel_values"][:, None]}

    def takes(*names: str) -> bool:
        return bool(accepted(model.forward, dict.fromkeys(names)))

    if takes("image_grid_thw"):
        yield lambda count: _patch_grid(config.vision_config, count, side, generator)
    # Tiles and patches come with inputs that describe them.
    has_grid = takes("image_grid_thw", "aspect_ratio_ids", "spatial_shapes", "image_position_ids")
    is_tiled = has_grid or takes("flattened_patches") or hasattr(config, "image_grid_pinpoints")
    yield from (processed, plain, one_tile) if is_tiled else (plain, one_tile, processed)


def _patch_grid(vision: Any, count: int, side: int, generator: torch.Generator) -> Batch:
    """Make all images' patches as one flat list, for encoders that take any resolution."""
    merged = vision.spatial_merge_size
    per_side = max(1, round(side / (vision.patch_size * merged))) * merged
    patch = getattr(vision, "in_channels", 3) * vision.temporal_patch_size * vision.patch_size**2
    return {
        "pixel_values": torch.randn(count * per_side**2, patch, generator=generator),
        "image_grid_thw": torch.tensor([[1, per_side, per_side]] * count),
    }


def _image_processor(config: Any, side: int) -> Any:
    names = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES.get(config.model_type) or {}
    classes = [getattr(transformers, name, None) for name in names.values()]
    usable = [cls for cls in classes if cls and not getattr(cls, "is_dummy", False)]
    if not usable:
        raise UsageError("its image processor is unknown, or needs torchvision: pip install torchvision")
    cls = usable[-1]
    arguments = {
        name: value
        for name, value in _from_config(config, _IMAGE_ARGUMENTS).items()
        if isinstance(value, type(getattr(cls, name, None))) or name == "image_grid_pinpoints"
    }
    if image_config(config):
        for name in ("size", "crop_size", "max_image_size"):
            usual = getattr(cls, name, None)
            if isinstance(usual, dict) and not {"shortest_edge", "longest_edge"} <= set(usual):
                arguments[name] = dict.fromkeys(usual, side)
    return cls(**arguments)


def audio(model: Any, variant: Variant, generator: torch.Generator) -> Batch:
    """Make random waveforms, and pass them through the model's feature extractor."""
    parts = configs_within(model.config)
    known = feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES
    name = next((known[part.model_type] for part in parts if part.model_type in known), None)
    if name is None and _from_config(model.config, {"max_source_positions": ()}):
        name = "WhisperFeatureExtractor"  # the encoder that most audio-language models borrow
    if name is None:
        raise UsageError("transformers names no feature extractor for it.")
    cls = getattr(transformers, name)
    extractor = cls(**accepted(cls.__init__, _from_config(model.config, _AUDIO_ARGUMENTS)))
    rate = extractor.sampling_rate
    samples = round(rate * variant["audio_seconds"])
    # Where the text has a mask too, the audio's has another name.
    masks = accepted(model.forward, dict.fromkeys(_AUDIO_MASKS))
    options = {"return_attention_mask": True} if masks else {}

    def extract(waveforms: torch.Tensor) -> Batch:
        if not accepted(extractor.__call__, {"return_tensors": None}):  # it works on tensors alone
            return dict(extractor(waveforms))
        return dict(extractor(list(waveforms.numpy()), sampling_rate=rate, return_tensors="pt", **options))

    # One clip at a time, since an estimate computes no tensor as large as a whole batch's spectrogram.
    clips = []
    for _ in range(variant["batch"]):
        wave = torch.randn(1, samples, generator=generator) / 10
        clips.append(extract(wave))
    shorter = extract(wave[:, : -samples // 20])
    if torch.equal(*(next(iter(clip.values())) for clip in (clips[-1], shorter))):
        raise BadShape(f"--audio-seconds {variant['audio_seconds']:g} is more audio than the model takes.")
    inputs = {name: torch.cat([clip[name] for clip in clips]) for name in shorter}
    if "attention_mask" in inputs:
        inputs = {**dict.fromkeys(masks, inputs["attention_mask"]), **inputs}
    if masks:
        inputs.setdefault("padding_mask", torch.ones(len(clips), samples, dtype=torch.long))
    return accepted(model.forward, inputs)


def _from_config(config: Any, arguments: dict[str, tuple[str, ...]]) -> dict[str, Any]:
    """Look up a preprocessor's arguments in the config and its sub-configs."""
    found: dict[str, Any] = {}
    for part in configs_within(config):
        for argument, others in arguments.items():
            for name in others or (argument,):
                if getattr(part, name, None) is not None:
                    found.setdefault(argument, getattr(part, name))
    return found
