"""Remedies: the mildest changes that make an estimated row fit.

The candidates are ordered from mild to drastic: a leaner optimizer implementation, a fused attention kernel,
FSDP2 in place of DDP, micro-batches, activation checkpointing, Liger's kernels, mixed precision, 8-bit AdamW,
bf16 parameters, LoRA and QLoRA. Those that need a library are tried only if it is installed.

1. Each candidate is estimated alone, until three are found that fit.
2. The candidates that are milder than the first of those are combined: first only up to micro-batches or
   checkpointing, which usually suffice, and then all. If that fits, each is dropped in turn, the most drastic
   first, unless the rest then stop fitting. This combination is listed first.
3. Micro-batches are tried at their smallest size. If a remedy has them, bisection finds the largest size that
   still fits.

Every remedy has been estimated to fit. An estimate takes a process, so a change is skipped if its parameters,
gradients and optimizer state alone are too large, and a micro-batch if its share of the activations is.
"""

import bisect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from stepbench.axes import compile, missing_library
from stepbench.axes.optimizer import ADAMW_8BIT, APPROXIMATED, usable
from stepbench.axes.phases import has_backward
from stepbench.axes.precision import PRECISIONS, is_fp8
from stepbench.axes.train import is_lora
from stepbench.base.gpus import CONTEXT_BYTES
from stepbench.commands.estimate.estimator import Estimate
from stepbench.commands.estimate.max_batch import smallest_batch
from stepbench.results.row import Remedy, Row, Variant
from stepbench.spec.job import Facts
from stepbench.spec.settings import flag

_Test = Callable[[Sequence[Variant]], bool]  # of changes that are made together

_MAX_REMEDIES = 3
_LORA = "lora:16"
_NAMES = {"kernels": "Liger", "optimizer": "8-bit AdamW", "quantize": "QLoRA"}  # by the axis that they change
CHANGES_THE_NUMERICS = {"precision", "train", "optimizer", "quantize"}


def find_remedies(row: Row, estimate: Estimate, facts: Facts, capacity: int) -> list[Remedy]:
    """Return up to three remedies for `row`: a combination of mild changes, if any, and single changes.

    If some could not be tried, the row's `observed` gets the reasons.
    """
    untried: list[str] = []

    def may_fit(changes: Sequence[Variant]) -> bool:
        return _lower_bound_bytes(row, _merged(changes)) + CONTEXT_BYTES < capacity

    def fits(changes: Sequence[Variant]) -> bool:
        merged = _merged(changes)
        if not (changes and may_fit(changes) and _micro_batch_bound_bytes(row, merged, estimate) < capacity):
            return False
        changed = estimate(merged)
        if len(changes) == 1 and changed.status in ("error", "crashed", "timeout"):
            untried.append(f"A change of {' and '.join(map(flag, merged))} failed: {changed.reason}")
        return changed.fits == "yes"

    sizes = _micro_batch_sizes(row)
    if sizes and _lower_bound_bytes(row, {}) < capacity:  # otherwise no batch size can fit
        sizes = _micro_batch_sizes(row, smallest_batch(estimate))
    changes = []
    for change in _mildest_first(row, facts, sizes, estimate):
        if missing := missing_library(change):
            axis, package = missing
            untried.append(f"{_NAMES[axis]} was not tried: pip install {package}.")
        else:
            changes.append(change)
    found: list[list[Variant]] = []
    for change in changes:
        if len(found) < _MAX_REMEDIES and fits([change]):
            found.append([change])

    milder = changes[: changes.index(found[0][0])] if found else changes
    if len(milder) > 1 and may_fit(milder):
        combination = next(filter(fits, _combinations(row, milder, may_fit, estimate)), [])
        for change in reversed(combination):
            rest = [other for other in combination if other is not change]
            combination = rest if fits(rest) else combination
        if combination:
            found.insert(0, combination)
    if untried:
        row.observed["untried_remedies"] = list(dict.fromkeys(untried))
    return [_remedy(row, _merged(combination), estimate, fits) for combination in found[:_MAX_REMEDIES]]


def _combinations(
    row: Row, changes: list[Variant], may_fit: _Test, estimate: Estimate
) -> Iterator[list[Variant]]:
    """Yield the combinations to start from, the shortest first, since dropping a change takes an estimate.

    Each has the changes without which the parameters and their state would be too large.
    """
    needed = [
        change for change in changes if not may_fit([other for other in changes if other is not change])
    ]
    for end, last in enumerate(changes, 1):
        if "batch" in last or "checkpointing" in last:
            yield [change for at, change in enumerate(changes) if at < end or change in needed]
    if estimate(_merged(changes)).status != "ok":
        changes = [change for change in changes if estimate(change).status == "ok"]
    # Some do not go together, as FSDP2 and 4 bits.
    while changes and estimate(_merged(changes)).status != "ok":
        changes = changes[:-1]
    yield changes
    # Under FSDP2, accumulating unsharded gradients can cost more than micro-batches save.
    if (row.variant | _merged(changes))["parallel"] == "fsdp":
        yield [change for change in changes if "accumulate" not in change]


