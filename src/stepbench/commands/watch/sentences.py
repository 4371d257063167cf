"""The sentences that describe one watched process, shared by the single-process and the torchrun report."""

import shlex
from collections.abc import Iterator

from stepbench.base.numbers import format_number, size
from stepbench.base.redaction import masked
from stepbench.report.labels import count, duration, grouped
from stepbench.results.row import Row
from stepbench.results.summary import UNEVEN
from stepbench.results.watch import Growth, Watch
from stepbench.study.script.growth import LONG_RUN_STEPS, MIN_STEPS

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


def work_notes(row: Row, watch: Watch) -> Iterator[tuple[str, str]]:
    """Yield (topic, note) on the throughput, the batches, the model and the GPU's load."""
    rates = [
        (row.tokens_per_s, row.tokens_per_step, "tokens"),
        (row.samples_per_s, row.samples_per_step, "samples"),
    ]
    if parts := [f"{count(rate)} {unit} a second ({each:,} a step)" for rate, each, unit in rates if rate]:
        yield "throughput", f"{' and '.join(parts)}."
    if (padding := row.observed.get("padding")) is not None:
        yield "padding", f"{percent(padding)} of the positions. They do not count as tokens."
    elif row.tokens_per_s:
        yield "padding", "the model got no attention_mask, so any padding counts as tokens."
    if inputs := row.observed.get("inputs"):
        by_shape = grouped(("×".join(map(str, shape)), name) for name, shape in inputs.items())
        shapes = (f"{', '.join(names)} {shape}" for shape, names in by_shape.items())
        yield "inputs", f"at most {'; '.join(shapes)}."
    if row.parameters:
        trained = row.trainable_parameters or 0
        share = "all" if trained == row.parameters else count(trained)
        precision = f", in {row.observed['precision']}" if "precision" in row.observed else ""
        yield "model", f"{count(row.parameters)} parameters, {share} of them trained{precision}."
    load = [f"busy {percent(watch.gpu_busy)} of the time"] if watch.gpu_busy is not None else []
    if load := [*load, *([f"drawing {format_number(row.power_w)} W"] if row.power_w else [])]:
        yield "GPU", f"{', '.join(load)}."


def phase_notes(watch: Watch) -> Iterator[tuple[str, str]]:
    """Yield (phase, note) where a phase's time needs explaining, such as a phase that was never seen."""
    data, on_host = watch.mean_ms["data"], watch.host_data_ms
    waited = "" if on_host is None else f"Python waited {format_number(on_host)} ms a step for batches"
    if not watch.has_phases():
        if waited:
            yield "data", f"{waited}."
        return
    if data is None:
        yield "data", "no batch came from a DataLoader in the training thread. Any wait counts as other."
    elif watch.gpu_growth and waited:
        idle = f"the GPU stood idle for {format_number(data)} ms"
        yield "data", f"{waited}, and {idle}. The table shows the GPU's time."
    if watch.mean_ms["forward"] is None:
        yield "forward", "no module with parameters was called, so the forward pass counts as other."
    if watch.no_grad_ms:
        yield "forward", f"includes {format_number(watch.no_grad_ms)} ms a step of calls without gradients."


def steps(row: Row, watch: Watch) -> str:
    """Describe how many steps were measured, and which were excluded."""
    passes, optimizers = row.variant.get("accumulate") or 1, row.observed.get("optimizers", [])
    text = f"{watch.steps:,} measured"
    if passes > 1:
        text += f", with {passes} backward passes each"
    if len(optimizers) > 1:
        text += f", with {len(optimizers)} optimizers"
    excluded = [
        f"{number:,} {what}"
        for number, what in (
            (watch.warmup_steps, "of warm-up"),
            (watch.compiling_steps, f"that compiled ({duration_text(watch.compiling_ms or 0)})"),
            (watch.skipped_steps, "that the loss scaler skipped"),
        )
        if number
    ]
    text += f". Excluded: {', '.join(excluded)}." if excluded else "."
    return f"{text} The script was stopped there." if watch.ending == "stopped" else text


