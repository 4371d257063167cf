"""A batch of sequences with different lengths: finding its padding, and extending it to a bucket's length."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from stepbench.fast.recording.tape import Input
from stepbench.fast.unpadding.buckets import Sizes

MASK, POSITIONS = "attention_mask", "position_ids"
SHORTEST = 4  # of the samples
_IGNORED_LABEL = -100

Positions = npt.NDArray[np.bool_]  # [rows, length]


def per_token_tensors(batch: Any) -> dict[str, Tensor]:
    """The batch's tensors of shape [rows, length, ...], by key. Empty unless it has a collator's keys."""
    if not isinstance(batch, Mapping):
        return {}
    tensors = {key: value for key, value in batch.items() if isinstance(key, str) and type(value) is Tensor}
    first = next((tensors[key] for key in ("input_ids", MASK) if key in tensors), None)
    if (
        first is None
        or first.layout != torch.strided
        or first.is_nested
        or first.ndim != 2
        or not first.numel()
    ):
        return {}
    if MASK in tensors and tensors[MASK].shape != first.shape:
        return {}
    return {key: tensor for key, tensor in tensors.items() if tensor.shape[:2] == first.shape}


class RaggedBatch:
    """The inputs of a tape, of which some have a value for each token.

    Positions are worked out in NumPy. That runs in every step, and torch takes several times as long for it.
    """

    def __init__(self, inputs: Sequence[Input], keys: dict[int, str], fills: dict[str, float]) -> None:
        """`keys` has the batch's key for each such input, by its position. It must not be empty.

        `fills` has the value that each is extended with.
        """
        self.inputs, self.keys, self.fills = inputs, keys, fills
        self._by_key = {key: inputs[at].tensor for at, key in keys.items()}
        self.rows, self.length = next(iter(self._by_key.values())).shape[:2]
        self.has_mask = MASK in self._by_key
        # transformers tells packed sequences apart by their positions, but only if there is no mask.
        self.is_packed = not self.has_mask and POSITIONS in self._by_key and self._by_key[POSITIONS].ndim == 2

    @classmethod
    def among(cls, inputs: Sequence[Input], tensors: dict[str, Tensor]) -> "RaggedBatch | None":
        """The batch that these tensors make among a tape's inputs, or None if the tape reads none of them."""
        names = {id(tensor): key for key, tensor in reversed(tensors.items())}
        keys = {at: names[id(inp.tensor)] for at, inp in enumerate(inputs) if id(inp.tensor) in names}
        return cls(inputs, keys, {}) if keys else None

    @functools.cached_property
    def real(self) -> Positions:
        """Which positions are not padding."""
        if self.has_mask:
            return self._by_key[MASK].cpu().bool().numpy().copy()
        return np.ones((self.rows, self.length), bool)

    @functools.cached_property
    def starts(self) -> Positions:
        """Which of the real positions start a sequence, or follow padding within one."""
        starts = self.real.copy()
        if self.is_packed:
            starts[:, 1:] &= (self._by_key[POSITIONS].cpu().diff() != 1).numpy()
        else:
            starts[:, 1:] &= ~self.real[:, :-1]
        return starts

    def is_dense(self) -> bool:
        """Whether each row is one whole sequence."""
        if not (self.has_mask or self.is_packed):
            return True
        return bool(self.real.all() and not self.starts[:, 1:].any())

    def sequence_lengths(self) -> list[int]:
        """The length of each sequence. Empty if padding lies within one, which offsets cannot describe."""
        if not self.is_packed and (self.starts.sum(1) > 1).any():
            return []
        starts = self.starts[self.real]
        return [*np.diff(np.flatnonzero(starts), append=len(starts)).tolist()]

    def sizes(self, kept: Positions, lengths: list[int]) -> Sizes:
        """The sizes for packing these positions. `lengths` are their sequences', if offsets describe them."""
        tokens, longest = max(int(kept.sum()), 1), max(lengths, default=self.length)
        return Sizes(self.rows, self.length, tokens, len(lengths), longest)

    def kept_choices(self) -> Iterator[Positions]:
        """Sets of positions to compute, from the smallest to the largest.

        After the real ones comes the last position of left padding too, since a causal model predicts the
        first label from it. The largest has all positions, and so only gives the batch a bucket's shapes.
        """
        yield (real := self.real)
        wider = real.copy()
        wider[:, :-1] |= real[:, 1:]
        if not np.array_equal(wider, real):
            yield wider
        if not wider.all():
            yield np.ones_like(real)

    def fill_choices(self, pad_id: int) -> list[dict[str, float]]:
        """Values to extend the tensors with, for an analysis to try in turn.

        They are those of the batch's own padding. Labels first get the usual ignored one, since the batch
        may have no padding, or may have labels on it.
        """
        usual = {key: pad_id if key == "input_ids" else 0.0 for key in self._by_key}
        labels = {key: _IGNORED_LABEL for key, tensor in self._by_key.items() if _is_labels(key, tensor)}
        is_padding = torch.from_numpy(~self.real)
        padding = {
            key: t.cpu()[is_padding] for key, t in self._by_key.items() if t.ndim == 2 and key != POSITIONS
        }
        own = usual | {key: values[-1].item() for key, values in padding.items() if len(values)}
        return [own | labels] if own == own | labels else [own | labels, own]

    def extended(self, length: int) -> "RaggedBatch":
        """The batch with more padding on the right, as a collator would add it."""

        def extend(key: str, tensor: Tensor) -> Tensor:
            longer = tensor.new_full((self.rows, length, *tensor.shape[2:]), self.fills[key])
            longer[:, : self.length] = tensor
            return longer

        return self.with_tensors({key: extend(key, _on_host(t)) for key, t in self._by_key.items()})

    def sample(self, length: int) -> "RaggedBatch":
        """A batch for trial runs, without padding and with a label everywhere."""
        real = torch.from_numpy(self.real)
        row = int(real.sum(1).argmax())
        columns = real[row].nonzero()[:, 0] if real.any() else torch.zeros(1, dtype=torch.long, device="cpu")
        columns = columns[torch.arange(-length, 0, device="cpu") % len(columns)]  # a prompt has no loss

        def repeat(key: str, tensor: Tensor) -> Tensor:
            one = _on_host(tensor)[row, columns]
            one = (
                torch.ones_like(one)
                if key == MASK
                else one.masked_fill(one == _IGNORED_LABEL, 0)
                if one.dtype == torch.long
                else one
            )
            return one.expand(self.rows, *one.shape).clone()

        return self.with_tensors({key: repeat(key, tensor) for key, tensor in self._by_key.items()})

    def with_row(self, key: str, values: Tensor) -> "RaggedBatch":
        """The batch with these values in each row of one tensor, if it has that tensor."""
        if key not in self._by_key or self._by_key[key].ndim != 2:
            return self
        return self.with_tensors(self._by_key | {key: torch.empty_like(self._by_key[key]).copy_(values)})

    def with_tensors(self, tensors: dict[str, Tensor]) -> "RaggedBatch":
        inputs = list(self.inputs)
        for at, key in self.keys.items():
            inputs[at] = Input(tensors[key], upload=tensors[key].is_cpu, in_batch=True)
        return RaggedBatch(inputs, self.keys, self.fills)


def _is_labels(key: str, tensor: Tensor) -> bool:
    return ("label" in key or "target" in key) and tensor.dtype == torch.long


def _on_host(tensor: Tensor) -> Tensor:
    """Ids and masks are small, and the checks that read them are quickest on the CPU."""
    return tensor.cpu() if tensor.ndim == 2 else tensor
