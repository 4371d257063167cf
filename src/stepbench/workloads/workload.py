"""A model with what it takes to train it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from stepbench.core.errors import UsageError
from stepbench.workloads.trees import tensors_in

LossFn = Callable[[Any, Any], torch.Tensor]

OWN_FUNCTION = """Describe it in a function, and run that as file.py:build:

def build(batch, seq):
    model = ...
    inputs = {...}  # tensors by name, with the labels
    return model, inputs, lambda m, x: m(**x).loss"""


def model_loss(model: Any, batch: Any) -> torch.Tensor:
    loss: torch.Tensor = model(**batch).loss
    return loss


def scalar_loss(loss: object, advice: str = "") -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        hint = advice or ("Does the batch have labels?" if loss is None else "")
        raise UsageError(f"the loss must be a scalar tensor, and loss_fn gave {got}. {hint}".strip())
    return loss


@dataclass
class Workload:
    model: nn.Module
    batch: Any
    loss_fn: LossFn = model_loss
    make_optimizer: Callable[[nn.Module, list[nn.Parameter]], torch.optim.Optimizer] | None = None
    draw_batch: Callable[[int], Any] | None = None  # another from a seed, if that needs no new model
    attention: str | None = None  # where the model has a choice
    made_inputs: bool = False  # by stepbench, which may have got them wrong
    observed: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def count_samples(batch: Any) -> int | None:
    """The leading size of the batch's first tensor."""
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), None)


def count_tokens(batch: Any) -> int | None:
    """The tokens that are not padding, in a batch that uses transformers' names."""
    if not isinstance(batch, Mapping) or not isinstance(batch.get("input_ids"), torch.Tensor):
        return None
    ids, mask = batch["input_ids"], batch.get("attention_mask")
    if isinstance(mask, torch.Tensor) and mask.shape == ids.shape:
        return int(mask.count_nonzero())
    return int(ids.numel())
