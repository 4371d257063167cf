"""Build a rank's workload: the same model as on every other rank, with a batch of its own."""

import dataclasses
import gc
import random
from typing import Any

import numpy as np
import torch

from stepbench import workloads
from stepbench.axes import kernels, precision, quantize, train
from stepbench.base.errors import UnsupportedError
from stepbench.introspection.trees import move, tensors_in
from stepbench.results.row import Variant
from stepbench.spec.model_spec import ModelSpec
from stepbench.spec.settings import Settings
from stepbench.worker.steps.dist_context import DistContext
from stepbench.workloads import fp8, liger, nf4, packing
from stepbench.workloads.stream import Stream
from stepbench.workloads.workload import Workload

_SEEDS = 2**32


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def build(spec: ModelSpec, variant: Variant, settings: Settings, device: torch.device) -> Workload:
    """Seed all RNGs and build the workload.

    Under FSDP2, a model that does not fit on one GPU is built on the CPU, and sharded from there block by
    block.
    """
    seed_everything(settings.seed)
    try:
        workload = workloads.source(spec).build(spec, variant, settings, device)
        if quantize.is_quantized(variant):
            if not nf4.layers_of(workload.model):  # a library's model is quantized as it is built
                nf4.convert(workload.model, nf4.settings(workload.precision or variant["precision"]), device)
            elif spec.kind == "function":
                raise UnsupportedError("the function quantizes its model itself. Leave out --quantize.")
            workload.observed |= nf4.prepare(workload.model, workload.warnings)
        elif own := nf4.layers_of(workload.model):
            workload.observed["own_quantization"] = own[0].weight.quant_state.quant_type
        if spec.library and (quantize.is_quantized(variant) or precision.is_fp8(variant["precision"])):
            workload.observed["random_weights"] = settings.weights == "random"
        return workload
    except torch.OutOfMemoryError:
        if variant["parallel"] != "fsdp" or device.type == "cpu":
            raise
    gc.collect()
    torch.cuda.empty_cache()
    workload = build(spec, variant, settings, torch.device("cpu"))
    workload.batch, workload.observed["built_on"] = move(workload.batch, device), "cpu"
    return workload


def add_stream(
    workload: Workload, variant: Variant, seed: int, rank: int = 0, simulated: bool = False
) -> None:
    """Apply --lengths and --packing. The batch becomes a typical one, or in an estimate the largest."""
    if not variant["lengths"]:
        return
    padded = workload.draw_padded
    assert padded
    packed = packing.packer(workload, padded, variant, simulated) if variant["packing"] == "on" else None
    stream = workload.stream = Stream(variant, seed, rank, padded, packed)
    workload.batch = stream.largest if simulated else stream.batches[stream.typical]
    workload.observed |= stream.observations()


def adapt(workload: Workload, variant: Variant, spec: ModelSpec) -> torch.nn.Module:
    """Apply FP8, --train and --kernels, and return the model to train.

    In this order, adapters stay out of FP8, and Liger sees the model as Trainer would give it.
    """
    if precision.is_fp8(variant["precision"]):
        tokens = None if workload.stream else fp8.tokens_of_every_layer(workload.model, workload.batch)
        workload.observed |= fp8.apply(workload.model, tokens)
    model = train.apply(workload.model, variant["train"], spec.adapter)
    if kernels.uses_liger(variant):
        liger.apply(model)
    return model


def batch_of_another_build(
    spec: ModelSpec, variant: Variant, settings: Settings, device: torch.device, world: DistContext
) -> Any:
    """Get this rank's batch by building the workload once with the rank's own seed.

    Returns None where that is not needed. Rank 0 builds it too, in case building waits for all ranks.
    """
    if world.size == 1 or world.side_group is None or spec.library in ("transformers", "diffusers"):
        return None
    batch = build(
        spec, variant, dataclasses.replace(settings, seed=_rank_seed(settings.seed, world)), device
    ).batch
    gc.collect()  # so that two models are never held at once
    return batch


def _rank_seed(seed: int, world: DistContext) -> int:
    return (seed + world.rank) % _SEEDS


def take_own_batch(
    workload: Workload, built: Any, seed: int, device: torch.device, world: DistContext
) -> None:
    """Give each rank other than 0 its own batch, and warn if all batches are equal anyway.

    Rank 0 keeps the batch that a single process would have.
    """
    if world.rank and not workload.stream:
        draw = workload.draw_batch
        workload.batch = move(draw(_rank_seed(seed, world)) if draw else built, device)
    # With different seeds, LayerDrop would skip other layers on each rank, and collectives would not match.
    seed_everything(seed)
    if world.size > 1 and world.side_group is not None:
        sums = world.gather([tensor.sum().item() for tensor in tensors_in(workload.batch)])
        if sums[0] and all(rank_sums == sums[0] for rank_sums in sums):
            workload.warnings.append(
                "all ranks have the same batch, so the check cannot tell whether they share their gradients. "
                "Draw it at random, and leave the seeding to stepbench."
            )