def _micro_batch_sizes(row: Row, least: int = 1) -> list[int]:
    """Return the divisors of the row's batch that are smaller than it, from `least` up."""
    batch = row.variant["batch"] or 1
    return [size for size in range(least, batch // 2 + 1) if batch % size == 0]


def _mildest_first(row: Row, facts: Facts, sizes: list[int], estimate: Estimate) -> Iterator[Variant]:
    """Yield the candidate changes that apply to `row`. `sizes` are its possible micro-batch sizes."""
    variant, trains = row.variant, has_backward(row.variant["phases"])
    optimizer = None if row.observed.get("own_optimizer") else facts.optimizers.get(variant["optimizer"])
    if optimizer and variant["optimizer_impl"] in ("foreach", "loop"):
        leanest = "fused" if "fused" in usable(optimizer.implementations, variant) else "loop"
        if leanest != variant["optimizer_impl"]:
            yield {"optimizer_impl": leanest}
    if variant["attention"] in ("eager", "sdpa:math"):
        # SDPA has no soft cap and no attention sinks, so some models do not support it.
        refused = estimate({"attention": "sdpa"}).status == "unsupported"
        yield {"attention": "flex_attention" if refused and facts.bf16 else "sdpa"}
    stays_in_place = compile.needs_static_parameters(variant["compile"])
    if variant["parallel"] == "ddp" and variant["world_size"] > 1 and not stays_in_place:
        yield {"parallel": "fsdp"}
    if sizes:
        yield _micro_batches(variant, sizes[0])
    if trains and variant["checkpointing"] == "off":
        yield {"checkpointing": "on"}
    is_language_model = row.observed.get("task") == "causal LM"
    if trains and is_language_model and variant["kernels"] == "off":
        yield {"kernels": "liger"}
    if variant["precision"] in ("fp32", "tf32"):
        yield {"precision": "bf16-mixed" if facts.bf16 else "fp16-mixed"}
    if optimizer and variant["optimizer"] == APPROXIMATED[ADAMW_8BIT]:
        yield {"optimizer": ADAMW_8BIT, "optimizer_impl": "loop"}
    if facts.bf16 and PRECISIONS[variant["precision"]].param_dtype == "float32":
        yield {"precision": "bf16-true"}
    if trains and variant["train"] == "all":
        yield {"train": _LORA}
    if variant["quantize"] == "off" and not is_fp8(variant["precision"]):
        yield ({} if is_lora(variant["train"]) else {"train": _LORA}) | {"quantize": "nf4"}


def _micro_batches(variant: Variant, size: int) -> Variant:
    """Return the change to micro-batches of `size`, with the same number of samples in each update."""
    parts = {"accumulate": variant["accumulate"] * variant["batch"] // size}
    return {"batch": size, **(parts if has_backward(variant["phases"]) else {})}


def _merged(changes: Sequence[Variant]) -> Variant:
    return {name: value for change in changes for name, value in change.items()}


def _lower_bound_bytes(row: Row, changes: Variant) -> float:
    """Return a lower bound on the peak after `changes`: the memory that does not depend on the batch."""
    fixed = row.memory.bytes_of("parameters") / (8 if "quantize" in changes else 1)  # as from fp32
    if "train" not in changes:
        fixed += row.memory.bytes_of("gradients")
        fixed += row.memory.bytes_of("optimizer_state") / (4 if "optimizer" in changes else 1)
    fixed /= row.variant["world_size"] if "parallel" in changes else 1
    return fixed / 2 if changes.get("precision") == "bf16-true" else fixed


def _micro_batch_bound_bytes(row: Row, changes: Variant, estimate: Estimate) -> float:
    """Return a lower bound on the peak with micro-batches, from the same changes at the row's own batch.

    There is none if activations may grow faster than the batch, as where a larger one is padded further.
    """
    if "batch" not in changes or row.variant["lengths"] or _may_couple_samples(row):
        return 0
    others = {name: value for name, value in changes.items() if name not in ("batch", "accumulate")}
    held = Counter((estimate(others) if others else row).memory.at_peak)
    share: float = changes["batch"] / row.variant["batch"]
    return held["parameters"] + held["optimizer_state"] + share * held["activations"]


def _may_couple_samples(row: Row) -> bool:
    """Whether a sample's gradient may depend on its batch. A function's own loss may be contrastive."""
    return bool(row.observed.get("couples_samples")) or "source_digest" in row.observed


def _remedy(row: Row, changes: Variant, estimate: Estimate, fits: _Test) -> Remedy:
    """Build the remedy for `changes`, which are known to fit."""
    if "batch" in changes:  # find the largest micro-batch that fits
        sizes = _micro_batch_sizes(row, changes["batch"])
        options = [changes | _micro_batches(row.variant, size) for size in sizes]
        fitting = bisect.bisect(options, False, lo=1, key=lambda option: not fits([option]))
        changes = options[fitting - 1]
    memory = estimate(changes).memory
    assert memory.peak_bytes and memory.process_bytes
    return Remedy(
        changes=changes,
        peak_bytes=memory.peak_bytes,
        process_bytes=memory.process_bytes,
        same_mathematics=CHANGES_THE_NUMERICS.isdisjoint(changes)
        and not ("batch" in changes and _may_couple_samples(row)),
    )
