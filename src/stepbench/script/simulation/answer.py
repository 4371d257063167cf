"""Turn what was seen of a script into its row.

The peak is that of the whole run, as `torch.cuda.max_memory_allocated` would give it at the end. Whatever the
real run may need beyond that is a doubt, and a row with a doubt never says that it fits.
"""

import dataclasses
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from stepbench.axes.attention import SDPA_KERNELS
from stepbench.base.errors import summary
from stepbench.base.gpus import CONTEXT_BYTES, Target
from stepbench.base.numbers import size
from stepbench.introspection import quantized
from stepbench.results.fits import with_uncertainty, withhold_verdict
from stepbench.results.row import Check, Row
from stepbench.runtime.optimizers import state_warnings
from stepbench.script.simulation.feed import Feed, Progress, rows_of
from stepbench.script.simulation.phases import EVALUATION, Phases
from stepbench.script.simulation.sizes import Size, size_of
from stepbench.simulator.compiled.accuracy import allowances
from stepbench.simulator.context import SimulatedGpu
from stepbench.simulator.device.device_mode import GPU
from stepbench.simulator.device.guessing import GuessingSimulator
from stepbench.simulator.memory import replay
from stepbench.simulator.memory.alloc_trace import Block, Change, Event
from stepbench.spec.simulation_orders import SimulationOrders

_LONG_RUN = 100_000  # memory growth is projected over this many updates, or over one epoch if that is longer
_RESIZED = 1.1  # a ratio of sizes. Below it, the script may only have shifted its tokens for the labels
# Changing shapes fragment the allocator's cache, which a few steps do not show. A "yes" leaves this share of
# the activations and temporaries free. It is an allowance, and no measured value.
_FRAGMENTATION = 0.2


@dataclasses.dataclass
class Seen:
    """What the hooks have seen of the script."""

    gpu: SimulatedGpu
    simulator: GuessingSimulator
    phases: Phases
    progress: Progress
    scan_s: float  # for each loader
    has_trainer: bool = False  # whether Trainer or Lightning runs the loop
    models: weakref.WeakSet[nn.Module] = dataclasses.field(default_factory=weakref.WeakSet)
    optimizers: dict[int, torch.optim.Optimizer] = dataclasses.field(default_factory=dict)
    feeds: dict[object, Feed] = dataclasses.field(default_factory=dict)
    inputs: dict[int, set[Size]] = dataclasses.field(default_factory=dict)  # of each model's training calls
    frozen_inputs: set[Size] = dataclasses.field(default_factory=set)  # of models that are not trained
    latest_inputs: Size | None = None
    # The live bytes and the latest inputs, at the end of each update that had only the largest batch.
    settled: list[tuple[int, Size | None]] = dataclasses.field(default_factory=list)
    accumulation: int = 0
    evaluated: bool = False
    skips_layers: bool = False
    generated_at: str | None = None
    # The first line that generated text on each loader's batches, before the training was timed.
    generations: dict[Feed | None, str] = dataclasses.field(default_factory=dict)
    # Where the typical batches begin and end in the allocation trace, and how many updates they took.
    typical_span: slice = dataclasses.field(default_factory=lambda: slice(0, 0))
    typical_updates: int = 0

    def note_inputs(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        named = {f"input {index}": value for index, value in enumerate(args)} | kwargs
        self.latest_inputs = size_of(named, reads_values=False)
        self.inputs.setdefault(id(model), set()).add(self.latest_inputs)

    def feed_of(self, loader: Any) -> Feed:
        """Return the loader's feed. Trainer's new loader for each evaluation needs no new scan."""
        sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler)
        collator = getattr(loader.collate_fn, "data_collator", loader.collate_fn)
        is_plain = type(sampler) in (torch.utils.data.SequentialSampler, torch.utils.data.RandomSampler)
        key = (id(loader.dataset), id(collator), rows_of(loader), type(sampler)) if is_plain else id(loader)
        if key not in self.feeds:
            self.feeds[key] = Feed(loader, self.scan_s, self.simulator, self.progress)
        return self.feeds[key]

    def tensors(self) -> Iterator[torch.Tensor]:
        """Yield the parameters and buffers of all models."""
        for model in self.models:
            yield from (*model.parameters(), *model.buffers())


