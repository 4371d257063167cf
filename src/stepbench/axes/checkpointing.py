"""--checkpointing: recompute each block's activations in the backward pass."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from stepbench.axes.base import Axis
from stepbench.core import parse
from stepbench.core.errors import UnsupportedError

if TYPE_CHECKING:
    from torch import nn

# Renamed within the transformers releases that we support.
_SWITCHES = ("activation_checkpointing_enable", "gradient_checkpointing_enable")

AXIS = Axis(
    name="checkpointing",
    metavar="off|on",
    help="gradient checkpointing (default: off)",
    parse=lambda raw: "on" if parse.switch(raw) else "off",
    default="off",
    candidates=lambda context: ["off", "on"],
)


def apply(transformers_models: Sequence[Any], blocks: Sequence[nn.Module]) -> tuple[str, list[Any]]:
    """Use transformers' own switch where there is one, else wrap the repeated blocks.

    Returns that switch's name, and the models that have it.
    """
    from torch.utils.checkpoint import checkpoint

    willing = [model for model in transformers_models if model.supports_gradient_checkpointing]
    for model in willing:
        switch = next(name for name in _SWITCHES if hasattr(model, name))
        getattr(model, switch)({"use_reentrant": False})
        # Only reentrant checkpointing needs this hook, and it adds backward work under frozen weights.
        model.disable_input_require_grads()
    if willing:
        return switch, willing
    if not blocks:
        raise UnsupportedError("the model has no repeated blocks to checkpoint.")
    for block in blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    return "", []
