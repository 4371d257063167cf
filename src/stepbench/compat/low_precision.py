"""Private parts of transformers' quantizers, of bitsandbytes and of torchao's float8 training."""

from collections.abc import Callable
from typing import Any

import torch

FP8_MATMUL_NODE = "matmul_with_hp_or_float8_args"
LINEAR_4BIT = "bitsandbytes::gemm_4bit"  # like `F.linear`, on the last dimension of args[0]


def quantizes(model: Any, skipped: list[str] | None) -> Callable[[str], bool]:
    """Return whether `from_pretrained` would quantize the linear layer of each name.

    `skipped` is the config's `llm_int8_skip_modules`. With None, transformers keeps the head.
    """
    from transformers.quantizers.base import HfQuantizer
    from transformers.quantizers.quantizers_utils import should_convert_module

    kept = HfQuantizer.get_modules_to_not_convert(model, skipped, model._keep_in_fp32_modules)
    return lambda name: bool(should_convert_module(name, kept))


def stored_dtype(tensor: torch.Tensor) -> torch.dtype:
    """Return the dtype of a matmul's operand. torchao's FP8 tensors report the one that they had before."""
    data: torch.Tensor = tensor._data if hasattr(tensor, "_gemm_input_role") else tensor  # type: ignore[attr-defined]
    return data.dtype
