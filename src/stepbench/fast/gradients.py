"""The gradients of one pass: autograd's, and those of linear layers and embeddings, which bypass it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stepbench.core.errors import UnsupportedError
from stepbench.fast.cuda import Lane
from stepbench.fast.products import multiply, sum_columns

ByWeight = dict[Tensor, Tensor]


@dataclass
class Product:
    """One matrix product of a backward pass. Merged layers lie side by side in `output_gradient`."""

    weights: Sequence[Tensor]
    biases: Sequence[Tensor]
    input: Tensor
    output_gradient: Tensor
    input_major: bool = False  # the weight is [in, out], as in addmm


@dataclass
class EarlyUpdate:
    weights: Collection[Tensor]  # those whose whole gradient is one product's
    apply: Callable[[ByWeight], None]


class Gradients:
    def __init__(self, lane: Lane, any_dtype: bool = False, early: EarlyUpdate | None = None) -> None:
        """With `any_dtype`, gradients need not have their weights' type."""
        self._lane, self._any_dtype, self._early = lane, any_dtype, early
        self._parts: dict[Tensor, list[Tensor]] = {}
        self._rows: dict[Tensor, list[tuple[Tensor, Tensor]]] = {}
        self._updated: set[Tensor] = set()
        self.looked_up: set[Tensor] = set()
        self.in_backward = False
        self.products = 0
        self.from_one_product: set[Tensor] = set()

    def add(self, products: Sequence[Product]) -> None:
        self._require_backward()
        self.products += len(products)
        # Memory is taken on the main stream, where the activations are being given back.
        matrices, vectors = [], []
        for product in products:
            x, dy = (side.reshape(-1, side.shape[-1]) for side in (product.input, product.output_gradient))
            if product.weights:
                left, right = (x.T, dy) if product.input_major else (dy.T, x)
                matrices.append((left, right, self._new(product.weights, dy, (len(left), right.shape[1]))))
            if product.biases:
                vectors.append((dy, self._new(product.biases, dy, (dy.shape[1],))))
        ready = {
            weight: self._parts.pop(weight)[0]
            for product in products
            for weight in (*product.weights, *product.biases)
            if self._early and weight in self._early.weights and weight in self._parts
        }
        self._require_not_updated(ready)
        self._updated.update(ready)
        apply = self._early.apply if self._early else None

        def work() -> None:
            sum_columns(vectors)
            for left, right, matrix in matrices:
                multiply(left, right, matrix)
            if apply and ready:
                apply(ready)

        self._lane.run(work)

    def add_rows(self, table: Tensor, ids: Tensor, rows: Tensor) -> None:
        self._require_backward()
        self._rows.setdefault(table, []).append((ids, rows))

    def _require_backward(self) -> None:
        if not self.in_backward:
            raise UnsupportedError("the loss function takes gradients itself")

    def _new(self, weights: Sequence[Tensor], like: Tensor, shape: tuple[int, ...]) -> Tensor:
        narrow = self._any_dtype and self.looked_up.isdisjoint(weights)
        whole, start = like.new_empty(shape, dtype=like.dtype if narrow else weights[0].dtype), 0
        for weight in weights:
            self._parts.setdefault(weight, []).append(whole[start : start + len(weight)])
            start += len(weight)
        return whole

    def join(self) -> None:
        self._lane.join()

    def collect(self, weights: Iterable[Tensor]) -> ByWeight:
        """After the backward pass. It takes the gradients out of the weights."""
        self.join()
        found = {}
        for weight in weights:
            parts, rows = self._parts.pop(weight, []), self._rows.pop(weight, [])
            if weight.grad is not None:
                parts.insert(0, weight.grad)
                weight.grad = None
            elif len(parts) == 1 and not rows:
                self.from_one_product.add(weight)
            if parts or rows:
                found[weight] = _total(weight, parts, rows)
        if self._parts or self._rows:
            raise UnsupportedError("a layer runs with a weight that is not its own parameter")
        self._require_not_updated(found)
        return found

    def _require_not_updated(self, weights: Iterable[Tensor]) -> None:
        if not self._updated.isdisjoint(weights):
            raise UnsupportedError("the backward pass differs from one call to the next")


def _total(weight: Tensor, parts: list[Tensor], rows: list[tuple[Tensor, Tensor]]) -> Tensor:
    if len(parts) == 1 and not rows:
        return parts[0]
    parts.sort(key=lambda part: part.is_sparse)
    if rows and (not parts or parts[0].is_sparse):
        parts.insert(0, torch.zeros_like(weight))
    total = parts[0].to(weight.dtype)
    for part in parts[1:]:
        total.add_(part)
    for ids, values in rows:
        total.index_add_(0, ids, values)
    return total
