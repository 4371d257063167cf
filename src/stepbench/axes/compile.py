"""--compile and --fullgraph: torch.compile, `compile_step` and `trace_step`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from stepbench.axes.base import Axis
from stepbench.core import parse
from stepbench.core.errors import UnsupportedError

if TYPE_CHECKING:
    from torch import nn

AXIS = Axis(
    name="compile",
    metavar="MODE",
    help="off (default), default, reduce-overhead, max-autotune, blocks (each repeated block), "
    "cudagraph (capture alone), step (compile_step), fx (trace_step)",
    parse=parse.choice(
        ("off", "default", "reduce-overhead", "max-autotune", "blocks", "cudagraph", "step", "fx"),
        {"none": "off", "false": "off", "on": "default", "true": "default", "cudagraphs": "cudagraph"},
    ),
    default="off",
    # By what they gain for the time that they take.
    candidates=lambda context: (
        ["off", "cudagraph", "step", "reduce-overhead", "blocks", "default"]
        if context.facts.gpu
        else ["off", "step", "blocks", "default"]
    ),
)

FULLGRAPH = Axis(
    name="fullgraph",
    metavar=None,
    help="make a graph break an error in compiled rows",
    parse=parse.switch,
    default=False,
    resolve=lambda value, variant, context: value and uses_dynamo(variant["compile"]),
)


def uses_dynamo(mode: str | None) -> bool:
    return mode not in (None, "off", "cudagraph", "fx")


def takes_whole_step(mode: str | None) -> bool:
    return mode in ("cudagraph", "step", "fx")


def asks_for_cuda_graphs(mode: str) -> bool:
    return mode in ("reduce-overhead", "max-autotune")


def needs_weights_in_place(mode: str) -> bool:
    return takes_whole_step(mode) or asks_for_cuda_graphs(mode)


def apply(model: nn.Module, blocks: Sequence[nn.Module], mode: str, fullgraph: bool) -> nn.Module:
    """The module to call. Compilation itself happens in its first calls."""
    import torch

    if mode == "off" or takes_whole_step(mode):
        return model
    if mode != "blocks":
        return cast("nn.Module", torch.compile(model, mode=mode, fullgraph=fullgraph))
    if not blocks:
        raise UnsupportedError("the model has no repeated blocks to compile. Use --compile default.")
    for block in blocks:
        block.forward = torch.compile(block.forward, fullgraph=fullgraph)
    return model
