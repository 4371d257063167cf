"""Tensor internals: version counters, copy-on-write clones, and what a wrapper subclass needs."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._device import _device_constructors

_C: Any = torch._C

assert_on_device = torch._assert_async  # (condition, message). It does not wait for the GPU
copy_on_write_clone = torch._lazy_clone
is_copy_on_write = _C._is_cow_tensor  # true for such a clone until something writes to it
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass  # a tensor with a shape and a dtype, but no data
swap_contents = _C._swap_tensor_impl  # of two tensors: their data, metadata and autograd history
count_references = _C.TensorBase._use_count  # those from C++, and one for the Python object

no_torch_function = _C._disabled_torch_function_impl  # as `__torch_function__`, it turns the protocol off
factory_functions = _device_constructors  # returns torch.zeros, torch.arange and the like
set_grad_enabled = _C._set_grad_enabled  # what a function mode sees of `torch.no_grad()`


def count_storage_references(tensor: torch.Tensor) -> int:
    """A count that grows with each tensor that shares this one's storage."""
    return int(_C._storage_Use_Count(tensor.untyped_storage()._cdata))


def end_copy_on_write(tensors: Iterable[torch.Tensor]) -> None:
    """Give these tensors their own memory. On CUDA, a foreach operator would write into their clones too."""
    for tensor in tensors:
        if type(tensor) is torch.Tensor and not tensor.is_sparse:
            tensor.data_ptr()


def version(tensor: torch.Tensor) -> int:
    """Autograd's count of the in-place writes to the tensor and its views."""
    return tensor._version


@contextlib.contextmanager
def uploads_visible_to_modes() -> Iterator[None]:
    """Let dispatch modes see the copy to the GPU in `torch.tensor(data, device="cuda")`."""
    before = _C._only_lift_cpu_tensors()
    _C._set_only_lift_cpu_tensors(True)
    try:
        yield
    finally:
        _C._set_only_lift_cpu_tensors(before)
