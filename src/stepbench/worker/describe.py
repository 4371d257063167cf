"""The task that runs before any row: learn the models' defaults, and reject what cannot work."""

import contextlib
import sys
from typing import Any

import torch

from stepbench import workloads
from stepbench.axes import optimizer
from stepbench.core.errors import UnsupportedError, UsageError, unknown
from stepbench.core.job import DescribeJob, Facts, OptimizerFacts
from stepbench.worker.machine import choose_device, environment
from stepbench.workloads import function

_SAFE_TO_SHARE = ("torch", "torchvision", "transformers", "peft", "timm")


def describe(job: DescribeJob) -> Facts:
    already = set(sys.modules)
    device = choose_device(job.settings.device)
    optimizers = {name: _describe_optimizer(name, job.optimizer_args, device) for name in job.optimizers}
    accepted = {key: None for facts in optimizers.values() for key in facts.arguments}
    for key in job.optimizer_args[0]:
        if key not in accepted:
            raise UsageError(f"--optimizer-arg: {unknown('hyperparameter', key, accepted)}")

    models = {}
    for spec in job.models:
        models[spec.name] = [workloads.describe(spec, overrides, job.settings) for overrides in job.sets]
        if spec.kind == "function":
            function.require_arguments(spec, job.sets[0])
    return Facts(
        device=str(device),
        bf16=device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 0),
        environment=environment(device),
        models=models,
        optimizers=optimizers,
        attention_names=_attention_names(),
        imported=[
            name for name in sys.modules if name not in already and name.split(".")[0] in _SAFE_TO_SHARE
        ],
    )


def _describe_optimizer(name: str, all_args: list[dict[str, Any]], device: torch.device) -> OptimizerFacts:
    facts = OptimizerFacts(
        arguments=optimizer.arguments(name), implementations=optimizer.implementations(name, device)
    )
    weight = torch.zeros(2, 2, requires_grad=True)
    for args in all_args:
        with contextlib.suppress(UnsupportedError):  # its rows will say so
            chosen = optimizer.hyperparameters(name, args, facts.arguments)
            optimizer.build([weight], name, chosen, "loop", weight.device)
    return facts


def _attention_names() -> list[str] | None:
    module = sys.modules.get("transformers.modeling_utils")
    return list(module.AttentionInterface().keys()) if module else None
