"""Seeded noise laid over tensors a chunk at a time: to project them, and to fill or shake them.

The same seed, position and size give the same noise in every process, so tensors can be compared
across processes without keeping them.
"""

import random
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch

from stepbench.core.sketch_table import PROJECTIONS, Table
from stepbench.meters import shards

# Large enough to keep a GPU busy; small enough to stay in a CPU's cache.
_CHUNK = {"cuda": PROJECTIONS << 19, "cpu": PROJECTIONS << 14}


class Noise:
    def __init__(self, device: torch.device, seed: int) -> None:
        self._chunk = _CHUNK[device.type]
        generator = torch.Generator(device).manual_seed(seed)
        self._normal = torch.randn(2 * self._chunk, generator=generator, device=device, dtype=torch.float32)
        self._signs = torch.where(self._normal < 0, -1.0, 1.0)

    def sketch(self, tensors: Mapping[int, torch.Tensor | None]) -> Table:
        """A line for each tensor, by its position: its norm, then sums of its entries with random signs.

        The distance between two lines' sums estimates the distance between the tensors.
        """
        lines = torch.zeros(len(tensors), 1 + PROJECTIONS, dtype=torch.float64, device=self._normal.device)
        for line, (position, tensor) in zip(lines, tensors.items(), strict=True):
            if tensor is None:
                continue
            flat = _real(shards.whole(tensor).to_dense()).reshape(-1)
            for chunk, window in self._windows(flat, f"sketch {position}"):
                signed = chunk.to(self._signs.device, torch.float32) * self._signs[window]
                if spare := -len(signed) % PROJECTIONS:
                    signed = torch.nn.functional.pad(signed, (0, spare))
                line[1:] += signed.view(-1, PROJECTIONS).sum(0)
                line[0] += signed.square_().sum()
        lines[:, 0].sqrt_()
        return np.array(lines.tolist(), dtype=np.float64).reshape(-1, 1 + PROJECTIONS)

    def rewrite(
        self, tensor: torch.Tensor, label: str, change: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    ) -> None:
        """Replace the entries, in place, by `change(entries, standard normal noise)`."""
        with shards.editing(tensor) as entries:
            target = _real(entries)
            flat = target.reshape(-1)
            for chunk, window in self._windows(flat, label):
                chunk.copy_(change(chunk, self._normal[window].to(chunk.device)))
            if not target.is_contiguous():
                target.copy_(flat.view(target.shape))

    def _windows(self, flat: torch.Tensor, label: str) -> Iterator[tuple[torch.Tensor, slice]]:
        offsets = random.Random(label)
        for chunk in flat.split(self._chunk):
            start = offsets.randrange(0, self._chunk, 4)  # aligned for vector loads
            yield chunk, slice(start, start + len(chunk))


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
