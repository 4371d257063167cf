"""What is known of tensors' values, and what to do where an operator needs more."""

import enum
import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stepbench.core.errors import UnsupportedError
from stepbench.core.folders import OUR_FOLDER
from stepbench.forecast.phantoms import Layout
from stepbench.meters.dispatch import has_mask
from stepbench.meters.source_lines import MACHINERY, TORCH_FOLDER, quoted_caller

aten = torch.ops.aten
# What these read steers arithmetic alone, and no size.
_HARMLESS_READERS = (
    *(TORCH_FOLDER + name for name in ("nn/init.py", "optim/")),
    OUR_FOLDER + "fast/snapshot.py",
)

_FEW_FLOATS = 2**12
_MOST_FLOATS = 2**22
_MOST_ENTRIES = 2**25
_MOST_BYTES = 2**29  # of all real tensors together, beyond which only integers stay real


class Values(enum.IntEnum):
    UNKNOWN = 0
    ASSUMED = 1  # they follow from a choice that was taken to be even
    DRAWN = 2  # at random, so another step has others
    KNOWN = 3


def is_harmless_read() -> bool:
    for frame in reversed(traceback.extract_stack()):
        if frame.filename.startswith(_HARMLESS_READERS):
            return True
        if not frame.filename.startswith(MACHINERY):
            break
    return False


def unknown_values() -> UnsupportedError:
    return UnsupportedError(
        f"{quoted_caller()} reads a tensor's values, and an estimate has only its shape. "
        "Leave that out of the step, or measure it with `stepbench run`."
    )


def worth_computing(output: Layout, on_gpu: bool, blank: bool, real_bytes: int) -> bool:
    """Ids, masks and positions stay real, so that the model takes the branches of a real run.

    So does data that is being prepared on the host. `blank` is for memory that weights or state will fill.
    """
    entries = math.prod(output.size)
    if entries <= _FEW_FLOATS:
        return True
    if not (output.dtype.is_floating_point or output.dtype.is_complex):
        return entries <= _MOST_ENTRIES and real_bytes < 2 * _MOST_BYTES
    most = _MOST_FLOATS if on_gpu else _MOST_ENTRIES
    return not blank and entries <= most and real_bytes < _MOST_BYTES


def even_choice(func: Any, args: Sequence[Any], chosen: Layout) -> torch.Tensor | None:
    """The indices of a top-k or an argmax that go round all choices in turn, as a balanced router's do."""
    scores, packet = args[0], func.overloadpacket
    if not scores.ndim or math.prod(chosen.size) > _MOST_ENTRIES:
        return None
    position = 2 if packet is aten.topk else 1
    dim = args[position] if len(args) > position else -1 if packet is aten.topk else None
    if dim is None:
        return None
    size = list(scores.shape)
    choices = size.pop(dim)
    count = args[1] if packet is aten.topk else 1
    turns = torch.arange(math.prod(size) * count).remainder_(choices)
    return turns.view(*size, count).movedim(-1, dim).reshape(chosen.size).contiguous()


CHOOSERS = (aten.topk.default, aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim)

IsKnown = Callable[[torch.Tensor], bool]


def with_plain_sizes(func: Any, args: Sequence[Any], is_known: IsKnown) -> tuple[Any, Sequence[Any]]:
    """A call that gives the same shape, with numbers in place of known masks and lengths."""
    if func is aten._ctc_loss.Tensor and is_known(args[3]):
        return aten._ctc_loss.default, (*args[:2], [], args[3].tolist())
    if func is aten.masked_select.default and is_known(args[1]):
        source, mask = torch.broadcast_tensors(*args)
        return aten.new_empty.default, (source, [int(mask.count_nonzero())])
    if func is not aten.index.Tensor:
        return func, args
    indices: list[torch.Tensor | None] = []
    for index in args[1]:
        if index is None or not has_mask([index]):
            indices.append(index)
        elif is_known(index):
            indices += [torch.zeros((), dtype=torch.long).expand(int(index.count_nonzero()))] * index.ndim
        else:
            raise unknown_values()
    return func, (args[0], indices)