def fill(orders: SimulationOrders, seen: Seen, unseen: list[str], error: BaseException | None) -> Row:
    """Return the row. `unseen` are doubts about what did not run. `error` was raised after training."""
    row, target = orders.row.model_copy(deep=True), orders.target
    feeds = used_feeds(seen)
    unsimulated = max((feed.unsimulated_bytes for feed in feeds), default=0)
    events = _whole_run(seen, unsimulated)
    whole = replay.Recording([], [], events, _later_updates(events[_end_of_update(1, seen, events) :]))
    row.memory, row.fits = replay.estimate_memory(whole, target, CONTEXT_BYTES)
    is_compiled = seen.gpu.compiler.was_called and not orders.eager_because
    if is_compiled:
        # From an emptied cache after the second update, in which `boost` captures here.
        start = _end_of_update(2, seen, events)
        later = replay.Recording(events[:start], [], events[start:], later=[])
        memory, fits = replay.estimate_memory(later, target, CONTEXT_BYTES)
        row.observed["steady_memory"] = {
            "peak_bytes": memory.peak_bytes,
            "reserved_bytes": memory.reserved_bytes,
        }
        if orders.boosts:
            row.memory, row.fits = memory, fits
    row.memory.by_kind = {**(row.memory.at_peak or {}), **seen.phases.largest}
    _describe(row, seen, feeds)
    row.warnings += _caveats(seen, feeds)
    _allow_for_shapes(row, feeds, target)
    if is_compiled:
        row.fits = with_uncertainty(row.fits, row.memory, target, *allowances(row.memory))
    doubts = [*_doubts_about_data(seen, feeds), *_doubts_about_steps(seen), *unseen]
    doubts += _doubts_about_growth(seen, feeds, (target.memory_bytes or 0) - (row.memory.process_bytes or 0))
    if error:
        doubts.append(f"the script failed after its training steps: {summary(error, 200)}")
    if doubts:
        row.observed["doubts"] = doubts
        if row.fits not in ("no", None):
            row.observed["stand_in_fits"], row.fits = row.fits, None
    if orders.eager_because:
        withhold_verdict(row, {"compile": "off"}, orders.eager_because, target)
    return row


def shapes_vary(seen: Seen) -> bool:
    """Whether the training batches are known to differ in shape."""
    scans = (feed.scan for feed in seen.feeds.values() if feed.trains)
    return any(scan.varies for scan in scans) or any(len(sizes) > 1 for sizes in seen.inputs.values())


def used_feeds(seen: Seen) -> list[Feed]:
    """Return the loaders that the script has trained or evaluated on."""
    feeds = [feed for feed in seen.feeds.values() if feed.latest]
    if not any(feed.trains for feed in feeds):  # the batches were taken in advance, as by `list(loader)`
        for feed in feeds:
            feed.trains = not feed.evaluates
    return [feed for feed in feeds if feed.trains or feed.evaluates]


def _whole_run(seen: Seen, unsimulated_bytes: int) -> list[Event]:
    """Return the allocation trace, with the evaluations that the real run has and this one had not.

    One that ran before the first update is repeated at the end, beside the optimizer's state. The results of
    batches that were left out count twice, since concatenating them makes a copy.
    """
    phases = seen.phases
    phases.label_parameters(seen.tensors())
    phases.enter("")
    events = list(seen.simulator.alloc_trace.events)
    events[seen.typical_span] = _without_training(events[seen.typical_span])
    for early in phases.early_evaluations():
        events += [*_repeated(early, seen.simulator.alloc_trace.live), EVALUATION]
    if not unsimulated_bytes:
        return events
    extended: list[Event] = []
    start = 0
    for end, event in enumerate(events):
        if isinstance(event, str):
            kept = Block(2 * unsimulated_bytes, "(results of evaluation)")
            part = events[start:end]
            extended += [Change(kept, True), *part, Change(kept, False)] if event == EVALUATION else part
            extended.append(event)
            start = end + 1
    return extended


def _end_of_update(number: int, seen: Seen, events: list[Event]) -> int:
    """Return the position after that update's last phase, or an earlier one's if no update follows it."""
    end = max(seen.phases.update_ends[:-1][:number], default=0)
    phases = sum(isinstance(event, str) for event in seen.simulator.alloc_trace.events[:end])
    ends = [at + 1 for at, event in enumerate(events) if isinstance(event, str)]
    return ends[phases] if end else 0


