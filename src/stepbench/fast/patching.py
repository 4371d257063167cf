"""Changes to the user's objects and to transformers that last for one pass."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from stepbench.fast.places import ABSENT


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    attributes = vars(owner)
    before = attributes.get(name, ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if before is ABSENT:
            del attributes[name]
        else:
            attributes[name] = before


@contextlib.contextmanager
def transformers_under_capture(drop_masks: bool) -> Iterator[None]:
    """Have a rehearsal take the branches that the capture will take, or the blocks recompile inside it.

    Under capture transformers builds every mask, as it may not look at the batch. With `drop_masks` its
    mask code looks all the same, and `Crossings` answers.
    """
    tracing: Any = sys.modules.get("transformers.utils.import_utils")
    masks = sys.modules.get("transformers.masking_utils")
    with contextlib.ExitStack() as stack:
        if tracing:
            stack.enter_context(replaced(tracing, "is_cuda_stream_capturing", _always))
        if masks and drop_masks:
            stack.enter_context(replaced(masks, "is_tracing", _only_when_compiling))
        yield


def _always() -> bool:
    return True


def _only_when_compiling(tensor: object = None) -> bool:
    return torch.compiler.is_compiling()


def around_forward(block: nn.Module, call: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Run the block as `call(forward, *args, **kwargs)`, inside transformers' checkpointing if that is on."""
    checkpoint = vars(block).get("_gradient_checkpointing_func")
    if checkpoint and getattr(block, "gradient_checkpointing", False) and block.training:

        def checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return checkpoint(lambda *inputs, **named: call(forward, *inputs, **named), *args, **kwargs)

        return replaced(block, "_gradient_checkpointing_func", checkpointed)
    forward = block.forward
    return replaced(block, "forward", lambda *args, **kwargs: call(forward, *args, **kwargs))


def is_empty_cache(value: object) -> bool:
    """transformers makes a key-value cache in train mode too."""
    cache = getattr(sys.modules.get("transformers.cache_utils"), "Cache", None)
    if cache is None or not isinstance(value, cache):
        return False
    try:
        return bool(value.get_seq_length() == 0)
    except ValueError:  # it holds recurrent state alone
        return False
