"""The least invasive changes that make an estimated row fit."""

import bisect
from collections.abc import Iterator, Sequence

from stepbench.axes import compile
from stepbench.axes.optimizer import usable
from stepbench.axes.phases import has_backward
from stepbench.axes.precision import PRECISIONS
from stepbench.core.gpus import CONTEXT_BYTES
from stepbench.core.job import Facts
from stepbench.core.results import Remedy, Row, Variant
from stepbench.study.estimator import Estimate
from stepbench.study.max_batch import smallest_batch

_MOST_LISTED = 3
_LORA = "lora:16"
_OTHER_MATHEMATICS = {"precision", "train"}


def find_remedies(row: Row, estimate: Estimate, facts: Facts, capacity: int) -> list[Remedy]:
    """Single changes, and before them a combination of milder ones if there is one."""

    def fits(changes: Sequence[Variant]) -> bool:
        merged = _merged(changes)
        return _least_bytes(row, merged) + CONTEXT_BYTES < capacity and estimate(merged).fits == "yes"

    sizes = _micro_batch_sizes(row)
    if sizes and _least_bytes(row, {}) < capacity:  # else the batch is not what stands in the way
        sizes = _micro_batch_sizes(row, smallest_batch(estimate))
    changes = list(_mildest_first(row, facts, sizes))
    found: list[list[Variant]] = []
    for change in changes:
        if len(found) < _MOST_LISTED and fits([change]):
            found.append([change])

    milder = changes[: changes.index(found[0][0])] if found else changes
    if len(milder) > 1 and _least_bytes(row, _merged(milder)) < capacity:
        if estimate(_merged(milder)).status != "ok":
            milder = [change for change in milder if estimate(change).status == "ok"]
        if not fits(milder):
            milder = _without_accumulating_shards(row, milder)
        if fits(milder):
            for change in reversed(milder):
                rest = [other for other in milder if other is not change]
                milder = rest if fits(rest) else milder
            found.insert(0, milder)
    return [_remedy(row, _merged(one), estimate) for one in found[:_MOST_LISTED]]


def _without_accumulating_shards(row: Row, changes: list[Variant]) -> list[Variant]:
    """FSDP2 accumulates whole gradients, so micro-batches can cost more than they save."""
    if (row.variant | _merged(changes))["parallel"] != "fsdp":
        return changes
    return [change for change in changes if "accumulate" not in change]


def _micro_batch_sizes(row: Row, least: int = 1) -> list[int]:
    batch = row.variant["batch"] or 1
    return [size for size in range(least, batch // 2 + 1) if batch % size == 0]


def _mildest_first(row: Row, facts: Facts, sizes: list[int]) -> Iterator[Variant]:
    variant, trains = row.variant, has_backward(row.variant["phases"])
    optimizer = None if row.observed.get("own_optimizer") else facts.optimizers.get(variant["optimizer"])
    if optimizer and variant["optimizer_impl"] in ("foreach", "loop"):
        leanest = "fused" if "fused" in usable(optimizer.implementations, variant) else "loop"
        if leanest != variant["optimizer_impl"]:
            yield {"optimizer_impl": leanest}
    if variant["attention"] in ("eager", "sdpa:math"):
        yield {"attention": "sdpa"}
    stays_in_place = compile.needs_weights_in_place(variant["compile"])
    if variant["parallel"] == "ddp" and variant["world_size"] > 1 and not stays_in_place:
        yield {"parallel": "fsdp"}
    if sizes:
        yield _micro_batches(variant, sizes[0])
    if trains and variant["checkpointing"] == "off":
        yield {"checkpointing": "on"}
    if variant["precision"] in ("fp32", "tf32"):
        yield {"precision": "bf16-mixed" if facts.bf16 else "fp16-mixed"}
    if facts.bf16 and PRECISIONS[variant["precision"]].weights == "float32":
        yield {"precision": "bf16-true"}
    if trains and variant["train"] == "all":
        yield {"train": _LORA}


def _micro_batches(variant: Variant, size: int) -> Variant:
    """The same samples to an update."""
    parts = {"accumulate": variant["accumulate"] * variant["batch"] // size}
    return {"batch": size, **(parts if has_backward(variant["phases"]) else {})}


def _merged(changes: Sequence[Variant]) -> Variant:
    return {name: value for change in changes for name, value in change.items()}


def _least_bytes(row: Row, changes: Variant) -> float:
    """What no batch can save. It spares the estimates that are bound to fail."""
    kinds = ("parameters",) if "train" in changes else ("parameters", "gradients", "optimizer_state")
    fixed: float = sum(row.memory.by_kind.get(kind) or 0 for kind in kinds)
    fixed /= row.variant["world_size"] if "parallel" in changes else 1
    return fixed / 2 if changes.get("precision") == "bf16-true" else fixed


def _remedy(row: Row, changes: Variant, estimate: Estimate) -> Remedy:
    if "batch" in changes:  # the largest micro-batch that will do
        sizes = _micro_batch_sizes(row, changes["batch"])
        options = [changes | _micro_batches(row.variant, size) for size in sizes]
        changes = options[
            bisect.bisect(options, False, lo=1, key=lambda one: estimate(one).fits != "yes") - 1
        ]
    memory = estimate(changes).memory
    assert memory.peak_bytes and memory.process_bytes
    return Remedy(
        changes=changes,
        peak_bytes=memory.peak_bytes,
        process_bytes=memory.process_bytes,
        same_mathematics=_OTHER_MATHEMATICS.isdisjoint(changes),
    )
