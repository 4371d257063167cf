"""Give a script's row its predicted time, or say why it has none."""

from collections.abc import Iterator

import torch

from stepbench.axes.precision import bf16_warnings
from stepbench.results.row import Row
from stepbench.script.simulation import answer
from stepbench.script.simulation.mean_step import MeanStep
from stepbench.simulator.device.device_mode import GPU
from stepbench.simulator.time.prediction import predict_time
from stepbench.simulator.time.roofline import flops_by_precision
from stepbench.spec.simulation_orders import SimulationOrders

_NOTABLE_ERROR = 0.02


def add_time(
    row: Row, orders: SimulationOrders, seen: answer.Seen, mean: MeanStep, changes: list[str]
) -> None:
    """Fill in the row's times and counts of work. `changes` are the signs that later steps differ."""
    if not orders.target.is_named or "untimed" in row.observed:
        return
    if obstacle := next(_obstacles(seen, mean, changes), None):
        row.observed["untimed"] = obstacle.removesuffix(".")
        return
    step = mean.step()
    row.samples_per_step = max(round(step.samples), 1) if step.samples else None
    row.tokens_per_step = round(step.tokens) or None
    if step.padding is not None:
        row.observed["padding"] = step.padding
    predict_time(row, step.phases, orders.target)
    if "bf16" in flops_by_precision(step.phases):
        row.warnings += bf16_warnings(GPU)
    for scan, feed in zip(row.observed["scans"], answer.used_feeds(seen), strict=False):
        if feed in (mean.feeds or ()) and (typical := feed.typical):
            load_ms = typical.load_s and 1e3 * typical.load_s * mean.batches_per_update()
            scan |= {"sampled": typical.sampled, "load_ms": load_ms, "workers": feed.loader.num_workers}
    if step.error > _NOTABLE_ERROR:
        is_cut_short = any(feed.typical and feed.typical.is_cut_short for feed in mean.feeds or ())
        advice = " Raise --scan-time." if is_cut_short else ""
        row.warnings.append(
            f"the batches that were timed may be {step.error:.0%} from the mean one, which the interval "
            f"leaves out.{advice}"
        )


def _obstacles(seen: answer.Seen, mean: MeanStep, changes: list[str]) -> Iterator[str]:
    for feed, line in seen.generations.items():
        if feed in mean.feeds if mean.feeds else feed is None:
            yield f"{line} generates text while it trains, and the text's length depends on the weights."
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in seen.optimizers.values()):
        yield "the number of passes that LBFGS takes depends on the loss."
    yield from changes
    feeds = answer.used_feeds(seen)
    if resizing := answer.resizing(seen, feeds):
        yield f"{resizing}, and a schedule may change that later."
    yield from mean.obstacles()
    for feed in feeds:
        is_untimed = feed.trains and feed not in (mean.feeds or ())
        if is_untimed and (feed.typical.batches if feed.typical else feed.scan.varies):
            yield "the batches of a training loader vary, and it takes them in advance or in another stage."
