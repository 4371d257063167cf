"""The FP8 values of --precision: torchao's float8 training, with its default tensorwise scaling."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from stepbench.base.errors import UnsupportedError
from stepbench.base.extras import import_extra
from stepbench.introspection.linears import hidden_linears, is_linear, unconverted_linears
from stepbench.results.observed import Observed

_ALIGNMENT = 16  # of an FP8 matmul's inner dimension and columns


def apply(model: nn.Module, tokens: int | None) -> Observed:
    """Convert the linear layers whose sizes allow it, but for the head, and return how many those are.

    `tokens` is the number that every layer gets, if that is known. It is the inner dimension of a weight's
    gradient. So unless it is aligned, torchao pads the operands, which costs a copy of each in eager mode.
    """
    float8 = import_extra("torchao.float8", "FP8", UnsupportedError, package="torchao")
    chosen = {
        name: module
        for name, module in hidden_linears(model).items()
        if type(module) is nn.Linear and not any(size % _ALIGNMENT for size in module.weight.shape)
    }
    if not chosen:
        classes = {type(part) for part in model.modules() if isinstance(part, nn.Linear)}
        if own := {cls.__name__ for cls in classes if not cls.__module__.startswith("torch.nn.")}:
            raise UnsupportedError(
                f"FP8 would change nothing: the model's layers are {' and '.join(sorted(own))}, and only a "
                "plain nn.Linear is converted. If it converts or quantizes them itself, leave out fp8."
            )
        raise UnsupportedError(
            "FP8 would change nothing: besides its head, the model has no nn.Linear whose sizes are "
            f"multiples of {_ALIGNMENT}. torchao converts no other layer, such as GPT-2's Conv1D."
        )
    pads = tokens is None or tokens % _ALIGNMENT != 0 or any("expert" in name for name in chosen)
    modules = set(chosen.values())
    float8.convert_to_float8_training(
        model,
        config=float8.Float8LinearConfig(pad_inner_dim=pads),
        module_filter_fn=lambda module, name: module in modules,
    )
    return {
        "fp8_linears": len(chosen),
        "linears": sum(map(is_linear, model.modules())),
        "unconverted_linears": unconverted_linears(model),
        "fp8_pads": pads,
    }


def tokens_of_every_layer(model: Any, batch: Any) -> int | None:
    """Return the batch's positions if the model is a decoder of text alone. Each layer gets them all."""
    is_decoder = hasattr(model, "generate") and not getattr(
        getattr(model, "config", None), "is_encoder_decoder", True
    )
    if not (is_decoder and isinstance(batch, Mapping) and "input_ids" in batch):
        return None
    ids = batch["input_ids"]
    is_text = all(torch.is_tensor(value) and value.shape == ids.shape for value in batch.values())
    return int(ids.numel()) if is_text else None