def _later_updates(events: list[Event]) -> list[Change]:
    """Return more updates and evaluations like these, in which the allocator's layout settles.

    The script is stopped within an update, which still holds its gradients and perhaps its outputs. Each of
    those is freed first if an earlier update has freed its like, or it would be there twice.
    """
    repeated = replay.more_steps(events)
    freed = {(block.size, block.module, block.kind) for block, _ in repeated}
    is_live = dict(event for event in events if isinstance(event, Change))
    held = (block for block in is_live if is_live[block] and block.kind in ("gradients", "activations"))
    replaced = (block for block in held if (block.size, block.module, block.kind) in freed)
    return [*(Change(block, False) for block in replaced), *repeated]


def _without_training(events: list[Event]) -> list[Event]:
    """Leave out the blocks that training both allocates and frees, so that typical batches change no peak."""
    counts, phase = Counter[Block](), ""
    for event in reversed(events):
        if isinstance(event, str):
            phase = event
        elif not (event.allocated and phase == EVALUATION):
            counts[event.block] += 1
    return [event for event in events if isinstance(event, str) or counts[event.block] < 2]


def _repeated(events: list[Event], live: set[Block]) -> list[Change]:
    """Return a phase's changes, complete with its inputs' allocations and its results' frees."""
    changes = [event for event in events if isinstance(event, Change) and event.block not in live]
    counts = Counter(change.block for change in changes)
    open_ends = [change for change in changes if counts[change.block] == 1]
    inputs = [Change(block, True) for block, allocated in open_ends if not allocated]
    return [*inputs, *changes, *(Change(block, False) for block, allocated in open_ends if allocated)]


def _describe(row: Row, seen: Seen, feeds: list[Feed]) -> None:
    parameters = {weight for model in seen.models for weight in model.parameters()}
    row.parameters = sum(map(quantized.numel, parameters)) or None
    row.trainable_parameters = sum(weight.numel() for weight in parameters if weight.requires_grad) or None
    row.check = Check(verdict="skipped", reason="an estimate has no values to compare.")
    kernels = [kernel for kernel in SDPA_KERNELS if kernel in seen.gpu.attention.chosen]
    row.observed |= {
        "attention_kernel": "+".join(kernels) or None,
        "optimizers": [type(optimizer).__name__ for optimizer in seen.optimizers.values()],
        "simulated_updates": seen.progress.updates - seen.typical_updates,
        "micro_batches": seen.accumulation,
        "evaluated": seen.evaluated,
        "scans": [
            {
                "use": "training" if feed.trains else "evaluation",
                "order": feed.scan.order,
                "examples": feed.scan.examples,
                "of_examples": feed.scan.of_examples,
                "complete": feed.scan.is_complete,
                "one_shape": not feed.scan.varies,
                "largest": feed.scan.batches[0].size.largest_shapes(),
            }
            for feed in feeds
        ],
    }
    if sizes := [inputs for each in seen.inputs.values() for inputs in each]:
        row.observed["inputs"] = max(sizes, key=lambda inputs: inputs.rank).largest_shapes()
    if seen.simulator.routed_at:
        row.observed["routing"] = "even"


def _allow_for_shapes(row: Row, feeds: list[Feed], target: Target) -> None:
    """Weaken a "yes" by fragmentation, and a "no" that needs all the largest examples to meet."""
    at_peak = row.memory.at_peak or {}
    varying = at_peak.get("activations", 0) + at_peak.get("temporaries", 0)
    certain = min((feed.scan.certain_share for feed in feeds), default=1.0)
    less = round(varying * (1 - certain)) + 2 * max((feed.unsimulated_bytes for feed in feeds), default=0)
    # The allocator releases its cache before it fails, so the allowance goes on top of the tensors.
    tensors = row.memory.model_copy(update={"process_bytes": (row.memory.peak_bytes or 0) + CONTEXT_BYTES})
    more = round(_FRAGMENTATION * varying) if any(feed.scan.varies for feed in feeds) else 0
    row.fits = with_uncertainty(row.fits, tensors, target, less, more)


