"""Where a model, its batch and its loss come from."""

import dataclasses
import importlib
from typing import Any, Protocol, cast

import torch
from torch import nn

from stepbench.core.job import ModelFacts
from stepbench.core.model_spec import ModelSpec
from stepbench.core.results import Variant
from stepbench.core.settings import Settings
from stepbench.workloads import bare_names
from stepbench.workloads.workload import Workload

_MODULES = {"transformers": "hf", "timm": "timm_models", "torchbench": "torchbench", "function": "function"}


class Source(Protocol):
    """What each of those modules offers."""

    def describe(
        self, spec: ModelSpec, overrides: dict[str, Any], settings: Settings, fed: bool
    ) -> ModelFacts:
        """Without `fed`, only the parameters are wanted, so the model need not have inputs or a loss."""

    def build(self, spec: ModelSpec, variant: Variant, settings: Settings, device: torch.device) -> Workload:
        """The model and batch on the device, in the variant's weight type and with its attention."""

    def skeleton(self, spec: ModelSpec, variant: Variant, settings: Settings) -> nn.Module:
        """A model whose parameters have the right shapes and types, and if possible no memory."""


def resolve(spec: ModelSpec) -> ModelSpec:
    return dataclasses.replace(spec, kind=bare_names.kind(spec.location)) if spec.kind == "name" else spec


def source(spec: ModelSpec) -> Source:
    # Imported late: a plain PyTorch model should not wait for transformers.
    return cast("Source", importlib.import_module(f"{__name__}.{_MODULES[spec.library or spec.kind]}"))
