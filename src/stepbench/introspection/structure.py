"""What a model is made of, found from its structure and never from its name."""

import re
import sys
from collections import Counter
from typing import Any

from torch import nn

from stepbench.compat.hf import ATTENTION_KEY

_LAYER_PACKAGES = ("torch.nn.", "torchao.", "bitsandbytes.")  # their leaf modules are single layers


class ModelGroup(nn.Module):
    """Several models that a script trains together and calls one by one, as a GAN's two."""

    def __init__(self, members: list[nn.Module]) -> None:
        super().__init__()
        for at, member in enumerate(members):
            self.add_module(f"{type(member).__name__}{at}", member)


def parameter_count(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that a container holds several of, such as a transformer's layers."""
    children = list(model.children())
    repeated: set[type] = set()
    if isinstance(model, nn.ModuleList | nn.Sequential | nn.ModuleDict):
        counts = Counter(type(child) for child in children if _is_block(child))
        repeated = {cls for cls, count in counts.items() if count > 1}
        if isinstance(model, nn.ModuleList) and len(children) == 1:  # a model cut down to one layer
            repeated = set(counts)
    return [
        block
        for child in children
        for block in ([child] if type(child) in repeated and _is_block(child) else repeated_blocks(child))
    ]


def _is_block(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleList | nn.ModuleDict) or next(module.parameters(), None) is None:
        return False
    layer = getattr(module, "base_layer", module)  # PEFT's adapters do not make a layer a block
    return not (type(layer).__module__.startswith(_LAYER_PACKAGES) and next(layer.children(), None) is None)


def is_transformers_model(module: nn.Module) -> bool:
    # If transformers was never imported, there is none to find.
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def transformers_models(model: nn.Module) -> list[Any]:
    """The outermost transformers models within `model`."""
    if is_transformers_model(model):
        return [model]
    return [found for child in model.children() for found in transformers_models(child)]


def is_diffusers_model(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", ()))


def library_models(model: nn.Module) -> list[Any]:
    """The outermost models of transformers or diffusers within `model`."""
    if is_transformers_model(model) or is_diffusers_model(model):
        return [model]
    return [found for child in model.children() for found in library_models(child)]


def diffusers_attention_layers(model: nn.Module) -> list[Any]:
    """Return the layers of diffusers models that delegate their attention to a processor."""
    parts = filter(is_diffusers_model, library_models(model))
    return [layer for part in parts for layer in part.modules() if hasattr(layer, "processor")]


def attention_implementation(model: nn.Module) -> str | None:
    """Return the model's attention implementation, such as `sdpa`. Several are joined with `+`.

    Returns None if it is unknown or the model has no attention, even though its config then says `eager`.
    """
    names = {
        name
        for found in transformers_models(model)
        if (name := getattr(found.config, ATTENTION_KEY)) != "eager"
        or any(re.search("Attention|Attn", type(module).__name__) for module in found.modules())
    }
    if not names and (layers := timm_attention_layers(model)):
        return "sdpa" if any(layer.fused_attn for layer in layers) else "eager"
    # Only this processor is known by its class. The others may call SDPA or any of diffusers' backends.
    processors = {type(layer.processor).__name__ for layer in diffusers_attention_layers(model)}
    if not names and processors == {"AttnProcessor"}:
        return "eager"
    return "+".join(sorted(names)) or None


def timm_attention_layers(model: nn.Module) -> list[Any]:
    """Return the layers that have timm's `fused_attn` flag."""
    return [module for module in model.modules() if isinstance(vars(module).get("fused_attn"), bool)]


def names_within(model: nn.Module, parts: list[Any]) -> list[str]:
    """Return the names that these submodules have in the model."""
    wanted = set(parts)
    return [name for name, module in model.named_modules() if module in wanted]


def parameter_names(model: nn.Module) -> list[str]:
    return [name for name, _ in model.named_parameters(remove_duplicate=False)]


def enter_train_mode(model: nn.Module) -> bool:
    """Undo the eval mode that `from_pretrained` leaves, and return whether anything changed.

    Other submodules in eval mode, such as a frozen batch norm or encoder, are assumed to be so on purpose.
    """
    trained = [part for part in transformers_models(model) if any(p.requires_grad for p in part.parameters())]
    in_eval = [part for part in (model, *trained) if not part.training]
    for part in in_eval:
        part.train()
    return bool(in_eval)
