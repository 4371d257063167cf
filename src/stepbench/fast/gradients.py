"""The gradients of one pass: autograd's, and those of linear layers that are computed beside it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stepbench.core.errors import UnsupportedError
from stepbench.fast.cuda import Lane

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
        self._updated: set[Tensor] = set()
        self.in_backward = False
        self.products = 0
        self.from_one_product: set[Tensor] = set()

    def add(self, products: Sequence[Product]) -> None:
        if not self.in_backward:
            raise UnsupportedError("the loss function takes gradients itself")
        self.products += len(products)
        # Memory is taken on the main stream, where the activations are being given back.
        jobs = [job for product in products for job in self._plan(product)]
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
            for job in jobs:
                job()
            if apply and ready:
                apply(ready)

        self._lane.run(work)

    def _plan(self, product: Product) -> Iterable[Callable[[], object]]:
        x, dy = (side.reshape(-1, side.shape[-1]) for side in (product.input, product.output_gradient))
        if product.weights:
            left, right = (x.T, dy) if product.input_major else (dy.T, x)
            matrix = self._new(product.weights, dy, (len(left), right.shape[1]))
            if matrix.dtype == dy.dtype:
                yield lambda: torch.mm(left, right, out=matrix)
            else:
                yield lambda: matrix.copy_(left @ right)
        if product.biases:
            vector = self._new(product.biases, dy, (dy.shape[1],))
            if vector.dtype == dy.dtype:
                yield lambda: torch.sum(dy, 0, out=vector)
            else:
                yield lambda: vector.copy_(dy.sum(0))

    def _new(self, weights: Sequence[Tensor], like: Tensor, shape: tuple[int, ...]) -> Tensor:
        whole, start = like.new_empty(shape, dtype=like.dtype if self._any_dtype else weights[0].dtype), 0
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
            parts = self._parts.pop(weight, [])
            if weight.grad is not None:
                parts.insert(0, weight.grad)
                weight.grad = None
            elif len(parts) == 1:
                self.from_one_product.add(weight)
            if len(parts) > 1:
                parts.sort(key=lambda part: part.is_sparse)
                total = parts[0].to(weight.dtype)
                for part in parts[1:]:
                    total.add_(part)
                found[weight] = total
            elif parts:
                found[weight] = parts[0]
        self._require_not_updated(found)
        return found

    def _require_not_updated(self, weights: Iterable[Tensor]) -> None:
        if not self._updated.isdisjoint(weights):
            raise UnsupportedError("the backward pass differs from one call to the next")
