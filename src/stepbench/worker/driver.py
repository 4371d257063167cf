"""Keeping CUDA's driver asleep in a process that is going to fork. It does not survive that."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

_SWITCH = "PYTORCH_NVML_BASED_CUDA_CHECK"  # or torch.cuda.is_available() starts the driver
_CUDA_SUCCESS = 0


@contextlib.contextmanager
def left_asleep() -> Iterator[None]:
    ours = _SWITCH not in os.environ
    os.environ.setdefault(_SWITCH, "1")
    try:
        yield
    finally:
        if ours:
            del os.environ[_SWITCH]


def has_started() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _CUDA_SUCCESS)
