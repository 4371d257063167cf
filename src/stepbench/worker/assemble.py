"""From a variant to a step. Every command builds its step here, so all speak of the same one."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from stepbench.axes import attention, checkpointing, compile, loss, optimizer, parallel, precision, train
from stepbench.axes.phases import has_backward, has_update
from stepbench.core.errors import UnsupportedError, UsageError
from stepbench.core.model_spec import ModelSpec
from stepbench.core.results import Row, Variant
from stepbench.core.settings import Settings
from stepbench.worker.fast_step import FastStep
from stepbench.worker.fx_step import FxStep
from stepbench.worker.parallel_step import InTurnStep, ReplicatedStep, Whole
from stepbench.worker.rank_workload import batch_of_another_build, build, take_own_batch
from stepbench.worker.step import Step
from stepbench.worker.team import ALONE, Team
from stepbench.workloads.structure import enter_train_mode, names_within, repeated_blocks, transformers_models
from stepbench.workloads.workload import OWN_FUNCTION, Workload

_WRONG_INPUTS = f"The model may need other inputs than stepbench made for it. {OWN_FUNCTION}"


@dataclass
class Assembly:
    step: Step
    variant: Variant  # with what only building could settle filled in
    observed: dict[str, Any]
    warnings: list[str]

    def row(self, id: str, model: str) -> Row:
        return Row(id=id, model=model, variant=self.variant, observed=self.observed, warnings=self.warnings)


@contextlib.contextmanager
def backends(variant: Variant, device: torch.device) -> Iterator[None]:
    """The variant's process-wide switches. Build and run the step inside them."""
    precision.require_support(variant["precision"], device)
    attention.require_support(variant["attention"])
    with precision.fp32_arithmetic(variant["precision"]), attention.kernel_restriction(variant["attention"]):
        yield


def assemble(
    spec: ModelSpec,
    variant: Variant,
    settings: Settings,
    device: torch.device,
    team: Team = ALONE,
    in_turn: list[Any] | None = None,
    find_unused: bool | None = None,
) -> Assembly:
    """`in_turn` holds the batches of several ranks, for one process to take in their place.

    `find_unused` is DDP's switch, where it is known.
    """
    own_batch = batch_of_another_build(spec, variant, settings, device, team)
    # Cast before adapting: PEFT keeps its adapters in fp32 on purpose.
    workload = build(spec, variant, settings, device)
    variant = {**variant, "attention": variant["attention"] or workload.attention}
    own_optimizer = variant["optimizer"] is None and workload.make_optimizer is not None
    enter_train_mode(workload.model)
    blocks = repeated_blocks(workload.model)

    model = train.apply(workload.model, variant["train"])
    if has_backward(variant["phases"]) and not any(weight.requires_grad for weight in model.parameters()):
        raise UsageError("the model has no trainable parameters. Try --phases no-grad.")
    if parallel.has_ranks(variant):
        take_own_batch(workload, own_batch, settings.seed, device, team)
    del own_batch
    if variant["checkpointing"] == "on":
        switch, switched = checkpointing.apply(transformers_models(model), blocks)
        if switched:
            workload.observed["checkpointed"] = {"switch": switch, "models": names_within(model, switched)}
    if variant["compile"] == "blocks" or (variant["checkpointing"] == "on" and not switched):
        parents = dict.fromkeys(name.rpartition(".")[0] for name in names_within(model, blocks))
        classes = sorted({type(block).__name__ for block in blocks})
        workload.observed["blocks"] = {"parents": list(parents), "classes": classes}
    runner = compile.apply(model, blocks, variant["compile"], variant["fullgraph"])
    whole = Whole(model, workload.loss_fn)
    if variant["parallel"] == "fsdp":
        workload.observed |= parallel.shard(whole, blocks, variant["precision"], device, team.size)
        if not workload.observed["sharded_blocks"]:
            workload.warnings.append("the model has no repeated blocks, so FSDP2 gathers all of it at once.")
    updater = _make_optimizer(model, workload, variant, device) if has_update(variant["phases"]) else None

    own_loss = variant["loss"] == "model"
    step = _step_class(variant, whole, in_turn, find_unused)(
        model=model,
        runner=runner,
        batch=workload.batch,
        loss_fn=workload.loss_fn if own_loss else loss.from_logits(variant["loss"], workload.batch),
        device=device,
        phases=variant["phases"],
        optimizer=updater,
        scaler=precision.make_scaler(variant["precision"], device),
        autocast=precision.dtypes(variant["precision"])[1],
        accumulate=variant["accumulate"],
        max_grad_norm=None if variant["clip"] == "off" else variant["clip"],
        cuda_graphs=device.type == "cuda" and compile.asks_for_cuda_graphs(variant["compile"]),
        team=team,
        advice=_advice(variant) if workload.made_inputs and variant["compile"] == "off" else "",
    )
    observed: dict[str, Any] = {"model_class": type(workload.model).__name__, **workload.observed}
    if workload.made_inputs:
        observed["inputs"] = {name: list(x.shape) for name, x in step.batch.items() if torch.is_tensor(x)}
    if updater and own_optimizer:
        observed["own_optimizer"] = True
    elif updater:
        observed["optimizer_call"] = optimizer.call_of(
            updater, variant["optimizer_arg"], variant["optimizer_impl"]
        )
    if isinstance(step, ReplicatedStep):
        observed["find_unused_parameters"] = step.find_unused
    if len(step.modules) > 1:
        observed["loss_is_a_module"] = True
    if train.is_lora(variant["train"]):
        observed["lora_targets"] = train.lora_targets(model)
    if variant["compile"] == "blocks":
        observed["compiled_blocks"] = len(blocks)
    return Assembly(step, variant, observed, workload.warnings)


