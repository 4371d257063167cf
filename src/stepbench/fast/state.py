"""The Python values that a step reads. A graph has them baked in, so it is good only while they stay."""

import itertools
import operator
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from stepbench.fast.places import same
from stepbench.fast.reach import Reach

# By what a change adds to the tensor's name.
_OF_EVERY_TENSOR: dict[str, Callable[[Tensor], object]] = {
    "": Tensor.data_ptr,
    ".requires_grad": operator.attrgetter("requires_grad"),
    "'s gradient hook": lambda tensor: not tensor._backward_hooks and not tensor._post_accumulate_grad_hooks,
}


class State:
    def __init__(self, device: torch.device, **roots: object) -> None:
        reach = Reach(**roots)
        self._places, self.labels = reach.places, reach.tensors
        self.buffers, self.irreversible, self.names = reach.buffers, reach.irreversible, reach.names
        real = [one for one in reach.tensors if not isinstance(one, FakeTensor)]  # a trace may leave fakes
        self.tensors = [one for one in real if one.layout == torch.strided and not one.is_inference()]
        self._views = [place.live for place in self._places]
        self._values = list(itertools.chain.from_iterable(self._views))
        # A kernel gets the value of a CPU tensor, where it gets the address of a GPU's.
        by_value = [one for one in self.tensors if one.is_cpu and one.device != device]
        readings = [(what, read, self.tensors) for what, read in _OF_EVERY_TENSOR.items()]
        readings.append(("", operator.attrgetter("_version"), by_value))
        self._readings = [(what, read, ones, list(map(read, ones))) for what, read, ones in readings]

    def change(self) -> str | None:
        """The name of something that is no longer as it was found.

        Every call of the step asks, about 10,000 values, so Python code sees only those that are new objects.
        """
        old, new = self._values, list(itertools.chain.from_iterable(self._views))
        replaced = itertools.compress(itertools.count(), map(operator.is_not, old, new))
        if len(new) != len(old) or not all(same(old[at], new[at]) for at in replaced):
            return next(filter(None, (place.change() for place in self._places)), None)
        for what, read, tensors, before in self._readings:
            if (now := list(map(read, tensors))) != before:
                return self.labels[next(itertools.compress(tensors, map(operator.ne, before, now)))] + what
        return None

    def changes(self) -> Iterator[tuple[str, object]]:
        """Each Python value that is no longer as it was found, and what it is now."""
        return itertools.chain.from_iterable(place.changes() for place in self._places)

    def restore(self) -> None:
        for place in self._places:
            place.restore()
