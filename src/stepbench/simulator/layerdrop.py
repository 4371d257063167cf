"""Turn off LayerDrop, so that the simulated step is the largest one."""

from torch import nn


def keep_every_layer(model: nn.Module) -> bool:
    """Set transformers' LayerDrop rates to 0, and return whether any was above 0."""
    holders = [holder for module in model.modules() for holder in (module, getattr(module, "config", None))]
    rates = [
        (holder, name)
        for holder in holders
        for name, rate in getattr(holder, "__dict__", {}).items()
        if name.endswith("layerdrop") and isinstance(rate, float) and rate
    ]
    for holder, name in rates:
        setattr(holder, name, 0.0)
    return bool(rates)
