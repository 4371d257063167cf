"""The time of a convolution or of its gradients, by the algorithm that `convolutions` names for each pass.

An implicit GEMM is a matmul that gathers its operands as it goes. `gemm` gives its tiles and waves:

    pass    m                        n                  k
    fprop   batch * output pixels    filters            taps * channels
    dgrad   batch * input pixels     channels           taps * filters / strides
    wgrad   filters                  taps * channels    batch * output pixels, split among the SMs

    seconds = matmul + (slowdown - 1) * matmul without its memory traffic + copies to and from channels-last

A depthwise convolution uses no tensor cores, and its time is that of a memory-bound kernel with

    cycles = elements * (per element + taps * per tap)

Where cuDNN has a further algorithm, we take the quicker of that and the implicit GEMM.
"""

import functools
import math
from collections.abc import Mapping

from stepbench.base.gpus import Datasheet
from stepbench.base.numbers import round_up
from stepbench.simulator import convolutions
from stepbench.simulator.convolutions import Convolution, Pass, Strided
from stepbench.simulator.time import fitted, memory_bound
from stepbench.simulator.time.gemm import family_of, gemm_seconds
from stepbench.simulator.time.launches import Launch
from stepbench.simulator.time.records import Operand, OpRecord
from stepbench.simulator.time.roofline import peak_flops_per_s, precision_of

Terms = Mapping[str, float]  # coefficients/convolution.json explains them

_K_STEP_BYTES = 16  # tensor cores take at least this much of one tap's channels at a time
_NARROW_TILES = (256, 64), (256, 32), (256, 16), (64, 256), (32, 256), (16, 256)  # for few filters
_TILE = 128
_LEAST_GROUP = 32  # cuDNN joins narrower groups, and multiplies by the zeros between them too
_LEAST_SPLIT = 256


def seconds(op: OpRecord, gpu: Datasheet) -> float:
    """Return the time of the operator's kernels."""
    conv, names = described(op)
    return sum(_fitted_seconds(conv, name, gpu) for name in names) + other_seconds(op, conv, gpu)


def described(op: OpRecord) -> tuple[Convolution, list[Pass]]:
    """Return the operator's convolution, and the passes of it that the operator runs."""
    given = op.arguments
    conv = convolutions.describe(
        Strided(given["input"].shape, given["input"].stride),
        Strided(given["weight"].shape, given["weight"].stride),
        _output(op).shape,
        given["stride"],
        given["dilation"],
        given["transposed"],
        given["groups"],
        precision_of(op),
    )
    return conv, convolutions.passes(conv, given.get("output_mask"))


def other_seconds(op: OpRecord, conv: Convolution, gpu: Datasheet) -> float:
    """Return the time of PyTorch's own kernels: the bias or its gradient, and copies into cuDNN's layout."""
    given, output = op.arguments, _output(op)
    kernels = [
        OpRecord("copy_", "kernel", {}, (operand,), (operand.contiguous(conv.is_channels_last),))
        for operand in (given["input"], given.get("grad_output"))
        if operand and _is_image(operand) and _is_channels_last(operand) != conv.is_channels_last
    ]
    pixels = range(2, len(output.shape))
    bias = output._replace(shape=(1, output.shape[1], *(1 for _ in pixels))).contiguous()
    if given.get("bias") and convolutions.algorithm(conv, "fprop") != "native depthwise":
        kernels.append(OpRecord("add_", "kernel", {}, (output, bias), (output,)))
    if "output_mask" in given and given["output_mask"][2]:
        kernels.append(OpRecord("sum", "kernel", {"dim": (0, *pixels)}, (output,), (bias,)))
    return sum(memory_bound.seconds(kernel, gpu) for kernel in kernels)


def pass_seconds(conv: Convolution, name: Pass, gpu: Datasheet, terms: Terms) -> float:
    """Evaluate the module's formulas for one pass."""
    if conv.precision != "fp32" and family_of(gpu, conv.precision) == "fp32":  # it lacks these tensor cores
        conv = conv._replace(precision="fp64" if conv.precision == "fp64" else "fp32")
    algorithm = convolutions.algorithm(conv, name)
    if algorithm.endswith("depthwise"):
        return _depthwise(conv, name, gpu, terms, is_native=algorithm == "native depthwise")
    if algorithm == "gemm":
        return _matmul(conv, name, gpu, terms)
    implicit = _implicit_gemm(conv, name, gpu, terms)
    if conv.precision == "fp32" and conv.kernel == (3, 3) and conv.stride == (1, 1) and conv.groups == 1:
        return min(implicit, _winograd(conv, name, gpu, terms))
    return implicit + sum(_copy(*sizes, conv, gpu, terms) for sizes in convolutions.copies(conv, name))


@functools.cache
def terms_for(gpu: Datasheet) -> Terms:
    """Return the shared terms, and those of the GPU or of the most similar one that has some."""
    table = fitted.coefficients("convolution")
    own = {name: by_gpu[fitted.nearest(gpu, by_gpu)] for name, by_gpu in table["by_gpu"].items()}
    return dict(table["shared"] | own)


@functools.cache
def _fitted_seconds(conv: Convolution, name: Pass, gpu: Datasheet) -> float:
    return pass_seconds(conv, name, gpu, terms_for(gpu))


def _output(op: OpRecord) -> Operand:
    output: Operand = op.arguments.get("grad_output") or op.writes[0]
    return output


def _is_channels_last(operand: Operand) -> bool:
    return convolutions.is_channels_last(Strided(operand.shape, operand.stride))


def _is_image(operand: Operand) -> bool:
    """Whether it has several channels and several pixels, so that its layout matters."""
    return operand.shape[1] > 1 and math.prod(operand.shape[2:]) > 1


