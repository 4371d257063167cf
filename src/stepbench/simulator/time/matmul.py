"""The time of an operator with matmuls: its kernels from `gemm`, and the copies that they need."""

import math

from stepbench.base.gpus import Datasheet
from stepbench.compat.low_precision import LINEAR_4BIT
from stepbench.simulator.time.gemm import ALIGNED, gemm_seconds, has_own_fit
from stepbench.simulator.time.memory_bound import stream_seconds
from stepbench.simulator.time.records import Operand, OpRecord
from stepbench.simulator.time.roofline import precision_of

# The names that operators give their two matrices. Where `self` is not one of them, it is added.
_MATRICES = ("mat1", "mat2"), ("batch1", "batch2"), ("self", "mat2"), ("input", "weight")
# Hopper's TF32 instructions need K innermost. This is the measured cost of each other operand.
_TF32_TRANSPOSED = 1.33
_GROUP_TILE = 128  # rows, in the grouped kernel


def seconds(op: OpRecord, gpu: Datasheet) -> float:
    """Return the time of the operator's kernels."""
    if op.name == LINEAR_4BIT:
        return _four_bit(op, gpu)
    names = next((pair for pair in _MATRICES if all(_is_matrix(op.arguments.get(key)) for key in pair)), None)
    if names is None:
        return _unknown(op, gpu)
    left, right = (op.arguments[name] for name in names)
    if "grouped_mm" in op.name:
        return _grouped(op, gpu, left, right)
    (*batch, m, k), n, result = left.shape, right.shape[-1], op.writes[0]
    copies = [matrix for matrix in (left, right) if _needs_copy(matrix)]
    alignment = math.gcd(*map(_alignment, (left, right, result))) if min(m, n, k) > 1 else ALIGNED
    nbytes = left.nbytes + right.nbytes + result.nbytes
    # A bias vector is added in the kernel. A matrix is first copied into the result, which the kernel reads.
    if "self" not in names and _is_matrix(op.arguments.get("self")) and op.arguments.get("beta", 1):
        nbytes += result.nbytes
        copies += [] if op.name.endswith("_") else [op.arguments["self"]]
    copying = sum(stream_seconds(part.nbytes + part.numel * part.dtype.itemsize, gpu) for part in copies)
    precision = precision_of(op)
    multiplying = gemm_seconds(gpu, m, n, k, math.prod(batch), precision, alignment, nbytes)
    if precision == "tf32" and gpu.capability[0] == 9 and alignment == ALIGNED:
        multiplying *= _TF32_TRANSPOSED ** ((left.stride[-1] != 1) + (right.stride[-2] != 1))
    return copying + multiplying


def is_measured(gpu: Datasheet, precision: str = "bf16") -> bool:
    """Whether the coefficients for this precision are fitted to this GPU's own kernels."""
    return has_own_fit(gpu, precision)


def _is_matrix(value: object) -> bool:
    return isinstance(value, Operand) and len(value.shape) >= 2


def _needs_copy(matrix: Operand) -> bool:
    """Whether cuBLAS cannot use its strides: it needs one of 1, and cannot read an expanded gradient."""
    strides = matrix.stride[-2:]
    return min(matrix.shape[-2:]) > 1 and (1 not in strides or 0 in strides)


def _alignment(matrix: Operand) -> int:
    """Return the bytes to which all rows are aligned, or all columns if the matrix is transposed."""
    if _needs_copy(matrix):
        elements = matrix.shape[-1]
    else:
        length = matrix.shape[-1 if matrix.stride[-1] == 1 else -2]
        strides = (
            step for size, step in zip(matrix.shape, matrix.stride, strict=True) if min(size, step) > 1
        )
        elements = math.gcd(length, *strides)
    return math.gcd(elements * matrix.dtype.itemsize, ALIGNED)


def _grouped(op: OpRecord, gpu: Datasheet, left: Operand, right: Operand) -> float:
    """Return the time of one matmul for each expert, with the tokens shared evenly among them."""
    precision, offsets = precision_of(op), op.arguments.get("offs")
    groups = max(1, offsets.numel if offsets else left.shape[0])
    shape = [left.shape[-2], right.shape[-1], left.shape[-1]]
    ragged = {(2, 3): 0, (3, 2): 1, (2, 2): 2}.get((len(left.shape), len(right.shape)))
    if ragged is not None:
        shape[ragged] = math.ceil(shape[ragged] / groups)
    m, n, k = shape
    if op.name.endswith("backward"):  # transformers' loop, which first fills both gradients with zeros
        both = gemm_seconds(gpu, m, k, n, 1, precision) + gemm_seconds(gpu, k, n, m, 1, precision)
        return groups * both + sum(stream_seconds(gradient.nbytes, gpu) for gradient in op.writes)
    if "fallback" in op.name or gpu.capability[0] not in (9, 10) or precision not in ("bf16", "fp8"):
        return groups * gemm_seconds(gpu, m, n, k, 1, precision)  # torch loops too, if it has no kernel
    setup = stream_seconds(0, gpu)  # a kernel that turns the offsets into shapes and pointers
    if ragged == 0:  # real groups are never quite even, so on average half of each one's last tile is empty
        m, groups = groups * max(m + _GROUP_TILE // 2, _GROUP_TILE), 1
    return setup + gemm_seconds(gpu, m, n, k, groups, precision, ALIGNED, op.nbytes)


def _four_bit(op: OpRecord, gpu: Datasheet) -> float:
    """Return the time to dequantize the weight, and multiply by it.

    Up to 1,536 tokens, bitsandbytes may choose a fused kernel instead, where it expects that to be quicker.
    """
    (n, k), result = op.arguments["shapeB"], op.writes[0]
    dequantizing = stream_seconds(n * k * (0.5 + result.dtype.itemsize), gpu)
    return dequantizing + gemm_seconds(gpu, result.numel // n, n, k, 1, precision_of(op))


def _unknown(op: OpRecord, gpu: Datasheet) -> float:
    """Return the time of a square matmul with the same FLOPs and bytes."""
    side = math.ceil((op.flops / 2) ** (1 / 3))
    return gemm_seconds(gpu, side, side, side, 1, precision_of(op), ALIGNED, op.nbytes)
