"""--quantize nf4: replace linear layers by bitsandbytes' 4-bit ones, as `from_pretrained` does."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from stepbench.axes import precision
from stepbench.base.errors import UnsupportedError, UsageError, summary
from stepbench.base.extras import import_extra
from stepbench.compat.low_precision import quantizes
from stepbench.introspection import quantized, structure
from stepbench.introspection.linears import (
    hidden_linears,
    is_linear,
    is_transposed,
    plain_linears,
    unconverted_linears,
)
from stepbench.results.observed import Observed

_NOTABLY_UNQUANTIZED = 0.5


def library() -> Any:
    return import_extra("bitsandbytes", "--quantize nf4", UnsupportedError)


def settings(precision_name: str, saved: Mapping[str, Any] | None = None) -> Any:
    """Return the BitsAndBytesConfig with a checkpoint's fields, or else QLoRA's."""
    from transformers import BitsAndBytesConfig

    library()
    if saved:
        try:
            return BitsAndBytesConfig(**{**saved, "load_in_4bit": True})
        except (AttributeError, TypeError, ValueError) as error:
            raise UsageError(f"the config's quantization_config is invalid: {summary(error)}") from error
    param_dtype, autocast = precision.dtypes(precision_name)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=autocast or param_dtype,
    )


def skip_head(config: Any, model: nn.Module) -> None:
    """Make the config skip the model's head. transformers would quantize a classifier that has a bias."""
    config.llm_int8_skip_modules = sorted(plain_linears(model).keys() - hidden_linears(model).keys())


def convert(model: Any, config: Any, device: torch.device) -> None:
    """Quantize the model's linear layers onto the device, one at a time."""
    if any(hasattr(module, "lora_A") for module in model.modules()):
        raise UnsupportedError(
            "--quantize nf4 must come before LoRA, and the model has adapters already. Return it without "
            "them and use --train, or quantize it in your function."
        )
    if structure.is_transformers_model(model):
        names = list(filter(quantizes(model, config.llm_int8_skip_modules), plain_linears(model)))
        model.config.quantization_config = config
    else:
        names = list(hidden_linears(model))
    for name in names:
        model.set_submodule(name, in_4_bits(model.get_submodule(name), config, device))
    model.is_loaded_in_4bit = True  # PEFT then takes its layer for 4-bit weights


def in_4_bits(linear: Any, config: Any, device: torch.device) -> nn.Module:
    """Return the 4-bit layer that takes a linear layer's place."""
    weight = linear.weight.data.T if is_transposed(linear) else linear.weight.data
    options = {
        "compress_statistics": config.bnb_4bit_use_double_quant,
        "quant_type": config.bnb_4bit_quant_type,
        "quant_storage": config.bnb_4bit_quant_storage,
    }
    layers = library().nn
    layer = layers.Linear4bit(
        *weight.shape[::-1], False, config.bnb_4bit_compute_dtype, **options, device="meta"
    )
    layer.weight = layers.Params4bit(weight, module=layer, **options).to(device)
    layer.bias, layer.source_cls = linear.bias, type(linear)
    layer.requires_grad_(False).train(linear.training)
    return layer  # type: ignore[no-any-return]


def layers_of(model: nn.Module) -> list[Any]:
    """Return the model's 4-bit linear layers."""
    return [
        part for part in model.modules() if isinstance(part, nn.Linear) and quantized.is_4bit(part.weight)
    ]


def dequantized(layer: Any) -> torch.Tensor:
    """Return a 4-bit layer's weight, laid out as in the layer that it replaced."""
    weight: torch.Tensor = library().functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    return weight.T if getattr(layer, "source_cls", nn.Linear).__name__ == "Conv1D" else weight


def prepare(model: nn.Module, warnings: list[str]) -> Observed:
    """Ready a quantized model for training, and return how it is quantized. Appends to `warnings`."""
    if not (layers := layers_of(model)):
        raise UnsupportedError("--quantize nf4 would change nothing: the model has no hidden linear layer.")
    for layer in layers:
        # Or a trial pass in eval mode repacks the weight for a CPU kernel that has no backward pass.
        layer.support_avx512bf16_for_cpu = False
    stacked = sum(
        param.numel() for name, param in model.named_parameters() if param.ndim == 3 and "expert" in name
    )
    if (share := stacked / sum(map(quantized.numel, model.parameters()))) >= _NOTABLY_UNQUANTIZED:
        warnings.append(
            f"bitsandbytes quantizes only linear layers, so the experts stay as they are: {share:.0%} of the "
            "parameters."
        )
    first = layers[0]
    return {
        "nf4_linears": len(layers),
        "linears": sum(map(is_linear, model.modules())),
        "unconverted_linears": unconverted_linears(model),
        "nf4_compute_dtype": str(first.compute_dtype).removeprefix("torch."),
        "nf4_double_quant": bool(first.weight.quant_state.nested),
    }