def _implicit_gemm(conv: Convolution, name: Pass, gpu: Datasheet, terms: Terms) -> float:
    joined = math.gcd(conv.groups, max(1, _LEAST_GROUP * conv.groups // conv.channels))
    groups = conv.groups // joined
    channels, filters = conv.channels // groups, conv.filters // groups
    outputs = conv.batch * math.prod(conv.result)
    step = _K_STEP_BYTES // conv.itemsize if conv.uses_tensor_cores else 1
    x, w, y = conv.nbytes(padded=conv.uses_tensor_cores)
    if name != "dgrad":  # a stride that exceeds the kernel skips pixels
        x = min(x, x * conv.taps // math.prod(conv.stride))
    if name == "fprop":
        m, n, k = outputs, filters, conv.taps * round_up(channels, step)
    elif name == "dgrad":
        m, n = conv.batch * math.prod(conv.image), channels
        k = math.ceil(conv.taps * round_up(filters, step) / math.prod(conv.stride))
    else:
        m, n = filters, conv.taps * round_up(channels, step)
        tiles = groups * math.ceil(m / _TILE) * math.ceil(n / _TILE)
        splits = max(1, min(gpu.multiprocessors // tiles, outputs // _LEAST_SPLIT))
        k, groups, w = math.ceil(outputs / splits), groups * splits, w * splits
    family = "tensor_cores" if conv.uses_tensor_cores else "fp32"
    slowdown = terms[f"{family}_slowdown"] * terms.get(f"{family}_{name}", 1)
    if conv.groups > 1:
        slowdown *= terms["grouped"]
    if name == "dgrad" and math.prod(conv.stride) > 1:
        slowdown *= terms["strided_dgrad"]
    if name == "dgrad" and len(conv.kernel) == 3:
        slowdown *= terms["dgrad_3d"]
    matmul, compute = (
        gemm_seconds(gpu, m, n, k, groups, conv.precision, nbytes=nbytes, more_tiles=_NARROW_TILES)
        for nbytes in (x + w + y, 0)
    )
    at_peak_rate = 2 * m * n * k * groups / peak_flops_per_s(conv.precision, gpu)
    return max(matmul + (slowdown - 1) * compute, at_peak_rate)


def _copy(source: int, result: int, conv: Convolution, gpu: Datasheet, terms: Terms) -> float:
    """Return the time to transpose or pad a tensor. Few channels fill only a part of the kernel's tiles."""
    cycles = terms["copy_cycles"] * (terms["copy_of_few"] if result >= 2 * source else 1)
    launch = Launch("", result // conv.itemsize, source + result)
    return memory_bound.launch_seconds(launch, gpu, terms["l2_hit_rate"], terms["copy_us"], cycles)


def _matmul(conv: Convolution, name: Pass, gpu: Datasheet, terms: Terms) -> float:
    """Return the time of cuBLAS: one matmul for a linear layer, and else one for each image."""
    pixels, nbytes = math.prod(conv.result), sum(conv.nbytes())
    rows, batch = (conv.batch, 1) if pixels == 1 else (pixels, conv.batch)
    channels, filters = conv.channels * conv.taps, conv.filters
    m, n, k = {
        "fprop": (rows, filters, channels),
        "dgrad": (rows, channels, filters),
        "wgrad": (filters, channels, rows),
    }[name]
    partial = convolutions.partial_gradient_bytes(conv) if name == "wgrad" else 0
    matmul = gemm_seconds(gpu, m, n, k, batch, conv.precision, nbytes=nbytes + partial)
    if not partial:
        return matmul
    x, _, y = conv.nbytes()
    copying = sum(_copy(size, size, conv, gpu, terms) for size in (x, y)) if conv.uses_tensor_cores else 0
    summing = memory_bound.stream_seconds(partial, gpu)
    return min(matmul + summing, _implicit_gemm(conv, name, gpu, terms) + copying)


def _winograd(conv: Convolution, name: Pass, gpu: Datasheet, terms: Terms) -> float:
    """Return the time of 36 matmuls, and of the transforms between 4×4 tiles and 6×6 ones."""
    tiles = conv.batch * math.prod(math.ceil(size / 4) for size in conv.result)
    channels, filters = conv.channels, conv.filters
    m, n, k = (channels, filters, tiles) if name == "wgrad" else (tiles, filters, channels)
    transformed = 36 * 4 * (tiles * (channels + filters) + channels * filters)
    transforms = 3 * memory_bound.stream_seconds((sum(conv.nbytes()) + transformed) / 3, gpu)
    return (
        terms["winograd_matmul"] * gemm_seconds(gpu, m, n, k, 36, "fp32")
        + terms["winograd_copy"] * transforms
    )


def _depthwise(conv: Convolution, name: Pass, gpu: Datasheet, terms: Terms, is_native: bool) -> float:
    """Return the time of a kernel with a thread for each element of the result.

    The weight's gradient is a sum over the outputs instead.
    """
    kernel = "native" if is_native else "channels_last" if conv.is_channels_last else "cudnn"
    x, _, y = conv.nbytes()
    taps = conv.taps / math.prod(conv.stride) if name == "dgrad" and not is_native else conv.taps
    cycles = (terms[f"{kernel}_cycles"] + taps * terms[f"{kernel}_per_tap"]) * terms.get(
        f"{kernel}_{name}", 1
    )
    launch = Launch("", (x if name == "dgrad" else y) // conv.itemsize, x + y)
    return memory_bound.launch_seconds(launch, gpu, terms["l2_hit_rate"], terms["copy_us"], cycles)
