"""Temporary patches to the user's objects, to torch and to transformers. Each lasts for one context."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from stepbench.compat.modules import CHECKPOINT_FUNCTION
from stepbench.introspection.wrapping import is_fsdp
from stepbench.runtime.state.containers import ABSENT
from stepbench.runtime.user_code import package_of


class replaced:
    """Set an attribute of an object or a Python module for the context, bypassing its `__setattr__`.

    Every step enters dozens of these, and a generator would take longer than this class.
    """

    def __init__(self, owner: Any, name: str, value: object) -> None:
        self._owner, self._name, self._value = owner, name, value

    def __enter__(self) -> None:
        self._before = vars(self._owner).get(self._name, ABSENT)
        self._set(self._value)

    def __exit__(self, *_: object) -> None:
        self._set(self._before)

    def _set(self, value: object) -> None:
        if value is ABSENT:
            del vars(self._owner)[self._name]
        else:
            vars(self._owner)[self._name] = value


class replaced_in_class(replaced):
    """Set an attribute of a class for the context."""

    def _set(self, value: object) -> None:
        delattr(self._owner, self._name) if value is ABSENT else setattr(self._owner, self._name, value)


def around_autograd_functions(call: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Run this thread's custom autograd functions as `call(cls, real_apply, args, kwargs)`."""
    original, thread = vars(torch.autograd.Function)["apply"], threading.get_ident()

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        real = original.__get__(None, cls)
        return call(cls, real, args, kwargs) if threading.get_ident() == thread else real(*args, **kwargs)

    return replaced_in_class(torch.autograd.Function, "apply", classmethod(apply))


def before_autograd_functions(call: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
    """Run `call()` before every custom autograd function.

    Unlike `around_autograd_functions`, this also catches an `apply` that was bound before the patch, because
    `apply` looks up `setup_context` before it touches its inputs.
    """

    def look_up(cls: type) -> Any:
        call()
        owner = next(base for base in cls.__mro__ if "setup_context" in vars(base))
        return vars(owner)["setup_context"].__get__(None, cls)

    return replaced_in_class(type(torch.autograd.Function), "setup_context", property(look_up))


@contextlib.contextmanager
def same_under_capture(drop_masks: bool) -> Iterator[None]:
    """Keep a model from telling a capture from its warm-up, so that both run the same code.

    In both, `torch.cuda.is_current_stream_capturing()` is false for callers outside torch, as in eager mode.
    In both, transformers' `is_tracing` is true, so it skips its checks of the batch and builds every mask.

    With `drop_masks`, transformers' mask code still looks at the batch. `HostSyncMode` handles those reads.
    """
    tracing: Any = sys.modules.get("transformers.utils.import_utils")
    masks = sys.modules.get("transformers.masking_utils")
    really_capturing = torch.cuda.is_current_stream_capturing

    def is_capturing() -> bool:
        return package_of(sys._getframe(1).f_globals.get("__name__")) == "torch" and really_capturing()

    with contextlib.ExitStack() as stack:
        for module in (torch.cuda, torch.cuda.graphs):
            stack.enter_context(replaced(module, "is_current_stream_capturing", is_capturing))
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
    checkpoint = vars(block).get(CHECKPOINT_FUNCTION)
    # A checkpoint in `__call__` is around the block's hooks, and FSDP's must stay outside `call`.
    around_fsdp = is_fsdp(block) and type(block).__call__ is not nn.Module.__call__
    if checkpoint and getattr(block, "gradient_checkpointing", False) and block.training and not around_fsdp:

        def checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return checkpoint(lambda *inputs, **named: call(forward, *inputs, **named), *args, **kwargs)

        return replaced(block, CHECKPOINT_FUNCTION, checkpointed)
    forward = block.forward
    return replaced(block, "forward", lambda *args, **kwargs: call(forward, *args, **kwargs))


def is_cache(value: object) -> bool:
    """Whether the value is a key-value cache of transformers."""
    return is_cache_class(type(value))


def is_cache_class(cls: type) -> bool:
    cache = getattr(sys.modules.get("transformers.cache_utils"), "Cache", None)
    return cache is not None and issubclass(cls, cache)


def is_empty_cache(value: Any) -> bool:
    """Whether the value is a key-value cache with no tokens in it. transformers makes one in training too."""
    if not is_cache(value):
        return False
    try:
        return bool(value.get_seq_length() == 0)
    except ValueError:  # it holds recurrent state alone
        return False
