"""--loss: the model's own loss, or a reduction of its logits."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from stepbench.axes.base import Axis
from stepbench.core import parse
from stepbench.core.errors import UnsupportedError

if TYPE_CHECKING:
    import torch

AXIS = Axis(
    name="loss",
    metavar="KIND",
    help="model (default), logits-sum, logits-mean",
    parse=parse.choice(("model", "logits-sum", "logits-mean")),
    default="model",
    preserves=lambda one, other: frozenset(),
)


def from_logits(kind: str, batch: Any) -> Callable[[Any, Any], torch.Tensor]:
    import torch

    if not isinstance(batch, Mapping):
        raise UnsupportedError(f"--loss {kind} calls model(**batch), and this model's batch is not a dict.")

    def loss_fn(model: Any, batch: Any) -> torch.Tensor:
        inputs = {key: value for key, value in batch.items() if key != "labels"}
        if "labels" in batch and batch["labels"].ndim == 2 and _has_decoder(model):
            inputs.setdefault("decoder_input_ids", batch["labels"].clamp(min=0))
        output = model(**inputs)
        logits = getattr(output, "logits", output)
        if not isinstance(logits, torch.Tensor):
            raise UnsupportedError(f"--loss {kind} needs a model that returns logits.")
        mask: torch.Tensor | None = batch.get("attention_mask")
        if mask is None or mask.shape != logits.shape[:-1]:
            total = logits.sum(dtype=torch.float32)
            return total if kind == "logits-sum" else total / logits.numel()
        # Outputs at padded positions differ between kernels, and mean nothing.
        total = (logits.sum(-1, dtype=torch.float32) * mask).sum()
        return total if kind == "logits-sum" else total / (mask.sum() * logits.shape[-1])

    return loss_fn


def _has_decoder(model: Any) -> bool:
    """Such a model makes its decoder's input from the labels."""
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))
