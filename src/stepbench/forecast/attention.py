"""The kernel that SDPA would choose on a GPU."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import pad

from stepbench.core.errors import UnsupportedError

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_ALIGNMENT = 8


class Attention:
    """Stands in for `scaled_dot_product_attention`."""

    def __init__(self, capability: tuple[int, int]) -> None:
        self._capability = capability
        self.chosen: set[str] = set()

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None = None,
        dropout: float = 0.0,
        causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        if not query.dtype == key.dtype == value.dtype:
            raise RuntimeError(f"query, key and value are {query.dtype}, {key.dtype} and {value.dtype}.")
        able = {"math", *self._fused_kernels(query, key, value, mask, dropout, causal, enable_gqa)}
        kernel = next((name for name in self._allowed_in_order() if name in able), None)
        if kernel is None:
            raise UnsupportedError(
                "no allowed SDPA kernel can run this attention on that GPU. "
                "Fused kernels take only some devices, types, masks and head sizes."
            )
        self.chosen.add(kernel)
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, query.new_zeros(()), query.new_full((), -math.inf))
        inputs = (query, key, value)
        if kernel == "math":
            options = {"scale": scale, "enable_gqa": enable_gqa}
            return aten._scaled_dot_product_attention_math(*inputs, mask, dropout, causal, **options)[0]
        if kernel == "flash":
            width = query.shape[-1]
            padded = [pad(part, (0, -width % _ALIGNMENT)) if width % _ALIGNMENT else part for part in inputs]
            output = aten._scaled_dot_product_flash_attention(*padded, dropout, causal)[0]
            return output[..., :width] if width % _ALIGNMENT else output
        for_backward = torch.is_grad_enabled() and any(part.requires_grad for part in inputs)
        if kernel == "cudnn":
            return aten._scaled_dot_product_cudnn_attention(*inputs, mask, for_backward, dropout, causal)[0]
        if mask is not None:
            if any(stride % _ALIGNMENT for stride in mask.stride()[:-1]):
                mask = pad(mask, (0, _ALIGNMENT - mask.shape[-1] % _ALIGNMENT))[..., : mask.shape[-1]]
            mask = mask.expand(*query.shape[:3], key.shape[2])
        return aten._scaled_dot_product_efficient_attention(*inputs, mask, for_backward, dropout, causal)[0]

    def _allowed_in_order(self) -> list[str]:
        switches = torch.backends.cuda
        allowed = {
            "flash": switches.flash_sdp_enabled(),
            "efficient": switches.mem_efficient_sdp_enabled(),
            "math": switches.math_sdp_enabled(),
            "cudnn": switches.cudnn_sdp_enabled(),
        }
        order = ["cudnn"] * (self._capability[0] in (9, 10)) + list(allowed)
        return [name for name in order if allowed[name]]

    def _fused_kernels(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        dropout: float,
        causal: bool,
        enable_gqa: bool,
    ) -> Iterator[str]:
        inputs = (query, key, value)
        if any(part.ndim != 4 or not part.numel() or len(part) != len(query) for part in inputs):
            return
        if any(part is not None and part.stride(-1) != 1 for part in (*inputs, mask)):
            return
        same_heads = query.shape[1] == key.shape[1] == value.shape[1]
        widths, ampere = (query.shape[-1], value.shape[-1]), self._capability >= (8, 0)
        if ampere and query.dtype in _HALVES and (same_heads or enable_gqa):
            plain_mask = mask is None or (not mask.requires_grad and mask.ndim in (2, 4))
            widest = 256 if self._capability == (9, 0) else 128
            if plain_mask and key.shape[2] > 1 and all(w <= widest and not w % _ALIGNMENT for w in widths):
                yield "cudnn"
            # GPUs with less shared memory cannot take the widest heads backward.
            too_wide = self._capability in ((8, 6), (8, 9), (12, 0)) and query.requires_grad
            too_wide &= 192 < widths[0] <= (256 if dropout else 224)
            square = not causal or query.shape[2] == key.shape[2]
            if mask is None and square and widths[0] == widths[1] <= 256 and not too_wide:
                yield "flash"
        types = (torch.float32, torch.float16, *[torch.bfloat16] * ampere)
        grain = _ALIGNMENT if query.dtype in _HALVES else 4 if ampere else 1
        if same_heads and query.dtype in types and not any(width % grain for width in widths):
            yield "efficient"
