"""Internals of `nn.Module`, and of the wrappers that torch and transformers put around a module."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.utils import checkpoint

# The dicts among a module's attributes.
MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

CALL_METHOD = "_call_impl"  # the method of `nn.Module` that runs the hooks and `forward`
COMPILED_CALL = "_compiled_call_impl"  # `Module.compile()` sets it, and it then runs in place of that method
METHOD_COMPILER = "dynamo_ctx"  # of a torch.compile wrapper: it compiles a function with the same options
PLAIN_CALL = nn.Module._wrapped_call_impl  # torch's `__call__`, which only chooses between those two
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"  # a transformers block checkpoints itself through this
# The functions of `torch.utils.checkpoint` with which a non-reentrant checkpoint starts.
CHECKPOINT_ENTRIES = [name for name in vars(checkpoint) if name.startswith("_checkpoint_without_reentrant")]

LossModule = nn.modules.loss._Loss  # the base class of nn.CrossEntropyLoss and the other built-in losses


@contextlib.contextmanager
def without_global_forward_hooks() -> Iterator[None]:
    """Remove the forward hooks that all modules share, for the duration of the context."""
    module = nn.modules.module
    tables: list[dict[int, Any]] = [
        module._global_forward_pre_hooks,
        module._global_forward_hooks,
        module._global_forward_hooks_always_called,
    ]
    saved = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, saved, strict=True):
            table.update(hooks)


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside a torch.compile wrapper, or the module itself if it has no such wrapper."""
    return getattr(model, "_orig_mod", model)


def can_checkpoint_with_cache(block: nn.Module) -> bool:
    """Whether a transformers block still needs its key-value cache under gradient checkpointing."""
    return getattr(block, "_can_checkpoint_with_cache", False)


def has_backward_hooks(target: object) -> bool:
    """Whether `target` is a module to which a backward hook applies: a submodule's, its own, or a global."""
    everywhere: Any = nn.modules.module
    if not isinstance(target, nn.Module):
        return False
    own = any(module._backward_hooks or module._backward_pre_hooks for module in target.modules())
    return own or bool(everywhere._global_backward_hooks or everywhere._global_backward_pre_hooks)


def is_batch_norm(module: nn.Module) -> bool:
    """Whether the module is any kind of batch norm, including SyncBatchNorm and other libraries' kinds."""
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def has_forward_hooks(model: nn.Module) -> bool:
    """Whether the model or any of its submodules has a forward hook."""
    return any(module._forward_hooks for module in model.modules())
