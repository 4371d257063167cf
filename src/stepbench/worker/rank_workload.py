"""A rank's workload: the same model as every other rank's, and a batch of its own."""

import dataclasses
import gc
import random
from typing import Any

import numpy as np
import torch

from stepbench import workloads
from stepbench.core.model_spec import ModelSpec
from stepbench.core.results import Variant
from stepbench.core.settings import Settings
from stepbench.worker.team import Team
from stepbench.workloads.trees import move, tensors_in
from stepbench.workloads.workload import Workload

_SEEDS = 2**32


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def build(spec: ModelSpec, variant: Variant, settings: Settings, device: torch.device) -> Workload:
    """A model that no one GPU can hold is left on the host, from where FSDP2 takes it block by block."""
    seed_everything(settings.seed)
    try:
        return workloads.source(spec).build(spec, variant, settings, device)
    except torch.OutOfMemoryError:
        if variant["parallel"] != "fsdp" or device.type == "cpu":
            raise
    gc.collect()
    torch.cuda.empty_cache()
    workload = build(spec, variant, settings, torch.device("cpu"))
    workload.batch, workload.observed["built_on"] = move(workload.batch, device), "cpu"
    return workload


def batch_of_another_build(
    spec: ModelSpec, variant: Variant, settings: Settings, device: torch.device, team: Team
) -> Any:
    """Where a batch comes only with a model. Rank 0 builds one too, in case building waits for all ranks."""
    if team.size == 1 or team.side_group is None or spec.library == "transformers":
        return None
    batch = build(spec, variant, dataclasses.replace(settings, seed=_own(settings.seed, team)), device).batch
    gc.collect()  # so that two models are never held at once
    return batch


def _own(seed: int, team: Team) -> int:
    return (seed + team.rank) % _SEEDS


def take_own_batch(workload: Workload, built: Any, seed: int, device: torch.device, team: Team) -> None:
    """Rank 0 keeps the batch of a single process."""
    if team.rank:
        draw = workload.draw_batch
        workload.batch = move(draw(_own(seed, team)) if draw else built, device)
    # With other draws, LayerDrop would skip other layers on each rank, whose collectives would not match.
    seed_everything(seed)
    if team.size > 1 and team.side_group is not None:
        sums = team.gather([tensor.sum().item() for tensor in tensors_in(workload.batch)])
        if sums[0] and all(one == sums[0] for one in sums):
            workload.warnings.append(
                "all ranks have the same batch, so the check cannot tell whether they share their gradients. "
                "Draw it at random, and leave the seeding to stepbench."
            )
