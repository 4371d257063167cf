"""`dequantize`: unpack bitsandbytes' NF4 weights with a kernel that runs at the memory's bandwidth.

QLoRA unpacks every weight for each of its matmuls, which is a quarter of a step with few tokens. The kernel
of bitsandbytes is bound by its arithmetic. Ours (kernels/dequantize.py) gives the same bits.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from stepbench.base.patches import patched
from stepbench.compat import bitsandbytes_cuda
from stepbench.fast.ops.low_precision_layers import is_frozen_4bit
from stepbench.fast.techniques.technique import Pass, Requires, Technique
from stepbench.meters.clock import on_device

_NOT_CALLED = "bitsandbytes unpacked no NF4 weight for this batch"


@functools.cache
def _nf4_values(device: torch.device) -> Tensor:
    values: Tensor = sys.modules["bitsandbytes.functional"].get_4bit_type("nf4", device)
    return values


def _apply(current: Pass) -> AbstractContextManager[object]:
    from stepbench.fast.kernels import dequantize as kernel

    def unpack(
        theirs: Callable[..., None],
        packed: Tensor,
        scales: Tensor,
        block_size: int,
        kind: str,
        dtype: torch.dtype,
        out: Tensor,
    ) -> None:
        if kind != "nf4" or not kernel.supports(packed, scales, out):
            theirs(packed, scales, block_size, kind, dtype, out)
            return
        current.state["dequantized"] = True
        with on_device(out.device):
            kernel.launch(packed, scales, _nf4_values(out.device), block_size, out)

    return patched(bitsandbytes_cuda.dequantize_patches(unpack))


TECHNIQUE = Technique(
    name="dequantize",
    summary="unpacks NF4 weights with a quicker kernel than that of bitsandbytes, to the same bits",
    fallback_order=5,
    requires=Requires.GPU | Requires.TRITON,
    is_offered=lambda config: any(map(is_frozen_4bit, config.model.parameters())),
    apply=_apply,
    unused_reason=lambda current: None if "dequantized" in current.state else _NOT_CALLED,
)
