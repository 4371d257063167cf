"""One uncompiled forward pass that finds what a rehearsal must undo, and what a replay would miss."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stepbench.meters.dispatch import talks_to_ranks, written
from stepbench.meters.source_lines import caller

aten = torch.ops.aten


class Survey(TorchDispatchMode):
    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._by_address = {address: tensor for tensor in tensors if (address := _address(tensor))}
        self._uses = Counter[int]()
        self._uniform: list[Tensor] = []
        self.overwritten: dict[Tensor, Tensor] = {}  # with the values from before
        self.host_draw: str | None = None  # where a number drawn on the CPU has an effect
        self.collective: str | None = None  # where it talks to other ranks

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for target in written(func, args, kwargs):
            owner = self._by_address.get(_address(target))
            if owner is not None and owner not in self.overwritten:
                self.overwritten[owner] = owner.detach().clone()
        if talks_to_ranks(func):
            self.collective = self.collective or caller()
        if not func.is_view:
            self._uses.update(map(_address, tree_leaves((args, kwargs))))
        result = func(*args, **kwargs)
        if self._device.type != "cpu":
            self._follow_draws(func, args, result)
        return result

    def uses(self, tensor: Tensor) -> int:
        return self._uses[_address(tensor)]

    def _follow_draws(self, func: Any, args: Sequence[Any], result: Any) -> None:
        """LayerDrop draws a number even when its rate is 0, and then no draw can change the outcome."""
        drawn = (
            torch.Tag.nondeterministic_seeded in func.tags and isinstance(result, Tensor) and result.is_cpu
        )
        uses_draw = any(leaf is draw for leaf in tree_leaves(args) for draw in self._uniform)
        if (drawn and func is aten.rand.default) or (uses_draw and func is aten.detach.default):
            self._uniform.append(result)
        elif drawn or (uses_draw and not (func is aten.lt.Scalar and args[1] <= 0)):
            self.host_draw = self.host_draw or caller()


def _address(value: Any) -> int:
    """Of a tensor's memory, which several storages may share. 0 for all that has none of its own."""
    plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if plain else 0
