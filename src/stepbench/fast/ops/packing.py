"""Running a model's blocks on packed tokens, for the technique `unpad`.

    hidden [rows, length, width] --index_select--> [1, tokens, width] --blocks--> --index_copy--> padded again

Every other argument with a value for each position, such as the rotary embedding, is gathered in the same
way. So each token keeps its own position. The rest of the model runs on padded tensors as it is written.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stepbench.base.errors import UnsupportedError
from stepbench.compat import hf, inductor
from stepbench.compat.modules import can_checkpoint_with_cache
from stepbench.compat.tensors import version
from stepbench.fast.ops.varlen_attention import PackedMask, PaddedRows, Sequences, Window, packed_sdpa
from stepbench.introspection.trees import map_tensors, tensors_in
from stepbench.runtime.patching import is_cache, replaced, replaced_in_class

# A collator adds these to a packed batch for flash-attn. transformers' SDPA path ignores them.
OFFSET_KEYWORDS = frozenset({"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"})

# Runs in place of a block. It gets the block, the function that really calls it, and its args and kwargs.
BlockWrapper = Callable[[nn.Module, Callable[..., Any], Sequence[Any], dict[str, Any]], Any]
_Packed = dict[tuple[int, int], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class BlockCall:
    """One call of a block in the forward pass."""

    block: nn.Module
    window: Window | None  # None if FlashAttention cannot run its attention
    unpacks: bool  # its output goes to something other than the next block


class Packing:
    """Packs the blocks' inputs, and unpacks their outputs, in the passes of one bucket."""

    def __init__(
        self, calls: Sequence[BlockCall], shape: tuple[int, int], tokens: int, longest: int | None
    ) -> None:
        """`shape` is the padded batch's. `longest` bounds a sequence, and is None to rule out offsets."""
        self._calls, self._shape, self.tokens, self._longest = calls, shape, tokens, longest
        self.filled = 1.0  # the share of `tokens` that the current batch needs

    @property
    def uses_flash(self) -> bool:
        return self._longest is not None and all(call.window for call in self._calls)

    def begin(self, index: Tensor, offsets: Tensor, tiles: Tensor) -> None:
        """Start a pass. It is the first call of the tape, so a graph gets these tensors as inputs.

        `index` has the positions to compute, among the rows * length. The others are as in `Sequences`.
        """
        self._index, self._offsets, self._tiles = (_dynamic(tensor, 0) for tensor in (index, offsets, tiles))
        self._remaining = list(reversed(self._calls))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Within the context, the blocks run on packed tokens."""
        # By the id and version of the model's tensor. That is held too, so that its id is not reused.
        packed: _Packed = {}
        with (
            around_blocks({call.block for call in self._calls}, functools.partial(self._run, packed)),
            replaced(functional, "scaled_dot_product_attention", packed_sdpa),
            explicit_masks(),
        ):
            yield

    def _run(self, packed: _Packed, block: nn.Module, run: Any, args: Any, kwargs: Any) -> Any:
        call = self._remaining.pop() if self._remaining else None
        if call is None or call.block is not block:
            raise UnsupportedError("the model calls other blocks than in its trial run")

        def pack(tensor: Tensor) -> Any:
            if (key := (id(tensor), version(tensor))) in packed:
                given, found = packed[key]
                if given is found:  # the previous block's output, which must not be kept alive
                    del packed[key]
                return found
            if is_mask(tensor, self._shape):
                return self._packed_mask(tensor, call.window)
            if not has_positions(tensor, self._shape):
                return tensor
            packed[key] = tensor, _dynamic(gather_positions(tensor, self._shape, self._index), 1)
            return packed[key][1]

        args, kwargs = map_arguments(pack, (args, kwargs))
        result = run(*args, **kwargs)
        if not self._remaining:
            packed.clear()
        if call.unpacks:
            return map_tensors(self._unpacked, result)
        hidden = result if isinstance(result, Tensor) else result[0]
        packed[id(hidden), version(hidden)] = hidden, _dynamic(hidden, 1)
        return result

    def _packed_mask(self, mask: Tensor, window: Window | None) -> PackedMask:
        if self._longest is None or window is None:
            return PaddedRows(_dynamic(mask.expand(self._shape[0], -1, -1, -1), 2, 3), self._index)
        longest = _dynamic(self._offsets.new_empty(self._longest), 0)
        return Sequences(self._offsets, self._tiles, longest, window)

    def _unpacked(self, hidden: Tensor) -> Tensor:
        """The padded tensor. Nothing depends on the other positions, but zeros there might give a NaN."""
        rest = hidden.detach()[0, :1].expand(self._shape[0] * self._shape[1], *hidden.shape[2:])
        return torch.unflatten(rest.index_copy(0, self._index, hidden[0]), 0, self._shape)


class NoPacking(Packing):
    """For blocks that cannot be packed. They run on the bucket's padded rows."""

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with around_blocks({call.block for call in self._calls}, self._run_padded):
            yield

    def _run_padded(self, block: nn.Module, run: Any, args: Any, kwargs: Any) -> Any:
        for tensor in tensors_in((args, kwargs)):
            if not isinstance(tensor, nn.Parameter):
                _dynamic(
                    tensor, *(dim for dim in range(1, tensor.ndim) if tensor.shape[dim] == self._shape[1])
                )
        return run(*args, **kwargs)


