"""Helpers for `__torch_function__` modes and subclasses that must leave the user's computation unchanged."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from types import FrameType, FunctionType
from typing import Any

import torch
from torch._functorch import eager_transforms, vmap
from torch.overrides import TorchFunctionMode

DisableTorchFunction = torch._C.DisableTorchFunction
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
push_function_mode = torch._C._push_on_torch_function_stack
pop_function_mode = torch._C._pop_torch_function_stack
function_modes = torch.overrides._get_current_function_mode_stack  # this thread's, innermost last

_ALREADY_FORWARDED = {"grad_variables"}  # autograd.backward passes it on as grad_tensors


def whole_kwargs(func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """Return all keyword arguments that the user passed to `func`.

    Torch's Python functions forward their arguments to a mode one by one, and some forget one. Under any
    mode, `F.l1_loss(x, y, weight=w)` loses its weight. This recovers it from the function's own frame, so it
    must be called directly from `__torch_function__`.
    """
    kwargs = kwargs or {}
    if type(func) is not FunctionType or torch.compiler.is_dynamo_compiling():
        return kwargs
    code = func.__code__
    if len(args) + len(kwargs) >= code.co_argcount + code.co_kwonlyargcount and not func.__kwdefaults__:
        return kwargs
    frame = _frame_that_dispatched(sys._getframe(1))
    if frame is None or frame.f_code is not code:
        return kwargs
    positional = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(func.__defaults__ or ()), strict=False))
    given, values = {*positional[: len(args)], *kwargs, *_ALREADY_FORWARDED}, frame.f_locals
    return kwargs | {
        name: values[name]
        for name, default in (defaults | (func.__kwdefaults__ or {})).items()
        if name not in given and values[name] is not default
    }


def _frame_that_dispatched(mode_frame: FrameType) -> FrameType | None:
    caller = mode_frame.f_back
    if caller is None or caller.f_code is not torch.overrides.handle_torch_function.__code__:
        return None
    return caller.f_back


def remove_from_stack(mode: TorchFunctionMode) -> None:
    """Take the mode off this thread's stack, even if the user's code has pushed others on top of it."""
    modes = [pop_function_mode() for _ in range(torch._C._len_torch_function_stack())]
    for other in reversed(modes):
        if other is not mode:
            push_function_mode(other)


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    """Take all modes off this thread's stack for a while. Tensor subclasses keep their overrides."""
    modes = [pop_function_mode() for _ in range(torch._C._len_torch_function_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            push_function_mode(mode)


def has_user_mode() -> bool:
    """Whether a torch function mode is active, other than that of `torch.set_default_device`.

    That one does not count, because it always stays at the bottom of the stack.
    """
    default_device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return any(mode is not default_device for mode in function_modes())


# With these context managers, vmap and the other transforms begin. They then wrap their inputs in C++.
TRANSFORM_ENTRIES = [
    (vmap, "vmap_increment_nesting"),
    (eager_transforms, "grad_increment_nesting"),
    (eager_transforms, "jvp_increment_nesting"),
]
in_functorch_transform = torch._C._are_functorch_transforms_active  # such as vmap
