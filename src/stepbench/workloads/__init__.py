"""Where a model, its batch and its loss come from."""

import torch

from stepbench.core.job import ModelFacts
from stepbench.core.model_spec import ModelSpec
from stepbench.core.results import Variant
from stepbench.core.settings import Settings
from stepbench.workloads import function
from stepbench.workloads.workload import Workload

# The Hugging Face modules are imported late: a plain PyTorch model should not wait for transformers.


def describe(spec: ModelSpec, overrides: dict[str, object], settings: Settings) -> ModelFacts:
    if spec.kind == "function":
        return function.describe(spec)
    from stepbench.workloads import hf

    return hf.describe(spec, overrides, settings)


def build(spec: ModelSpec, variant: Variant, settings: Settings, device: torch.device) -> Workload:
    """The model and batch on the device, in the variant's weight type and with its attention."""
    if spec.kind == "function":
        return function.build(spec, variant, device)
    from stepbench.workloads import hf

    return hf.build(spec, variant, settings, device)
