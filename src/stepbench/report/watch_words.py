"""The sentences about one watched process."""

import shlex
from collections.abc import Iterator

from stepbench.core.numbers import figure, size
from stepbench.core.redaction import masked
from stepbench.core.results import Row
from stepbench.core.summary import UNEVEN
from stepbench.core.watched import Growth, Watch
from stepbench.report.labels import duration
from stepbench.study.growth import FEWEST_STEPS

_WORTH_ADVICE = 0.1  # of the step
ACTIVITY = {
    "data": "waiting for data",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer",
    "other": "the script's other work",
}


def title(row: Row) -> str:
    return f"stepbench watch: {shlex.join([row.model, *masked(row.variant['set']['arguments'])])}"


def phase_notes(watch: Watch) -> Iterator[tuple[str, str]]:
    data = watch.mean_ms["data"]
    if data is None:
        yield (
            "data",
            "no batch came from a DataLoader in the training thread. Any wait is part of other, or of "
            "forward if the script fetches between the model's call and backward().",
        )
    elif watch.gpu_growth and watch.host_data_ms is not None:
        yield (
            "data",
            f"Python waited {figure(watch.host_data_ms)} ms a step for batches, and the GPU stood idle for "
            f"{figure(data)} ms. The table shows the GPU's time.",
        )
    if watch.mean_ms["forward"] is None:
        yield "forward", "no module with parameters was called, so the forward pass is part of other."
    if watch.no_grad_ms:
        yield "forward", f"includes {figure(watch.no_grad_ms)} ms a step of calls without gradients."


def steps(row: Row, watch: Watch) -> str:
    passes, optimizers = row.variant.get("accumulate") or 1, row.observed.get("optimizers", [])
    text = f"{watch.steps:,} measured"
    if passes > 1:
        text += f", with {passes} backward passes each"
    if len(optimizers) > 1:
        text += f", with {len(optimizers)} optimizers"
    left_out = [
        f"{count:,} {what}"
        for count, what in (
            (watch.warmup_steps, "of warm-up"),
            (watch.compiling_steps, f"that compiled ({span(watch.compiling_ms or 0)})"),
            (watch.skipped_steps, "that the loss scaler skipped"),
        )
        if count
    ]
    text += f". Left out: {', '.join(left_out)}." if left_out else "."
    return text + " The script was stopped there." * (watch.ending == "stopped")


def growth_text(growth: Growth) -> str:
    if growth.bytes_per_step is None:
        return f"it takes {FEWEST_STEPS} measured steps to tell whether it grows."
    rate = size(round(growth.bytes_per_step))
    if growth.verdict == "growing":
        return f"grows by {rate} a step. {size(growth.last_bytes)} in use after the last."
    if growth.verdict == "unclear":
        return f"rose by {rate} a step, too briefly or unevenly to tell a leak. Try more steps."
    return f"no growth seen. {size(growth.last_bytes)} in use after the last step."


def largest_shares(watch: Watch) -> str:
    shares = _shares(watch)
    first, *rest = sorted(shares, key=shares.__getitem__, reverse=True)
    parts = [f"{percent(shares[first])} goes to {ACTIVITY[first]}"]
    parts += [f"{percent(shares[phase])} to {ACTIVITY[phase]}" for phase in rest[:1]]
    return " and ".join(parts)


def advice(row: Row, watch: Watch) -> Iterator[str]:
    shares, mean = _shares(watch), watch.mean_step_ms or 0
    if row.step_ms and mean > UNEVEN * row.step_ms.median:
        excess = {phase: (watch.mean_ms[phase] or 0) - getattr(row, f"{phase}_ms").median for phase in shares}
        where = ACTIVITY[max(excess, key=excess.__getitem__)]
        yield f"Some steps take much longer than the median, mostly through {where}."
    if (evaluation_ms := watch.evaluation_ms or 0) >= _WORTH_ADVICE * mean * watch.steps:
        yield (
            f"Beside the steps' {span(mean * watch.steps)}, {span(evaluation_ms)} count as evaluation: "
            "calls without gradients or in eval mode, and what follows them until training goes on."
        )
    if shares.get("data", 0) >= _WORTH_ADVICE:
        yield (
            f"To shorten the {percent(shares['data'])} spent waiting for data, try more DataLoader workers, "
            "persistent ones, or cheaper samples."
        )
    for name, growth in (("GPU", watch.gpu_growth), ("Host", watch.host_growth)):
        if growth and growth.verdict == "growing":
            yield f"{name} memory grows with every step: look for tensors that are kept, such as losses."
            break


def _shares(watch: Watch) -> dict[str, float]:
    return {phase: share for phase, share in watch.shares.items() if share is not None}


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.0095 else f"{share:.1%}"


def span(ms: float) -> str:
    return (
        f"{figure(ms)} ms" if ms < 1000 else f"{figure(ms / 1000)} s" if ms < 10_000 else duration(ms / 1000)
    )
