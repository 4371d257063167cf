"""Translates a config into transformers' TrainingArguments."""

from collections.abc import Mapping
from typing import Any

from stepbench.axes import attention
from stepbench.axes.kernels import uses_liger
from stepbench.axes.quantize import is_quantized
from stepbench.results.row import Row

_OPTIMIZERS = {("adamw", "fused"): "adamw_torch_fused", ("adamw", "foreach"): "adamw_torch"}
_COMPILE_MODES = ("default", "reduce-overhead", "max-autotune")


def training_arguments(row: Row, environment: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the keywords for TrainingArguments, and the parts of the config that it cannot express."""
    variant, lacking = row.variant, []
    precision, mode = variant["precision"], variant["compile"]
    keywords: dict[str, Any] = {
        "per_device_train_batch_size": variant["batch"],
        "gradient_accumulation_steps": variant["accumulate"],
        "max_grad_norm": 0.0 if variant["clip"] == "off" else variant["clip"],
    }
    if environment["device"] == "cpu":
        keywords["use_cpu"] = True
    if precision.endswith("-mixed") or precision == "tf32":
        keywords[precision.removesuffix("-mixed")] = True
    elif precision != "fp32":
        lacking.append(f"precision={precision}")
    if precision == "fp8":  # it is over bf16-mixed
        keywords["bf16"] = True
    if is_quantized(variant):  # that is an argument of from_pretrained
        lacking.append("quantize=nf4")
    if uses_liger(variant):
        keywords["use_liger_kernel"] = True

    chosen = variant["optimizer"], variant["optimizer_impl"]
    if environment["device"] == "cpu" and chosen[1] != "fused":  # on a CPU, torch defaults to the loop
        chosen = chosen[0], "foreach" if chosen[1] == "loop" else None
    if variant["optimizer"] == "adamw-8bit":
        keywords["optim"] = "adamw_8bit"
    elif chosen in _OPTIMIZERS:
        keywords["optim"] = _OPTIMIZERS[chosen]
    else:
        lacking.append(f"optimizer={variant['optimizer']} with optimizer-impl={variant['optimizer_impl']}")
    if switch := row.observed.get("checkpointed", {}).get("switch"):  # its name depends on the release
        name = switch.removesuffix("_enable")
        keywords |= {name: True, f"{name}_kwargs": {"use_reentrant": False}}
    elif variant["checkpointing"] == "on":
        lacking.append("checkpointing=on")
    if mode in _COMPILE_MODES:
        keywords |= {"torch_compile": True, "torch_compile_mode": mode}
        if environment["device"] != "cpu":  # Trainer would turn TF32 on when it compiles
            keywords.setdefault("tf32", False)
    elif mode != "off":
        lacking.append(f"compile={mode}")
    if attention.allowed_kernels(variant["attention"]):
        lacking.append(f"attention={variant['attention']}")
    if variant.get("packing") == "on":  # that is the collator's work
        lacking.append("packing=on")
    if variant["fullgraph"]:
        lacking.append("fullgraph")
    if variant["train"] != "all":
        lacking.append(f"train={variant['train']}")
    return keywords, lacking + [f"{key}={value}" for key, value in variant["set"].items()]
