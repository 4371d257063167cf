"""The graph's own copy of the batch, which each call fills from the caller's."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path

from stepbench.core.errors import UsageError
from stepbench.fast import batches
from stepbench.graph.layouts import span
from stepbench.graph.program import Program
from stepbench.workloads.trees import move, tensors_in


class Feed:
    def __init__(self, batch: Any, device: torch.device) -> None:
        self._signature = batches.signature(batch)
        self.batch = move(batch, device)
        self._own = tensors_in(self.batch)
        self._written: list[int] = []

    def follow(self, program: Program) -> None:
        written = program.written_storages()
        inputs = (one for one in program.inputs if one.kind == "batch")
        self._written = [at for at, one in enumerate(inputs) if one.value.storage in written]

    def load(self, batch: Any) -> list[Tensor]:
        """Returns the caller's tensors, for `give_back`."""
        if type(batch) is type(self.batch) is dict and batch.keys() == self.batch.keys():
            batch = {key: batch[key] for key in self.batch}
        if batches.signature(batch) != self._signature:
            raise UsageError(f"this batch breaks the trace: {_difference(self.batch, batch)}")
        given = tensors_in(batch)
        for at in self._written:
            if sum(_overlap(given[at], other) for other in given) > 1:
                raise UsageError(
                    "this batch breaks the trace: the step writes into a tensor that shares its memory with "
                    "another of the batch. Clone one of them."
                )
        for own, theirs in zip(self._own, given, strict=True):
            batches.load(own, theirs)
        return given

    def give_back(self, given: list[Tensor]) -> None:
        """What the step has written into its batch, such as a recurrent state."""
        for at in self._written:
            if given[at].device == self._own[at].device:
                given[at].copy_(self._own[at])


def _overlap(one: Tensor, other: Tensor) -> bool:
    def end(tensor: Tensor) -> int:
        return tensor.data_ptr() + span(tensor) * tensor.itemsize

    return one.device == other.device and one.data_ptr() < end(other) and other.data_ptr() < end(one)


def _difference(traced: Any, given: Any) -> str:
    def described(batch: Any) -> dict[str, Any]:
        leaves = tree_flatten_with_path(dict(batch) if hasattr(batch, "keys") else batch)[0]
        return {f"batch{keystr(path)}": leaf for path, leaf in leaves}

    then, now = described(traced), described(given)
    for name in (*then, *now):
        old, new = (_describe(side[name]) if name in side else "absent" for side in (then, now))
        if old != new:
            advice = "Trace the step again for such batches."
            if name in then and name in now:
                advice = "A graph has fixed shapes and types, so pad the batch or trace the step again."
                if not tensors_in(then[name]):
                    advice = "A graph has plain values baked in, so make it a tensor or leave it out."
            return f"{name} was {old}, and is {new}. {advice}"
    return "its containers, or the order of its keys, are not those of the traced one."


def _describe(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
    if held := tensors_in(leaf):
        return f"{type(leaf).__name__}({', '.join(map(_describe, held))})"
    return f"{leaf!r:.60}"