def growth_text(growth: Growth) -> str:
    """Describe the leak detector's verdict."""
    if growth.bytes_per_step is None:
        return f"it takes {MIN_STEPS} measured steps to tell whether it grows."
    rate = size(round(growth.bytes_per_step))
    if growth.verdict == "growing":
        return f"grows by {rate} a step. {size(growth.last_bytes)} in use after the last step."
    if growth.verdict == "slight":
        in_all = size(round(growth.bytes_per_step * LONG_RUN_STEPS))
        return f"rose by {rate} a step, which is harmless: {in_all} in {LONG_RUN_STEPS:,} steps."
    if growth.verdict == "unclear":
        return f"rose by {rate} a step, too briefly or unevenly to tell a leak. Try more steps."
    return f"no growth seen. {size(growth.last_bytes)} in use after the last step."


def largest_shares(watch: Watch) -> str:
    """Describe the two phases that take the most time."""
    shares = _shares(watch)
    first, *rest = sorted(shares, key=shares.__getitem__, reverse=True)
    parts = [f"{percent(shares[first])} goes to {ACTIVITY[first]}"]
    parts += [f"{percent(shares[phase])} to {ACTIVITY[phase]}" for phase in rest[:1]]
    return " and ".join(parts)


def advice(row: Row, watch: Watch) -> Iterator[str]:
    """Yield sentences on uneven steps, long evaluation, slow data loading, padding and growing memory."""
    shares, mean = _shares(watch), watch.mean_step_ms or 0
    if shares and row.step_ms and mean > UNEVEN * row.step_ms.median:
        excess = {phase: (watch.mean_ms[phase] or 0) - getattr(row, f"{phase}_ms").median for phase in shares}
        where = ACTIVITY[max(excess, key=excess.__getitem__)]
        yield f"Some steps take much longer than the median, mostly through {where}."
    if (evaluation_ms := watch.evaluation_ms or 0) >= _WORTH_ADVICE * mean * watch.steps:
        yield (
            f"Besides the steps' {duration_text(mean * watch.steps)}, {duration_text(evaluation_ms)} count "
            "as evaluation: calls whose results were not seen to reach the loss, and what follows them. "
            f"With that, a step takes {format_number(mean + evaluation_ms / watch.steps)} ms."
        )
    if shares.get("data", 0) >= _WORTH_ADVICE:
        yield (
            f"To shorten the {percent(shares['data'])} spent waiting for data, try more DataLoader workers, "
            f"persistent ones, or cheaper samples.{_gain('Without that wait', shares['data'])}"
        )
    passes = shares.get("forward", 0) + shares.get("backward", 0)
    if (wasted := passes * (row.observed.get("padding") or 0)) >= _WORTH_ADVICE:
        yield (
            f"{percent(row.observed['padding'])} of the positions are padding: batch examples of similar "
            "lengths, pack them, or let stepbench boost skip it."
            + _gain("If time follows the tokens", wasted)
        )
    for name, growth in (("GPU", watch.gpu_growth), ("Host", watch.host_growth)):
        if growth and growth.verdict == "growing":
            yield f"{name} memory grows with every step: look for tensors that are kept, such as losses."
            break


def _gain(condition: str, share: float) -> str:
    """A sentence on the speedup from saving this share of the step."""
    return f" {condition}, training would be up to {1 / (1 - share):.1f}× as fast." if share < 0.99 else ""


def _shares(watch: Watch) -> dict[str, float]:
    return {phase: share for phase, share in watch.shares.items() if share is not None}


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.0095 else f"{share:.1%}"


def duration_text(ms: float) -> str:
    if ms < 1000:
        return f"{format_number(ms)} ms"
    return f"{format_number(ms / 1000)} s" if ms < 10_000 else duration(ms / 1000)
