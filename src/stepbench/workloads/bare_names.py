"""A name without a prefix: a transformers class or a timm model."""

import importlib.util

from stepbench.core.errors import UsageError, nearest, unknown
from stepbench.core.model_spec import FORMS, Kind
from stepbench.core.presets import ALIASES, PRESETS


def kind(name: str) -> Kind:
    from stepbench.workloads.hf.config import class_names

    names: dict[Kind, list[str]] = {"hf": class_names(), "timm": []}
    if importlib.util.find_spec("timm"):
        import timm

        names["timm"] = timm.list_models()
    found = [prefix for prefix, known in names.items() if name.partition(".")[0] in known]
    if len(found) > 1:
        raise UsageError(f"{name} is ambiguous. Use hf:{name} or timm:{name}.")
    if found:
        return found[0]
    ours = [*PRESETS, *ALIASES]
    everything = [*ours, *names["hf"], *names["timm"]]
    is_ours = nearest(name, ours, cutoff=0.75) and not nearest(name, everything, cutoff=0.9)
    choices = ours if is_ours else everything
    raise unknown("model", name, choices, FORMS)
