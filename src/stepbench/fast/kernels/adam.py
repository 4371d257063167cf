"""Adam over many tensors in one launch, with every hyperparameter read from the GPU's memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK, _WARPS = 4096, 4
_TAIL_STRIDE = tl.constexpr(256)  # short, since each masked entry takes registers for its own addresses
_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@triton.jit
def _address(entry, TYPE: tl.constexpr):
    return tl.multiple_of(tl.load(entry).to(tl.pointer_type(TYPE)), 16)


@triton.jit
def _update(addresses, offsets, mask, factors):
    weights, gradients, means, squares = addresses
    scale, penalty, blend1, blend2, rate, unbias2, eps, kept = factors
    weight = tl.load(weights + offsets, mask).to(tl.float32)
    gradient = tl.load(gradients + offsets, mask).to(tl.float32) * scale + penalty * weight
    mean = tl.load(means + offsets, mask).to(tl.float32)
    square = tl.load(squares + offsets, mask).to(tl.float32)
    mean += blend1 * (gradient - mean)
    square = (1 - blend2) * square + blend2 * gradient * gradient
    tl.store(weights + offsets, weight * kept - rate * mean / (tl.sqrt(square) * unbias2 + eps), mask)
    tl.store(means + offsets, mean, mask)
    tl.store(squares + offsets, square, mask)


@triton.jit
def _factors(group, step, scale):
    """In fp64 as far as the subtractions from 1, which cancel."""
    correction1 = (1 - tl.exp(step * tl.load(group + 3))).to(tl.float32)
    correction2 = (1 - tl.exp(step * tl.load(group + 4))).to(tl.float32)
    return (
        scale,
        tl.load(group + 6).to(tl.float32),
        (1 - tl.load(group + 1)).to(tl.float32),
        (1 - tl.load(group + 2)).to(tl.float32),
        tl.load(group).to(tl.float32) / correction1,
        1 / tl.sqrt(correction2),
        tl.load(group + 5).to(tl.float32),
        (1 - tl.load(group) * tl.load(group + 7)).to(tl.float32),
    )


@triton.jit(do_not_specialize=["first_block"])
def _adam(
    rows,
    owners,
    groups,
    steps,
    scale,
    first_block,
    WEIGHT: tl.constexpr,
    GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
    STRIDE: tl.constexpr,
):
    block = first_block + tl.program_id(0)
    row = rows + 8 * tl.load(owners + block)
    size, start = tl.load(row + 4), (block - tl.load(row + 5)) * BLOCK
    step = tl.load(steps + tl.load(row + 6)).to(tl.float64)
    factors = _factors(groups + 8 * tl.load(row + 7), step, tl.load(scale))
    addresses = (
        _address(row, WEIGHT),
        _address(row + 1, GRADIENT),
        _address(row + 2, WEIGHT),
        _address(row + 3, WEIGHT),
    )
    if start + BLOCK <= size:  # without a mask, the accesses are 16 bytes wide
        for done in range(0, BLOCK, STRIDE):
            _update(addresses, start + done + tl.arange(0, STRIDE), None, factors)
    else:
        while start < size:
            offsets = start + tl.arange(0, _TAIL_STRIDE)
            _update(addresses, offsets, offsets < size, factors)
            start += _TAIL_STRIDE


def launch(tables: tuple[Tensor, ...], blocks: range, weight: torch.dtype, gradient: torch.dtype) -> None:
    """`tables` are the kernel's first five arguments.

    A line of `rows`: the addresses of weight, gradient and both averages; the size; the first block; the
    positions in `steps` and `groups`. `owners` has each block's line. A line of `groups`: the learning rate,
    both betas and their logarithms, eps, the L2 penalty and the decoupled decay.
    """
    stride = _WARPS * 32 * 16 // weight.itemsize
    constants = (_TYPES[weight], _TYPES[gradient], BLOCK, stride)
    _adam[(len(blocks),)](*tables, blocks.start, *constants, num_warps=_WARPS)
