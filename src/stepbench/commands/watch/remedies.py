"""The end of `watch`'s report: the bottleneck, its remedy, and about how much that would gain."""

from collections.abc import Iterator

from stepbench.base.numbers import format_number, size
from stepbench.commands.watch.sentences import duration_text, other_part, percent
from stepbench.results.row import Row
from stepbench.results.watch import Bottleneck, Cause, Watch

_SHOWN = 3
NAMES: dict[Cause, str] = {
    "loader": "data loading",
    "epoch start": "restarting the loader's workers",
    "copy": "the copy to the GPU",
    "padding": "padding",
    "gpu waits": "waiting for the GPU",
    "launches": "launching kernels",
    "saving": "saving",
    "evaluation": "evaluation",
    "other": "the script's other work",
}


def remedies(row: Row, watch: Watch) -> Iterator[str]:
    """Yield a few sentences for each of the costliest causes, or say that there is none."""
    for place, found in enumerate(watch.bottlenecks[:_SHOWN]):
        opening = "Next is" if place else "The bottleneck is"
        yield f"{opening} {NAMES[found.cause]}: {_remedy(found, row, watch)}"
        yield f"That could make training up to {speedup(found)} as fast."
    if not watch.bottlenecks and watch.mean_ms.get("forward") is not None:
        yield "The bottleneck is the model's own step. stepbench profile shows where its time goes."


def speedup(found: Bottleneck) -> str:
    return f"{found.speedup:.{2 if found.speedup < 1.2 else 1}f}×"


def _remedy(found: Bottleneck, row: Row, watch: Watch) -> str:
    """The evidence for a cause, and what to do about it."""
    each_step = f"{format_number(found.saved_ms)} ms a step"
    match found.cause:
        case "loader":
            assert watch.loader
            workers, suggested = watch.loader.workers, watch.loader.suggested_workers or 0
            if suggested > workers:
                return f"the DataLoader has num_workers={workers}. Try {suggested} or more."
            return f"num_workers={workers} already takes every core. Make samples cheaper, or cache them."
        case "epoch start":
            return f"each epoch's first batch is late, by {each_step}. Set persistent_workers=True."
        case "copy":
            return (
                f"{size(watch.copied_bytes)} take {each_step}. Use pin_memory=True and copy the next batch "
                "on a second stream, or convert to floats on the GPU."
            )
        case "padding":
            return (
                f"it is {percent(row.observed['padding'])} of the positions. Batch examples of similar "
                "lengths, pack them, or let stepbench boost skip it."
            )
        case "gpu waits":
            line, ms = next(iter((watch.gpu_waits_ms or {}).items()))
            return (
                f"{line} waits {format_number(ms)} ms a step, and the GPU then idles until Python has "
                "caught up. Read values such as the loss less often, and copy with non_blocking=True."
            )
        case "launches":
            return (
                f"the GPU idles for {each_step} within the passes and the update. Use larger batches, or "
                "CUDA graphs, as stepbench boost does."
            )
        case "saving":
            total = duration_text(watch.saving_ms or 0)
            return f"it took {total}, which is {each_step}. Save less often, or in the background."
        case "evaluation":
            return f"it adds {each_step}. Evaluate less often, or on fewer samples."
        case "other":
            part = next(name for name in watch.other_parts_ms if name not in ("copy", "saving"))
            return (
                f"it takes {each_step}, most of all {other_part(part)}. Do that less often, or in a "
                "DataLoader's workers if it prepares batches."
            )
