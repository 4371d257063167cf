"""The memory that CUDA kernels take for themselves and give back before they return."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from stepbench.core.numbers import round_up

_FP32 = 4
_SORTS_FROM = 3072  # indices, above which an embedding's gradient is summed in segments
_ROWS_A_SEGMENT = 10
# Of PyTorch's reduction kernel, on an H100. Smaller GPUs need less.
_THREADS, _RESIDENT_THREADS, _MOST_A_THREAD = 128, 132 * 2048, 256

PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "_addmm_activation"})


def cublas_workspace(capability: tuple[int, int]) -> int:
    """Each thread that multiplies keeps one for good: the forward pass's and the backward pass's."""
    return 32 * 2**20 if capability[0] >= 9 else 8 * 2**20 + 128 * 2**10


def uses_tf32(convolution: bool) -> bool:
    backends: Any = torch.backends
    return bool((backends.cudnn.conv if convolution else backends.cuda.matmul).fp32_precision == "tf32")


def _bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _contiguous_copies(args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> Iterator[int]:
    return (_bytes(arg) for arg in args if isinstance(arg, torch.Tensor) and not arg.is_contiguous())


def _matrix_copies(args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> Iterator[int]:
    """cuBLAS takes rows or columns that lie apart, but not an expanded gradient."""
    for matrix in args[-2:]:
        if min(matrix.shape[-2:]) > 1 and (1 not in matrix.stride()[-2:] or 0 in matrix.stride()[-2:]):
            yield _bytes(matrix)


def _softmax_backward(args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> Iterator[int]:
    yield _bytes(args[1])  # the gradient times the output


def _attention_backward(args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> Iterator[int]:
    """The query's gradient is summed in fp32, and shared keys and values get one for each head."""
    query, key, value = args[1:4]
    batch, heads, length, width = query.shape
    yield batch * heads * round_up(length, 128) * (round_up(width, 32) + 1) * _FP32
    if key.shape[1] != heads:
        yield from (_bytes(shared) * heads // key.shape[1] for shared in (key, value))


def _embedding_backward(args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> Iterator[int]:
    gradient, indices, rows = args[:3]
    if (count := indices.numel()) > _SORTS_FROM:
        yield (count // _ROWS_A_SEGMENT + min(count, rows)) * gradient.shape[-1] * _FP32


def _convolution(operands: Sequence[torch.Tensor], groups: int) -> Iterator[int]:
    """Tensor cores want channels last, so cuDNN transposes. Its other algorithms' needs are not known."""
    tensor_cores = operands[0].element_size() == 2 or uses_tf32(convolution=True)
    depthwise = groups > 1 and groups == operands[0].shape[1]
    if tensor_cores and not depthwise and operands[0].stride(1) != 1:
        yield sum(map(_bytes, operands))


def _reduction(args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> Iterator[int]:
    """The input is cast first, except from 16 bits to fp32. Long columns, as for a bias, are split."""
    source, result = args[0], outputs[0]
    if source.dtype != result.dtype and not (source.is_floating_point() and result.dtype == torch.float32):
        yield source.numel() * result.element_size()
    columns = result.numel()
    if len(args) < 2 or not args[1] or columns < _THREADS or source.ndim == 0:
        return
    if any(source.stride(dim) == 1 and source.shape[dim] > 1 for dim in args[1]):
        return
    vector = math.gcd(columns, 4)
    tile, lanes = 32 * vector, _THREADS * 4 // (32 * vector)  # a block's columns, and its threads to each
    each, tiles = math.ceil(source.numel() / columns / lanes), math.ceil(columns / tile)
    resident = _RESIDENT_THREADS // (32 * lanes)
    if each >= _MOST_A_THREAD and tiles <= resident:
        parts = max(min(math.ceil(resident / tiles), math.ceil(each / 16)), math.ceil(each / _MOST_A_THREAD))
        yield _FP32 * columns * parts * tile if parts > 1 else 0


def _unreduced_losses(args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> Iterator[int]:
    if not outputs[0].ndim:
        yield _bytes(args[0])


_RULES: dict[str, Callable[[Sequence[Any], Sequence[torch.Tensor]], Iterator[int]]] = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), _matrix_copies),
    **dict.fromkeys(("_softmax", "_log_softmax", "_log_softmax_backward_data"), _contiguous_copies),
    **dict.fromkeys(("native_layer_norm", "native_layer_norm_backward"), _contiguous_copies),
    **dict.fromkeys(("mse_loss", "smooth_l1_loss", "huber_loss"), _unreduced_losses),
    "_softmax_backward_data": _softmax_backward,
    "_scaled_dot_product_flash_attention_backward": _attention_backward,
    "_scaled_dot_product_cudnn_attention_backward": _attention_backward,
    "_scaled_dot_product_efficient_attention_backward": _attention_backward,
    "embedding_dense_backward": _embedding_backward,
    "convolution": lambda args, outputs: _convolution([args[0], args[1], outputs[0]], args[8]),
    "convolution_backward": lambda args, outputs: _convolution([args[1], args[2], args[0]], args[9]),
    "sum": _reduction,
}


def scratch(name: str, args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> list[int]:
    return [size for size in _RULES[name](args, outputs) if size] if name in _RULES else []