def map_arguments(change: Callable[[Tensor], Any], arguments: Any) -> Any:
    """Change the tensors among a block's args and kwargs, and within tuples.

    A dict or a list stays the same object, since a block may leave values in it for a later one.
    """

    def visit(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(visit, value))
        return change(value) if isinstance(value, Tensor) else value

    return visit(tuple(arguments[0])), {key: visit(value) for key, value in arguments[1].items()}


def is_mask(tensor: Tensor, shape: tuple[int, int]) -> bool:
    """Whether the tensor is an attention mask for a batch of this shape."""
    return tensor.shape[1:] == (1, shape[1], shape[1]) and tensor.dtype == torch.bool


def has_positions(tensor: Tensor, shape: tuple[int, int]) -> bool:
    """Whether the tensor has a value for each position of a batch of this shape. Rows may share theirs."""
    return tensor.shape[:2] in (shape, (1, shape[1]))


def gather_positions(tensor: Tensor, shape: tuple[int, int], index: Tensor) -> Tensor:
    """The tensor's values at these positions among the rows * length, as one row."""
    if len(tensor) == 1 != shape[0]:
        return tensor.index_select(1, index % shape[1])
    return tensor.flatten(0, 1).index_select(0, index)[None]


def _dynamic(tensor: Tensor, *dims: int) -> Tensor:
    """Mark sizes that vary between buckets, so that the blocks are compiled only once."""
    inductor.mark_dynamic(tensor, dims)
    return tensor


@contextlib.contextmanager
def around_blocks(blocks: Collection[nn.Module], wrapper: BlockWrapper) -> Iterator[None]:
    """Call the blocks through `wrapper`, outside their hooks, checkpointing and compiled code.

    They get no key-value cache, as under transformers' checkpointing. Nothing would read it.
    """

    def call_for(real: Callable[..., Any]) -> Callable[..., Any]:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if module not in blocks:
                return real(module, *args, **kwargs)
            if can_checkpoint_with_cache(module) and any(map(is_cache, (*args, *kwargs.values()))):
                raise UnsupportedError("its blocks share a key-value cache. Pass `use_cache=False`")
            args = tuple(None if is_cache(value) else value for value in args)
            kwargs = {k: None if is_cache(v) else v for k, v in kwargs.items() if k not in OFFSET_KEYWORDS}
            return wrapper(module, functools.partial(real, module), args, kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for cls, call in [(cls, call_for(cls.__call__)) for cls in set(map(type, blocks))]:
            stack.enter_context(replaced_in_class(cls, "__call__", call))
        yield


@contextlib.contextmanager
def explicit_masks() -> Iterator[None]:
    """Have transformers always give SDPA a mask, and pass grouped keys and values without repeating them."""
    with contextlib.ExitStack() as stack:
        for module, name, answer in hf.MASK_SHORTCUTS:
            if module in sys.modules:
                stack.enter_context(replaced(sys.modules[module], name, _yes if answer else _no))
        yield


def _yes(*args: object, **kwargs: object) -> bool:
    return True


def _no(*args: object, **kwargs: object) -> bool:
    return False
