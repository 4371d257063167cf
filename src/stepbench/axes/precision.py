"""--precision: the types of the weights and of the arithmetic."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from stepbench.axes.base import Axis
from stepbench.axes.phases import OPTIMIZER_ALONE
from stepbench.core import parse
from stepbench.core.errors import UnsupportedError, UsageError

if TYPE_CHECKING:
    import torch

    from stepbench.core.job import Context
    from stepbench.core.results import Variant


class Precision(NamedTuple):
    weights: str
    autocast: str | None
    roundoff: float  # of the coarsest type in the arithmetic


PRECISIONS = {
    "fp32": Precision("float32", None, 2**-24),
    "tf32": Precision("float32", None, 2**-11),
    "bf16-mixed": Precision("float32", "bfloat16", 2**-8),
    "bf16-true": Precision("bfloat16", None, 2**-8),
    "fp16-mixed": Precision("float32", "float16", 2**-11),
    "fp16-true": Precision("float16", None, 2**-11),
}
_ALIASES = {
    "float32": "fp32",
    "torch.float32": "fp32",
    "32": "fp32",
    "bfloat16-mixed": "bf16-mixed",
    "bfloat16-true": "bf16-true",
    "float16-mixed": "fp16-mixed",
    "float16-true": "fp16-true",
    "32-true": "fp32",
    "16-mixed": "fp16-mixed",
    "16-true": "fp16-true",
}
_AMBIGUOUS = {
    "bf16": "bf16",
    "bfloat16": "bf16",
    "fp16": "fp16",
    "float16": "fp16",
    "half": "fp16",
    "16": "fp16",
}


def _parse(raw: object) -> str:
    if short := _AMBIGUOUS.get(parse.word(raw).removeprefix("torch.")):
        raise UsageError(
            f"{raw} is ambiguous. Use {short}-mixed (autocast over fp32 weights) "
            f"or {short}-true ({short} weights)."
        )
    return parse.choice(tuple(PRECISIONS), _ALIASES)(raw)


def _resolve(value: str | None, variant: Variant, context: Context) -> str:
    if variant["phases"] == OPTIMIZER_ALONE:
        if value and value != "fp32" and PRECISIONS[value].weights == "float32":
            raise UsageError(f"under {value} the optimizer works in fp32. Use fp32, bf16-true or fp16-true.")
        return value or "fp32"
    if value:
        return value
    if context.facts.device == "cpu":
        return "fp32"
    return "bf16-mixed" if context.facts.bf16 else "fp16-mixed"


AXIS = Axis(
    name="precision",
    metavar="KIND",
    help="fp32, tf32, bf16-mixed, bf16-true, fp16-mixed, fp16-true (default: mixed on a GPU, fp32 on a CPU)",
    parse=_parse,
    resolve=_resolve,
    self_explaining=True,
)


def dtypes(precision: str) -> tuple[torch.dtype, torch.dtype | None]:
    """The weights' type, and autocast's."""
    import torch

    weights, autocast, _ = PRECISIONS[precision]
    return getattr(torch, weights), getattr(torch, autocast) if autocast else None


def make_scaler(precision: str, device: torch.device) -> torch.amp.GradScaler | None:
    import torch

    return torch.amp.GradScaler(device.type) if precision == "fp16-mixed" else None


def require_support(precision: str, device: torch.device) -> None:
    import torch

    if device.type != "cuda":
        if precision == "tf32":
            raise UnsupportedError("tf32 is a mode of NVIDIA GPUs. On a CPU use fp32.")
    elif precision.startswith(("tf32", "bf16")) and torch.cuda.get_device_capability(device) < (8, 0):
        raise UnsupportedError(f"{precision} needs an Ampere or newer GPU. Use fp16-mixed.")


@contextlib.contextmanager
def fp32_arithmetic(precision: str) -> Iterator[None]:
    """Allow TF32 under `tf32` alone. PyTorch's own default allows it in convolutions."""
    import torch

    backends: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.cudnn)
    before = [backend.allow_tf32 for backend in backends]
    for backend in backends:
        backend.allow_tf32 = precision == "tf32"
    try:
        yield
    finally:
        for backend, allowed in zip(backends, before, strict=True):
            backend.allow_tf32 = allowed


def name_in_use(weights: torch.dtype, autocast: torch.dtype | None, device: torch.device) -> str | None:
    """The axis's value for a step that the user set up, if it has one."""
    import torch

    if weights == torch.float32 and autocast is None:
        # The older allow_tf32 raises an error once the user has set this one.
        return (
            "tf32"
            if device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
            else "fp32"
        )
    in_use = (weights, None if autocast == weights else autocast)
    return next((name for name in PRECISIONS if dtypes(name) == in_use), None)