def _advice(variant: Variant) -> str:
    doubted = f"Check that --set {', '.join(variant['set'])} fits the rest of the config. "
    return (doubted if variant["set"] else "") + _WRONG_INPUTS


def _step_class(
    variant: Variant, whole: Whole, in_turn: list[Any] | None, find_unused: bool | None
) -> Callable[..., Step]:
    mode = variant["compile"]
    if in_turn:
        return functools.partial(InTurnStep, batches=in_turn)
    if variant["parallel"] == "fsdp":
        from stepbench.worker.sharded_step import ShardedStep  # slow to import

        return functools.partial(ShardedStep, whole=whole)
    if not compile.takes_whole_step(mode):
        replicated = functools.partial(ReplicatedStep, whole=whole, find_unused=find_unused)
        return replicated if variant["parallel"] == "ddp" else Step
    if not has_backward(variant["phases"]):
        raise UnsupportedError(f"--compile {mode} needs a backward pass. Use --compile reduce-overhead.")
    if mode == "fx":
        budget = variant["memory_budget"]
        return functools.partial(FxStep, memory_budget=None if budget == "off" else budget)
    return functools.partial(FastStep, mode=mode)


def trained_weights(model: torch.nn.Module, workload: Workload) -> list[torch.nn.Parameter]:
    return [weight for weight in Whole(model, workload.loss_fn).parameters() if weight.requires_grad]


def _make_optimizer(
    model: torch.nn.Module, workload: Workload, variant: Variant, device: torch.device
) -> torch.optim.Optimizer:
    """The flags' optimizer, else the function's, else the default. Records the choice in `variant`."""
    weights = trained_weights(model, workload)
    if variant["optimizer"] is None:
        if workload.make_optimizer:
            theirs = workload.make_optimizer(model, weights)
            variant.update(optimizer.describe(theirs, device))
            return theirs
        name = optimizer.DEFAULT
        variant.update(
            optimizer=name,
            optimizer_arg=optimizer.hyperparameters(name, {}, optimizer.arguments(name)),
            optimizer_impl=optimizer.implementations(name, device)[0],
        )
    elif workload.make_optimizer:
        workload.warnings.append("the optimizer flags replace the model's own optimizer.")
    return optimizer.build(
        weights, variant["optimizer"], variant["optimizer_arg"], variant["optimizer_impl"], device
    )
