"""Checking that a block treats each token on its own, except in `scaled_dot_product_attention` (SDPA).

The block runs on one row with a prime number of tokens, which divides none of its own sizes. So the token
dimension of every tensor can be told by its size. Each ATen operator must keep that dimension, and must be of
a kind that does not read along it. The check looks at operators and not at values, so it also holds for
weights that are still zero, and for any batch.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stepbench.base.errors import UnsupportedError
from stepbench.compat import hf
from stepbench.compat.dispatch import TorchDispatchMode, disable_current_modes, op_name
from stepbench.compat.low_precision import LINEAR_4BIT
from stepbench.compat.pytree import tree_leaves
from stepbench.compat.tensors import version
from stepbench.fast.ops.packing import gather_positions, has_positions, is_mask, map_arguments
from stepbench.fast.ops.varlen_attention import AttentionCall, compute_dtype
from stepbench.fast.unpadding import operators as ops
from stepbench.introspection.source_lines import caller
from stepbench.introspection.trees import map_tensors, tensors_in
from stepbench.runtime.patching import replaced

_PRIMES = (37, 41, 43, 47, 53, 59, 61, 67)

OnTensor = Callable[[Tensor], None]


# For these, it is enough that each result still has exactly one token dimension.
_SAFE_BY_SHAPE = (
    ops.MATMULS
    | ops.NORMS
    | ops.REORDERINGS
    | {"cat", "repeat", "slice", "stack", "view_as_complex", "view_as_real"}
)


@dataclass
class BlockSummary:
    """What a block was seen to do."""

    result: Any  # for a few tokens. Its only tensor is the hidden state
    attention: list[AttentionCall]
    is_causal: set[bool]  # what it tells SDPA when it gets no mask
    flash_is_enabled: bool


class BlockChecker:
    """Checks the blocks of one forward pass, in their order."""

    def __init__(self, blocks: Iterable[nn.Module], on_tensor: OnTensor) -> None:
        """`on_tensor` is called with each tensor that a block computes for the tokens."""
        sizes = {
            size for block in blocks for t in (*block.parameters(), *block.buffers()) for size in t.shape
        }
        self._primes = [prime for prime in _PRIMES if all(size % prime for size in sizes if size)][:2]
        self._on_tensor = on_tensor
        self._copies: dict[int, Any] = {}  # for the second run, of the dicts that blocks share

    def check(self, block: nn.Module, run: Any, arguments: Any, shape: tuple[int, int]) -> BlockSummary:
        """Raise UnsupportedError unless the block can run on packed tokens.

        `arguments` are the args and kwargs that it has got for a batch of this shape, and `run` calls it.
        """

        def separate(value: Any) -> Any:
            is_shared = isinstance(value, MutableMapping | list)
            return self._copies.setdefault(id(value), copy.copy(value)) if is_shared else value

        name, (args, kwargs) = type(block).__name__, arguments
        again = list(map(separate, args)), {key: separate(value) for key, value in kwargs.items()}
        masked, unmasked = (_TokenwiseMode(tokens, self._on_tensor) for tokens in self._primes)
        result = masked.run_block(block, run, arguments, shape, with_mask=True)
        unmasked.run_block(block, run, again, shape, with_mask=False)
        if masked.operators != unmasked.operators:
            raise UnsupportedError(f"{name} depends on the number of tokens, or on having a mask")
        hidden = result[0] if type(result) is tuple else result
        if len(tensors_in(result)) != 1 or getattr(hidden, "shape", ())[:2] != (1, self._primes[0]):
            raise UnsupportedError(f"{name} returns more than its hidden state")
        result = map_tensors(Tensor.detach, result)  # its autograd graph would rule out a capture
        return BlockSummary(result, masked.attention, unmasked.is_causal, masked.flash_is_enabled)


class _TokenwiseMode(TorchDispatchMode):
    """Raises UnsupportedError for an operator that may mix tokens, among a prime number of them."""

    def __init__(self, tokens: int, on_tensor: OnTensor) -> None:
        super().__init__()
        self._tokens, self._on_tensor = tokens, on_tensor
        self._mask: Tensor | None = None
        self.operators: list[Any] = []  # each with its arguments, apart from tensors and the token count
        self.attention: list[AttentionCall] = []
        self.is_causal: set[bool] = set()
        self.flash_is_enabled = True

    def run_block(self, block: nn.Module, run: Any, arguments: Any, shape: Any, with_mask: bool) -> Any:
        """Call the block on a few tokens, with SDPA and transformers' experts replaced by stand-ins."""

        def shortened(tensor: Tensor) -> Any:
            if is_mask(tensor, shape):
                self._mask = tensor.new_ones(1, 1, self._tokens, self._tokens) if with_mask else None
                return self._mask
            index = torch.arange(self._tokens, device=tensor.device) % shape[1]
            return gather_positions(tensor, shape, index) if has_positions(tensor, shape) else tensor

        args, kwargs = map_arguments(shortened, arguments)
        given = [(tensor, version(tensor)) for tensor in tensors_in((args, kwargs))]
        for tensor, _ in given:
            if self._tokens in tensor.shape[1:2]:
                self._on_tensor(tensor)
        with replaced(functional, "scaled_dot_product_attention", self._attend), experts_skipped(block), self:
            result = run(*args, **kwargs)
        if any(version(t) != before for t, before in given):
            raise UnsupportedError(f"{type(block).__name__} writes into its input")
        return result

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        qkv = (query, key, value)
        if attn_mask is not self._mask or (is_causal and attn_mask is not None):
            raise UnsupportedError(f"{caller()} gives attention a bias, or another mask than the block's")
        if any(t.ndim != 4 or (t.shape[0], t.shape[2]) != (1, self._tokens) for t in qkv):
            raise UnsupportedError(f"{caller()} attends to something other than the sequence itself")
        dtype = compute_dtype(query)
        self.attention.append(AttentionCall(dtype, tuple((t.shape[1], t.shape[3]) for t in qkv), dropout_p))
        self.operators.append(("attention", scale, dropout_p))
        self.is_causal.add(is_causal)
        self.flash_is_enabled &= torch.backends.cuda.flash_sdp_enabled()
        with disable_current_modes():
            return value.new_zeros(1, self._tokens, query.shape[1], value.shape[3], dtype=dtype).transpose(
                1, 2
            )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        inputs, outputs = (
            [t for t in tree if isinstance(t, Tensor) and any(s and s % self._tokens == 0 for s in t.shape)]
            for tree in (leaves, tree_leaves(result))
        )
        if (inputs or outputs) and not self._is_tokenwise(func, args, kwargs, inputs, result):
            raise UnsupportedError(f"{caller()} mixes tokens outside attention, in `{op_name(func)}`")
        for output in outputs:
            self._on_tensor(output)
        if not func.is_view:  # autocast casts a weight only in the first run
            numbers = [x for x in leaves if isinstance(x, int | float) and x != self._tokens and x == x]
            self.operators += [(func, numbers)] if inputs or outputs else []
        return result

    def _is_tokenwise(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor], result: Any) -> bool:
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        dims = {id(tensor): self._token_dim(tensor) for tensor in (*inputs, *outputs)}
        if not outputs or None in dims.values():
            return False
        if not (name := ops.name_of(func)):
            return func.name() == LINEAR_4BIT and len(inputs) == 1 and inputs[0] is args[0]
        if not inputs:
            return name in ops.FACTORIES or name == "expand"
        if ops.is_elementwise(func) or name in _SAFE_BY_SHAPE:
            return True
        if name in ops.RESHAPES:
            before, after = (math.prod(t.shape[: dims[id(t)]]) for t in (inputs[0], outputs[0]))
            return before == after
        if name in ops.FACTORIES or (
            name in ops.LOOKUPS and inputs[0] is not args[0]
        ):  # each token's row of a table
            return name != "gather" or dims[id(inputs[0])] == args[1] % args[0].ndim
        along = ops.dims_of(func, args, kwargs)
        return bool(along) and all(dims[id(t)] not in [dim % t.ndim for dim in along] for t in inputs)

    def _token_dim(self, tensor: Tensor) -> int | None:
        """None unless exactly one dimension has the tokens, and nothing else."""
        dims = [dim for dim, size in enumerate(tensor.shape) if size and size % self._tokens == 0]
        return dims[0] if len(dims) == 1 and tensor.shape[dims[0]] == self._tokens else None


@contextlib.contextmanager
def experts_skipped(block: nn.Module) -> Iterator[None]:
    """Replace transformers' experts by the identity. They sort tokens, but compute each one on its own."""
    with contextlib.ExitStack() as stack:
        for experts in filter(hf.is_experts, block.modules()):
            stack.enter_context(
                replaced(experts, "forward", lambda hidden_states, *_, **__: hidden_states.clone())
            )
        yield
