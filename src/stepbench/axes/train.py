"""--train: which parameters get gradients."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, cast

from stepbench.axes.base import ALL_BUT_UPDATE, Axis
from stepbench.axes.quantize import is_quantized
from stepbench.base import parse
from stepbench.base.errors import NotForThisModel, UnsupportedError, UsageError, summary, unknown
from stepbench.base.extras import import_extra

if TYPE_CHECKING:
    from torch import nn

    from stepbench.results.observed import Observed
    from stepbench.results.row import Variant
    from stepbench.spec.job import Context

_QLORA_RANK = 16
_EXAMPLES = ("all", "lora:16", "lora:16:q_proj+v_proj", "only:k_proj+v_proj")

# The names that models give to attention's query and value projections, apart or fused with the key's.
_QUERY_AND_VALUE = re.compile(
    r"(q|v|q_b|kv_b|qkv|query|value)(_proj|_lin)?|(to_|w|W)(q|v|qkv)|query_key_value|c_attn"
)
# The fields of a saved adapter's config that affect the step. The rest say how it was made and stored.
_SHAPING_OPTIONS = (
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying", "layer_replication", "bias"),
    *("rank_pattern", "lora_alpha", "alpha_pattern", "lora_dropout", "lora_bias", "use_dora", "use_rslora"),
)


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
    """Whether `target` is one or more whole components of the dotted name."""
    return f".{target}." in f".{name}."


def _require_targets(targets: Sequence[str], names: Collection[str]) -> None:
    for target in targets:
        if not any(_within(name, target) for name in names):
            parts = {part: None for name in names for part in reversed(name.split(".")) if not part.isdigit()}
            raise unknown("module", target, [part for part in parts if part not in ("weight", "bias")])


def chosen(value: str, context: Context) -> str:
    """Return the value of --train to use.

    If none was given, a saved adapter trains its LoRA. So does QLoRA, and every row that it is compared with.
    """
    rank = context.model.adapter_rank or (_QLORA_RANK if context.quantizes or context.model.is_nf4 else None)
    return f"lora:{rank}" if rank and "train" not in context.given else value


def _resolve(value: str, variant: Variant, context: Context) -> str:
    value = chosen(value, context)
    if is_quantized(variant) and not is_lora(value):
        raise UnsupportedError(
            f"4-bit weights cannot be trained, so nf4 needs adapters. Use lora:{_QLORA_RANK}."
        )
    if context.model.module_names is not None:
        try:
            _require_targets(_targets(value), context.model.module_names)
        except UsageError as error:
            raise NotForThisModel(str(error)) from None
    return value


AXIS = Axis(
    name="train",
    metavar="WHAT",
    help="parameters to train: all, lora:RANK, lora:RANK:q_proj+v_proj, only:k_proj+v_proj "
    f"(default: all, or lora:{_QLORA_RANK} with --quantize nf4)",
    parse=_parse,
    default="all",
    resolve=_resolve,
    # Freezing leaves the other tensors' gradients as they are, but not the norm that clipping sees.
    preserves=lambda value, other: frozenset() if is_lora(value) or is_lora(other) else ALL_BUT_UPDATE,
)


def apply(model: nn.Module, value: str, adapter: dict[str, Any] | None = None) -> nn.Module:
    """Add LoRA or freeze parameters as `value` says, and return the model to train.

    `adapter` is a saved LoRA's config. It applies if `value` gives a rank but no target modules.
    """
    if value == "all":
        return model
    targets = _targets(value)
    _require_targets(targets, [name for name, _ in model.named_parameters(remove_duplicate=False)])
    if is_lora(value):
        return _add_lora(model, int(value.split(":")[1]), targets, adapter)
    model.requires_grad_(False)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if any(_within(name, target) for target in targets):
            parameter.requires_grad_(True)
    return model


def _add_lora(model: nn.Module, rank: int, targets: list[str], adapter: dict[str, Any] | None) -> nn.Module:
    peft = import_extra("peft", "LoRA", UnsupportedError)
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model_type)
    is_diffusers = any(hasattr(part, "enable_gradient_checkpointing") for part in model.modules())
    if is_diffusers and any(hasattr(part, "to_q") for part in model.modules()):  # as in its training scripts
        usual = usual or ["to_q", "to_k", "to_v", "to_out.0"]
    saved = adapter if adapter and not targets else {}
    options = {name: saved[name] for name in _SHAPING_OPTIONS if saved.get(name) is not None}
    if not options.get("target_parameters"):
        options.setdefault("target_modules", targets or usual or _query_and_value(model) or "all-linear")
    if options.get("target_modules") == "all-linear" and not saved:
        # Mamba's fused kernel reads this layer's weight directly, so PEFT refuses to adapt it.
        mixers = [name for name, part in model.named_modules() if hasattr(part, "A_log")]
        options["exclude_modules"] = [f"{name}.out_proj" for name in mixers] or None
    try:
        return cast("nn.Module", peft.get_peft_model(model, peft.LoraConfig(r=rank, **options)))
    except (ValueError, TypeError) as error:
        raise UnsupportedError(f"PEFT cannot add LoRA here: {summary(error, 300)}") from None


def _query_and_value(model: nn.Module) -> list[str]:
    """Return the full names of attention's query and value projections, which PEFT usually adapts."""
    within = set(_language_model(model).modules())
    return [
        name
        for name, module in model.named_modules()
        if module in within and _is_linear(module) and _QUERY_AND_VALUE.fullmatch(name.rpartition(".")[2])
    ]


def _is_linear(module: nn.Module) -> bool:
    from torch import nn

    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"  # GPT-2's transposed one


def _language_model(model: Any) -> nn.Module:
    """Return a multimodal model's language model, without the image or audio encoders, or else the model."""
    text = getattr(getattr(model, "config", None), "text_config", None)
    generates = text is not None and hasattr(model, "generate")
    parts = (part for part in model.modules() if generates and getattr(part, "config", None) is text)
    return cast("nn.Module", next(parts, model))


def observations(model: nn.Module, value: str) -> Observed:
    """Return which modules got an adapter, in which layer stacks, and whether all linear layers did."""
    if not is_lora(value):
        return {}
    targets, stacks, adapted = set(), set(), set()
    for name, module in model.named_modules():
        if not hasattr(module, "lora_A"):
            continue
        adapted.update(module.modules())
        # PEFT adapts a bare parameter, such as stacked experts, by wrapping its module once for each.
        path = name.removeprefix("base_model.model.").replace(".base_layer", "")
        last, parameter = path.rpartition(".")[2], getattr(module, "parameter_name", None)
        if listed := re.search(r"[^.]*[^.\d][^.]*\.\d+$", path):  # such as diffusers' to_out.0
            last = listed[0]
        targets.add(f"{last}.{parameter}" if parameter else last)
        stacks.add(stack[1] if (stack := re.match(r"(.+?)\.\d+\.", path)) else "")
    head = getattr(model, "get_output_embeddings", lambda: None)()
    linear = set(filter(_is_linear, model.modules())) - {head}
    return {
        "lora_targets": sorted(targets),
        "lora_within": [] if "" in stacks else sorted(stacks),
        "lora_all_linear": linear <= adapted,
    }
