"""Compiling a model's *regions*: its repeated blocks, which share compiled code, or else the whole model."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from stepbench.base.errors import UnsupportedError
from stepbench.compat import hf, inductor
from stepbench.compat.modules import can_checkpoint_with_cache
from stepbench.fast.compiler.backend import Backend, Rewrites
from stepbench.fast.compiler.match_linear import ToFp8
from stepbench.fast.failure_reason import reason_for
from stepbench.fast.ops.gradients import Gradients
from stepbench.fast.ops.low_precision_layers import fp8_layers_on_our_kernels
from stepbench.introspection.structure import (
    ModelGroup,
    parameter_count,
    repeated_blocks,
    transformers_models,
)
from stepbench.introspection.wrapping import is_fsdp
from stepbench.runtime.patching import around_forward, is_cache, is_empty_cache
from stepbench.runtime.user_code import is_library

_NEARLY_ALL = 0.8  # of a model's parameters
# Makes a context that leaves our function and dispatch modes, under which Dynamo cannot compile.
Outside = Callable[[], contextlib.AbstractContextManager[Any]]
# Makes a context in which a region runs as `call(forward, *args, **kwargs)`.
Around = Callable[[nn.Module, Callable[..., Any]], contextlib.AbstractContextManager[Any]]


def choose_regions(model: nn.Module) -> list[nn.Module]:
    """The modules to compile: the repeated blocks, or the whole model if it has none.

    A model with convolutions in its blocks is compiled whole too. Such blocks differ in shape, and the memory
    format would be converted at every boundary between them. If attention blocks lie between them, as in a
    UNet, it is converted anyway. Then the innermost blocks are compiled, which takes less time.
    """
    if isinstance(model, ModelGroup):
        larger = (member for member in model.children() if next(member.children(), None))
        return list(dict.fromkeys(region for member in larger for region in choose_regions(member)))
    blocks = list(dict.fromkeys(repeated_blocks(model)))
    if not any(map(_has_convolutions, blocks)):
        return blocks or [model]
    # A single layer, such as one that downsamples, has nothing to fuse.
    blocks = [block for block in dict.fromkeys(_innermost(blocks)) if len(list(block.parameters())) > 2]
    is_mixed = set(map(_has_convolutions, blocks)) == {False, True}
    are_nearly_all = sum(map(parameter_count, blocks)) > _NEARLY_ALL * parameter_count(model)
    return blocks if is_mixed and are_nearly_all else [model]


def _has_convolutions(block: nn.Module) -> bool:
    return any(isinstance(part, nn.Conv2d | nn.Conv3d) for part in block.modules())


def _innermost(blocks: list[nn.Module]) -> list[nn.Module]:
    return [inner for block in blocks for inner in _innermost(repeated_blocks(block)) or [block]]


def regions_within_units(model: nn.Module) -> list[nn.Module]:
    """Like `choose_regions`, but a region with FSDP units inside it gives way to its parts.

    FSDP's hooks then run between the compiled regions, exactly where they do in eager mode.
    """
    found: list[nn.Module] = []
    for region in choose_regions(model):
        has_units = any(is_fsdp(part) for part in region.modules() if part is not region)
        if not has_units and not isinstance(region, nn.ModuleList | nn.ModuleDict):
            found.append(region)
        elif not can_checkpoint_with_cache(region):  # or its parts would lose a cache that they need
            larger = (part for part in region.children() if next(part.children(), None) is not None)
            found += (inner for part in larger for inner in regions_within_units(part))
    return list(dict.fromkeys(found))


class Regions:
    """A model's regions, compiled with one set of FX passes. The model is patched only within `compiled`."""

    def __init__(
        self,
        model: nn.Module,
        modules: list[nn.Module],
        rewrites: Rewrites,
        like_eager: inductor.LikeEager,
        wants_fp8: bool = False,
    ) -> None:
        """With `wants_fp8`, the pass `fp8` takes plain linear layers too, and not only torchao's."""
        blocks = repeated_blocks(model) if wants_fp8 else []
        in_blocks = {part for block in blocks for part in block.modules()}
        outside_blocks = ToFp8.ALL_BUT_HEADS if wants_fp8 else ToFp8.NONE
        self._to_fp8 = {module: ToFp8.ALL if module in in_blocks else outside_blocks for module in modules}
        self._own_kernels = fp8_layers_on_our_kernels if rewrites.fp8 else contextlib.nullcontext
        self._model, self._modules, self._like_eager = model, modules, like_eager
        self._current: list[Gradients] = []
        self.reached = False  # whether the current pass has called a region yet
        self.backend = Backend(rewrites, functools.partial(self._current.__getitem__, -1))
        self.failures = self.backend.failures  # by technique: why it failed to compile
        arguments = (self.backend, self.failures, reason_for, is_library)
        self._callers = {cls: inductor.compiled_caller(*arguments) for cls in set(map(type, modules))}

    @contextlib.contextmanager
    def compiled(
        self, gradients: Gradients, outside: Outside, shapes_vary: bool, around: Around = around_forward
    ) -> Iterator[None]:
        """Within the context, the regions run compiled, and their deferred gradients go to `gradients`.

        `around` patches each region.
        """
        self.reached = False
        self.backend.ran.clear()
        with contextlib.ExitStack() as stack:
            stack.enter_context(inductor.settings(shapes_vary, self._like_eager))
            self._current.append(gradients)
            stack.callback(self._current.pop)
            for module in self._modules:
                stack.enter_context(around(module, self._compiled_call(module, outside)))
            earlier = set(self.failures)
            try:
                yield
            except BaseException:  # the user's error, such as a bad shape, makes compiling fail too
                for name in self.failures.keys() - earlier:
                    del self.failures[name]
                raise

    def _compiled_call(self, module: nn.Module, outside: Outside) -> Callable[..., Any]:
        """The function that runs this region's `forward` compiled, during one pass."""
        withheld: list[object] = []
        lengths: dict[int, list[dict[str, int] | None]] = {}  # by `forward`, which a checkpoint passes again

        def without_cache(value: object) -> object:
            """Replace an empty key-value cache by None, as transformers does under checkpointing.

            Each layer fills its own part of the cache, so with it each layer would be compiled separately.
            """
            if not is_empty_cache(value):
                return value
            if any(value is earlier for earlier in withheld) and not self._current[-1].in_backward:
                raise UnsupportedError("the loss function passes a key-value cache from one call to the next")
            withheld.append(value)
            return None

        def call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled() and any(map(is_cache, (*args, *kwargs.values()))):
                return forward(*args, **kwargs)  # as in `generate`, which needs its cache filled
            if module is not self._model and not can_checkpoint_with_cache(module):
                args = tuple(map(without_cache, args))
                kwargs = {name: without_cache(value) for name, value in kwargs.items()}
            self.reached, self.backend.to_fp8 = True, self._to_fp8[module]
            earlier = lengths.setdefault(id(forward), [])
            with outside(), self._own_kernels(), _collecting(module, earlier, self._current[-1].in_backward):
                return self._callers[type(module)](forward, *args, **kwargs)

        return call

    def describe(self) -> str:
        """What has been compiled, for `step.techniques`."""
        what = "the whole model" if self._modules == [self._model] else f"{len(self._modules)} blocks"
        return f"{what}, {self.backend.graphs} compiled {'graph' if self.backend.graphs == 1 else 'graphs'}"


@contextlib.contextmanager
def _collecting(module: nn.Module, earlier: list[dict[str, int] | None], in_backward: bool) -> Iterator[None]:
    """Let Dynamo trace the hooks with which transformers collects outputs, such as a router's logits.

    Each would be a graph break in the middle of the block. They append to lists of the block's own, since
    Dynamo guards on a list's length, and would compile each layer separately.

    `earlier` keeps those lists' lengths. A checkpoint recomputes the block after the model has stopped
    collecting, and must reach the same compiled code.
    """
    if not hf.has_collecting_hooks(module) or transformers_models(module):  # a model sets its own lists
        yield
        return
    collected = hf.collected_outputs()
    if collected is not None or not in_backward:
        earlier[:] = [None if collected is None else hf.lengths_for_hooks(collected)]
    if not earlier or (lengths := earlier[0]) is None:
        yield
        return
    lists: dict[str, list[Any]] = {key: [None] * length for key, length in lengths.items()}
    with hf.collecting_into(lists):
        yield
    for key, values in (collected or {}).items():
        values += lists[key][lengths[key] :]
