"""Embeddings whose gradient is a few rows, added to what a tied head has computed.

Autograd would fill a second table with them, and then add the two tables.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stepbench.fast.gradients import Gradients
from stepbench.fast.patching import replaced


@contextlib.contextmanager
def by_rows(modules: Iterable[nn.Module], gradients: Gradients) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # The rows are added by atomic operations, in no fixed order.
        for table in () if torch.are_deterministic_algorithms_enabled() else filter(_is_plain, modules):
            stack.enter_context(replaced(table, "forward", functools.partial(_forward, table, gradients)))
        yield


def _is_plain(table: nn.Module) -> bool:
    if type(table) is not nn.Embedding or "forward" in vars(table):
        return False
    return not (table.sparse or table.scale_grad_by_freq or table.max_norm is not None)


def _forward(table: Any, gradients: Gradients, input: Tensor) -> Tensor:
    weight = table.weight
    # A narrower type would be rounded after every row.
    if not (isinstance(weight, nn.Parameter) and weight.requires_grad and weight.dtype == torch.float32):
        return nn.Embedding.forward(table, input)
    gradients.looked_up.add(weight)
    return _Lookup.apply(weight, input, table.padding_idx, gradients)  # type: ignore[no-any-return]


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int | None, gradients: Gradients) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight, ctx.padding, ctx.gradients = weight, padding, gradients
        return functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, ...]:
        ids, rows = ctx.saved_tensors[0].flatten(), upstream.reshape(-1, upstream.shape[-1])
        if ctx.padding is not None:
            rows = torch.where((ids == ctx.padding % len(ctx.weight))[:, None], 0, rows)
        ctx.gradients.add_rows(ctx.weight, ids, rows)
        return (None,) * 4