def _doubts_about_data(seen: Seen, feeds: list[Feed]) -> Iterator[str]:
    for feed in feeds:
        scan, use = feed.scan, "training" if feed.trains else "evaluation"
        if not (scan.is_complete or scan.is_stacked):
            yield f"the {use} data that was not scanned may have a larger batch. Raise --scan-time."
        elif scan.order == "sampled" and scan.varies:
            yield f"the {use} data is batched by the script's own rule, and another epoch may differ."
        if scan.is_random:
            yield f"the same {use} examples come in different sizes, so a later draw may be larger."
        if scan.batches[0].size.is_text:
            yield f"the {use} loader gives text, which was ranked by its characters and not by its tokens."
        if feed.trains and not feed.is_covered:
            yield "not all of the largest batches were seen to run beside the optimizer's state."
    if not any(feed.trains for feed in feeds):
        if not seen.inputs:
            yield "the script uses neither a DataLoader nor a module, so its batches were not seen."
        elif any(len(sizes) > 1 for sizes in seen.inputs.values()):
            yield "the batches vary in shape and come from no DataLoader, so a later one may be larger."
    elif len({inputs for _, inputs in seen.settled}) > 1:
        yield "the model's inputs vary in shape although the loader's batch does not, so they may get larger."
    elif resized := resizing(seen, feeds):
        yield f"{resized}. A schedule may make that larger later."


def resizing(seen: Seen, feeds: list[Feed]) -> str | None:
    """Describe how the script resizes the loader's batch, if no model gets any part of it in its own size."""
    loaded = [shape for feed in feeds if feed.trains for _, shape in feed.scan.batches[0].size.shapes]
    given = [
        shape for inputs in seen.frozen_inputs.union(*seen.inputs.values()) for _, shape in inputs.shapes
    ]
    pairs = [(a, b) for a in loaded for b in given if len(a) == len(b) > 1 and a[0] == b[0]]
    sizes = [sorted(map(math.prod, pair)) for pair in pairs]
    if not pairs or any(larger <= _RESIZED * smaller for smaller, larger in sizes):
        return None
    before, after = max(pairs, key=lambda pair: list(map(math.prod, pair)))
    return f"the script resizes the loader's {'×'.join(map(str, before))} to {'×'.join(map(str, after))}"


def _doubts_about_growth(seen: Seen, feeds: list[Feed], free_bytes: int) -> Iterator[str]:
    """Yield a doubt if what each update keeps would fill the GPU. It counts twice, as `cat` makes a copy."""
    live = [live_bytes for live_bytes, _ in seen.settled]
    growth = min((after - before for before, after in itertools.pairwise(live)), default=0)
    epochs = [feed.length() for feed in feeds if feed.trains and feed.length() < math.inf]
    if growth > 0 and 2 * growth * max([_LONG_RUN, *epochs]) > free_bytes:
        yield f"each update keeps {size(growth)} more on the GPU. If that goes on, the GPU fills up."


def _doubts_about_steps(seen: Seen) -> Iterator[str]:
    if seen.progress.updates < 2:
        yield "the script made only one update, so no pass ran beside the optimizer's state."
    if line := seen.simulator.counted_at:
        yield f"{line} reads a number that depends on the weights, and got a guess."
    if seen.generated_at:
        yield f"{seen.generated_at} generates text, whose length depends on the weights."
    if any(isinstance(module, nn.RNNBase) for model in seen.models for module in model.modules()):
        yield "cuDNN keeps different buffers for recurrent layers, so their activations are a rough guess."


def _caveats(seen: Seen, feeds: list[Feed]) -> Iterator[str]:
    simulator = seen.simulator
    if simulator.branched_at:
        yield f"{simulator.branched_at} tests values that depend on the weights. Only one outcome was run."
    if simulator.masked_at:
        yield f"{simulator.masked_at} selects by a mask that depends on the weights. All was selected."
    if simulator.routed_at:
        yield f"{simulator.routed_at} depends on a top-k or an argmax. All choices are taken equally often."
    if seen.skips_layers:
        yield "LayerDrop skips random layers. This is the largest step, which skips none."
    if unsimulated := max((feed.unsimulated_bytes for feed in feeds), default=0):
        yield (
            f"evaluation keeps its results on the GPU. The batches that did not run would add "
            f"{size(unsimulated)}, which is counted twice to allow for concatenating them."
        )
    for optimizer in seen.optimizers.values():
        yield from state_warnings(optimizer, GPU)
    for asked, used in seen.gpu.external_attention.replacements.items():
        yield f"transformers gives this model {used} in place of {asked}."
