"""The tasks that run before any row: probe the machine and each model, and reject what cannot work."""

import contextlib
import sys
from typing import Any

import torch
import torch.distributed as dist

from stepbench import workloads
from stepbench.axes import optimizer
from stepbench.axes.parallel import backend
from stepbench.base.errors import UnsupportedError, UsageError, unknown
from stepbench.base.gpus import Target
from stepbench.meters.bandwidth import copy_gb_per_s
from stepbench.meters.cpu_load import usable_cores
from stepbench.simulator.context import simulate_gpu
from stepbench.simulator.device.device_mode import GPU
from stepbench.spec.job import Described, Facts, MachineJob, ModelJob, OptimizerFacts, Room
from stepbench.spec.torchrun import Torchrun
from stepbench.worker.machine import choose_device, environment

_RANKS_ON_ANY_CPU = 8
_SAFE_TO_SHARE = ("torch", "torchvision", "transformers", "peft", "timm", "diffusers")


def describe_machine(job: MachineJob) -> Facts:
    """Return facts about the device, or about the GPU that an estimate is for, and about each optimizer."""
    device = choose_device("cpu" if job.target else job.settings.device)
    about: dict[str, Any] = environment(device)
    about |= {"copy_gb_per_s": copy_gb_per_s(device)} if job.copy_rate else {}
    gpu = job.target
    if gpu:
        device = GPU
        about.update(device="cuda", device_name=gpu.name, device_bytes=gpu.memory_bytes)
    elif device.type == "cuda":
        gpu = Target(
            about["device_name"], torch.cuda.get_device_capability(device), about["device_bytes"], True
        )

    # Outside the simulation, since an optimizer's library must not see a simulated GPU as it is imported.
    importable = {name: _itself_or_stand_in(name) for name in job.optimizers}
    with _on(job.target if job.optimizers else None):
        optimizers = {
            name: _describe_optimizer(importable[name], job.optimizer_args, device) for name in job.optimizers
        }
    accepted = {key: None for facts in optimizers.values() for key in facts.arguments}
    for key in job.optimizer_args[0]:
        if key not in accepted:
            raise UsageError(f"--optimizer-arg: {unknown('hyperparameter', key, accepted)}")
    bf16 = gpu is None or gpu.capability >= (8, 0)
    room = None if job.target else room_for_ranks(device, job.torchrun)
    return Facts(device=str(device), bf16=bf16, gpu=gpu, room=room, environment=about, optimizers=optimizers)


def room_for_ranks(device: torch.device, torchrun: Torchrun | None) -> Room:
    """Return how many ranks can run here, and the reason for that limit."""
    if not (dist.is_available() and dist.is_backend_available(backend(device))):
        return Room(most=0, limit=f"this build of torch has no {backend(device)}")
    if torchrun:
        size = torchrun.world_size
        return Room(most=size, usual=size, limit=f"torchrun started {size}")
    if device.type == "cpu":
        cores = len(usable_cores())
        most = max(cores, _RANKS_ON_ANY_CPU)
        return Room(most=most, limit=f"this CPU has {cores} cores, and takes at most {most} ranks")
    count = torch.cuda.device_count() - device.index
    where = f"from {device} on" if device.index else "here"
    return Room(
        most=count,
        limit=f"each needs a GPU of its own, and there {'are' if count > 1 else 'is'} {count} {where}",
    )


def _on(target: Target | None) -> contextlib.AbstractContextManager[object]:
    """Simulate the target GPU within the block, if there is one."""
    return simulate_gpu(target) if target else contextlib.nullcontext()


def describe_model(job: ModelJob) -> Described:
    """Return a model's facts for each combination of --set values, and the modules to preload."""
    already = set(sys.modules)
    spec = workloads.resolve(job.model)
    with _on(job.target if spec.kind == "function" else None):  # its file may use the GPU as it is imported
        found = [
            workloads.source(spec).describe(spec, overrides, job.settings, job.fed) for overrides in job.sets
        ]
    if module := sys.modules.get("transformers.modeling_utils"):
        for facts in found:
            facts.attention_names = list(module.AttentionInterface().keys())
    imported = [name for name in sys.modules if name not in already and name.split(".")[0] in _SAFE_TO_SHARE]
    return Described(spec=spec, facts=found, imported=imported)


def _itself_or_stand_in(name: str) -> str:
    """Return the optimizer's name or, if its library is missing, a stand-in's: adamw for adamw-8bit.

    A stand-in serves only to plan the rows. They then say what to install, and the other rows still run.
    """
    try:
        optimizer.find_class(name)
    except UnsupportedError:
        return optimizer.APPROXIMATED[name]
    return name


def _describe_optimizer(name: str, all_args: list[dict[str, Any]], device: torch.device) -> OptimizerFacts:
    """Return an optimizer's arguments and implementations.

    Raises if it rejects the user's hyperparameters.
    """
    facts = OptimizerFacts(
        arguments=optimizer.arguments(name), implementations=optimizer.all_implementations(name, device)
    )
    param = torch.zeros(2, 2, requires_grad=True)
    for args in all_args:
        with contextlib.suppress(UnsupportedError):  # its rows will say so
            chosen = optimizer.hyperparameters(name, args, facts.arguments)
            for part, keywords in optimizer.split_arguments(name, chosen).items():
                optimizer.build([param], part, keywords, "loop", param.device)
    return facts
