"""A GPU that is not there."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import torch

from stepbench.core.gpus import Target
from stepbench.forecast import autocast
from stepbench.forecast.attention import Attention
from stepbench.forecast.choices import CUDA_WAYS
from stepbench.forecast.disguise import disguised
from stepbench.forecast.simulator import Simulator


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
            mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # modes do not reach other threads
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
            torch.compiler.set_stance("force_eager"),
            autocast.following_cuda(),
            disguised(simulator, target),
            simulator,
        ):
            yield Pretence(simulator, attention)
