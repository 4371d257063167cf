"""Set up the simulated GPU: the dispatch mode, the device mode and all the patches that they need."""

import contextlib
import functools
import os
import re
import traceback
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from stepbench.base.errors import UnsupportedError
from stepbench.base.gpus import Target
from stepbench.base.patches import patched
from stepbench.compat.dispatcher import overriding_aten
from stepbench.introspection.source_lines import quoted_caller
from stepbench.simulator.compiled.compiler import Compiler
from stepbench.simulator.device import autocast, bitsandbytes_ops, triton_launches
from stepbench.simulator.device.attention import Attention
from stepbench.simulator.device.cuda_runtime import runtime_stubs
from stepbench.simulator.device.cuda_stubs import stubbing_cuda
from stepbench.simulator.device.decompositions import CUDA_DECOMPOSITIONS
from stepbench.simulator.device.device_mode import reporting_cuda
from stepbench.simulator.device.external_attention import ExternalAttention
from stepbench.simulator.device.guessing import GuessingSimulator
from stepbench.simulator.device.simulator import Simulator

# The errors of code that reached for the real CUDA driver.
_WANTS_DRIVER = re.compile(
    r"CUDA driver|NVIDIA driver|No CUDA GPUs|no CUDA-capable|not compiled with CUDA|not linked with support"
    r"|dummy base class|is_available\(\) is False|active drivers|FlexAttention does not"
    r"|torch\.cuda\.\w+ not available|requires CUDA support|re-initialize CUDA"
)


class SimulatedGpu(NamedTuple):
    """The parts of a running simulation that callers read results from."""

    simulator: Simulator
    attention: Attention
    external_attention: ExternalAttention
    compiler: Compiler


@contextlib.contextmanager
def simulate_gpu(target: Target, for_script: bool = False, compiles: bool = False) -> Iterator[SimulatedGpu]:
    """Within this context, the device `cuda` is a simulation of `target`.

    It patches the whole process, and the tensors that are made within it must not outlive it.

    With `for_script`, unknown values are guessed, and transformers is not imported: the caller enters
    `external_attention.installed()` if the script imports it. With `compiles`, the result of `torch.compile`
    is modeled, and otherwise it is eager code.
    """
    attention = Attention(target.capability, target.torch_release)
    decompositions: dict[str, Any] = {**CUDA_DECOMPOSITIONS, "scaled_dot_product_attention": attention}
    simulator = (GuessingSimulator if for_script else Simulator)(target.capability, decompositions)
    external_attention = ExternalAttention(simulator, target.capability)
    compiler = Compiler(simulator, compiles, has_bf16=target.capability >= (8, 0))
    decompositions["rms_norm"] = functools.partial(compiler.rms_norm, decompositions["rms_norm"])
    with overriding_aten() as library:
        with warnings.catch_warnings(action="ignore"):  # torch warns of each override
            autocast.override_policies(library)
            for name, kernel in decompositions.items():
                library.impl(name, kernel, "AutogradCPU")
        with (
            # Modes do not apply in other threads, so weights load in this one. Hub kernels need a real GPU.
            mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1", USE_HUB_KERNELS="0"),
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
            compiler.installed(),
            autocast.following_cuda(),
            stubbing_cuda(target),
            attention.cuda_priority_order(),
            patched(runtime_stubs(simulator.alloc_trace)) if for_script else external_attention.installed(),
            triton_launches.skipping_launches(simulator),
            bitsandbytes_ops.running_cuda_backend(simulator),
            reporting_cuda(simulator),
            simulator,
        ):
            try:
                yield SimulatedGpu(simulator, attention, external_attention, compiler)
            except Exception as error:
                if refusal := needs_real_gpu(error):
                    raise refusal from error
                raise


def needs_real_gpu(error: BaseException) -> UnsupportedError | None:
    """Return the error to report if `error` comes from code that reached for the CUDA driver."""
    if not _WANTS_DRIVER.search(str(error)):
        return None
    line = quoted_caller(traceback.extract_tb(error.__traceback__))
    return UnsupportedError(f"{line} needs a real GPU. Measure it with `stepbench run`.")
