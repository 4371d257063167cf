"""A GPU that is not there."""

import contextlib
import os
import re
import traceback
import warnings
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import torch

from stepbench.core.errors import UnsupportedError
from stepbench.core.gpus import Target
from stepbench.forecast import autocast
from stepbench.forecast.attention import Attention
from stepbench.forecast.choices import CUDA_WAYS
from stepbench.forecast.disguise import disguised
from stepbench.forecast.simulator import Simulator
from stepbench.forecast.stand_ins import answering_for
from stepbench.meters.source_lines import quoted_caller

_WANTS_DRIVER = re.compile(
    r"CUDA driver|NVIDIA driver|No CUDA GPUs|no CUDA-capable|not compiled with CUDA|not linked with support"
    r"|dummy base class|is_available\(\) is False|active drivers|FlexAttention does not"
    r"|torch\.cuda\.\w+ not available|requires CUDA support"
)


class Pretence(NamedTuple):
    simulator: Simulator
    attention: Attention


@contextlib.contextmanager
def pretend(target: Target) -> Iterator[Pretence]:
    """Within it, `cuda` is the target. It changes the whole process, and its tensors must not outlive it."""
    simulator, attention = Simulator(target.capability), Attention(target.capability)
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # of each override
            autocast.override_policies(library)
            for name, kernel in {**CUDA_WAYS, "scaled_dot_product_attention": attention}.items():
                library.impl(name, kernel, "AutogradCPU")
        with (
            # Modes do not reach other threads, and kernels from the Hub need a real GPU.
            mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1", USE_HUB_KERNELS="0"),
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
            torch.compiler.set_stance("force_eager"),
            autocast.following_cuda(),
            answering_for(target),
            disguised(simulator),
            simulator,
        ):
            try:
                yield Pretence(simulator, attention)
            except Exception as error:
                if not _WANTS_DRIVER.search(str(error)):
                    raise
                line = quoted_caller(traceback.extract_tb(error.__traceback__))
                raise UnsupportedError(
                    f"{line} needs a real GPU. Measure it with `stepbench run`."
                ) from error
