"""--train: which weights get gradients."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, cast

from stepbench.axes.base import EVERYTHING, Axis
from stepbench.core import parse
from stepbench.core.errors import NotForThisModel, UnsupportedError, UsageError, summary, unknown
from stepbench.core.extras import import_extra

if TYPE_CHECKING:
    from torch import nn

    from stepbench.core.job import Context
    from stepbench.core.results import Variant

_EXAMPLES = ("all", "lora:16", "lora:16:q_proj+v_proj", "only:k_proj+v_proj")


def _parse(raw: object) -> str:
    kind, *rest = str(raw).strip().split(":")
    kind = kind.lower()
    if kind == "lora" and len(rest) in (1, 2):
        rest[0] = str(parse.integer(1)(rest[0]))
    elif (kind, len(rest)) not in (("all", 0), ("only", 1)):
        raise unknown("value", raw, _EXAMPLES)
    value = ":".join([kind, *rest])
    if not all(_targets(value)):
        raise UsageError(f"{raw!r} has an empty module name.")
    return value


def is_lora(value: str) -> bool:
    return value.startswith("lora:")


def _targets(value: str) -> list[str]:
    named = value.split(":")[2 if is_lora(value) else 1 :]
    return named[0].split("+") if named else []


def _within(name: str, target: str) -> bool:
    return f".{target}." in f".{name}."


def _require_targets(targets: Sequence[str], names: Collection[str]) -> None:
    for target in targets:
        if not any(_within(name, target) for name in names):
            parts = {part: None for name in names for part in reversed(name.split(".")) if not part.isdigit()}
            raise unknown("module", target, [part for part in parts if part not in ("weight", "bias")])


def _resolve(value: str, variant: Variant, context: Context) -> str:
    if context.model.module_names is not None:
        try:
            _require_targets(_targets(value), context.model.module_names)
        except UsageError as error:
            raise NotForThisModel(str(error)) from None
    return value


AXIS = Axis(
    name="train",
    metavar="WHAT",
    help="all (default), lora:RANK, lora:RANK:q_proj+v_proj, only:k_proj+v_proj",
    parse=_parse,
    default="all",
    resolve=_resolve,
    # Freezing leaves the other tensors' gradients as they are, but not the norm that clipping sees.
    preserves=lambda one, other: frozenset() if is_lora(one) or is_lora(other) else EVERYTHING - {"update"},
)


def apply(model: nn.Module, value: str) -> nn.Module:
    if value == "all":
        return model
    targets = _targets(value)
    _require_targets(targets, [name for name, _ in model.named_parameters(remove_duplicate=False)])
    if is_lora(value):
        return _add_lora(model, int(value.split(":")[1]), targets)
    model.requires_grad_(False)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if any(_within(name, target) for target in targets):
            parameter.requires_grad_(True)
    return model


def _add_lora(model: nn.Module, rank: int, targets: list[str]) -> nn.Module:
    peft = import_extra("peft", "LoRA", UnsupportedError)
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model_type, "all-linear")
    try:
        return cast(
            "nn.Module", peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=targets or usual))
        )
    except ValueError as error:
        raise UnsupportedError(f"PEFT cannot add LoRA here: {summary(error, 300)}") from None


def lora_targets(model: nn.Module) -> list[str]:
    """The last names of the modules that really got an adapter."""
    adapted = (name for name, module in model.named_modules() if hasattr(module, "lora_A"))
    return sorted({name.rpartition(".")[2] for name in adapted})
