"""The sentences that describe one watched process, shared by the single-process and the torchrun report."""

import shlex
from collections.abc import Iterator

from stepbench.base.numbers import format_number, size
from stepbench.base.redaction import masked
from stepbench.report.labels import count, duration, grouped
from stepbench.results.row import Row
from stepbench.results.summary import UNEVEN
from stepbench.results.watch import Growth, Watch
from stepbench.study.script.gpu_load import SETTLING_S
from stepbench.study.script.growth import LONG_RUN_STEPS, MIN_STEPS

_WORTH_ADVICE = 0.1  # of the step
_NOTABLE = 0.02
_PREFIXES = ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))
_OTHER_PARTS = {
    "copy": "in the copy to the GPU",
    "after data": "after fetching a batch",
    "after forward": "after the forward pass",
    "after backward": "after the backward pass",
    "after optimizer": "after the update",
}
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
        yield "padding", "none was seen: no attention_mask, and no row that ends in a run of one id."
    if inputs := row.observed.get("inputs"):
        by_shape = grouped(("×".join(map(str, shape)), name) for name, shape in inputs.items())
        shapes = (f"{', '.join(names)} {shape}" for shape, names in by_shape.items())
        yield "inputs", f"at most {'; '.join(shapes)}."
    if row.parameters:
        trained = row.trainable_parameters or 0
        share = "all" if trained == row.parameters else count(trained)
        precision = f", in {row.observed['precision']}" if "precision" in row.observed else ""
        kernel = row.observed.get("attention_kernel")
        details = f"{precision}, with {kernel} attention" if kernel else precision
        total = count(row.parameters) if row.parameters >= 1000 else row.parameters
        yield "model", f"{total} parameters, {share} of them trained{details}."
    if row.tflops_per_s and row.flops_per_step:
        rate = f"{_flops(row.tflops_per_s * 1e12)}/s ({_flops(row.flops_per_step)} a step)"
        yield ("MFU", f"{percent(row.mfu)}, at {rate}.") if row.mfu else ("compute", f"{rate}.")
    elif watch.why_no_flops and watch.gpu_growth:
        yield "MFU", f"the FLOPs are unknown: {watch.why_no_flops}."
    load = [f"busy {percent(watch.gpu_busy)} of the time"] if watch.gpu_busy is not None else []
    if load := [*load, *([f"drawing {format_number(row.power_w)} W"] if row.power_w else [])]:
        yield "GPU", f"{', '.join(load)}."
    elif watch.gpu_growth:
        yield "GPU", f"its utilization and power take NVML, and over {SETTLING_S:g} s of measured steps."


def _flops(flops: float) -> str:
    scale, prefix = next((pair for pair in _PREFIXES if flops >= pair[0]), (1, ""))
    return f"{format_number(flops / scale)} {prefix}FLOP"


def overhead_notes(watch: Watch) -> Iterator[tuple[str, str]]:
    """Yield (topic, note) on the copy to the GPU, the waits for it, and the parts of other."""
    if watch.copied_bytes:
        yield (
            "copy",
            f"{format_number(watch.copy_ms or 0)} ms a step for {size(watch.copied_bytes)} to the GPU.",
        )
    elif watch.copy_ms is not None:
        yield "copy", "the script's own code copies nothing to the GPU."
    least_ms = _NOTABLE * (watch.mean_step_ms or 0)
    waits = [(line, ms) for line, ms in (watch.gpu_waits_ms or {}).items() if ms >= least_ms]
    if lines := [f"{format_number(ms)} ms at {line}" for line, ms in waits[:3]]:
        yield "GPU waits", f"in each step, Python waits {', '.join(lines)}."
    least_ms = _NOTABLE * (watch.mean_ms.get("other") or 0)
    parts = [(name, ms) for name, ms in watch.other_parts_ms.items() if ms >= least_ms]
    if parts and watch.has_phases():
        yield "other", f"{', '.join(f'{format_number(ms)} ms {other_part(name)}' for name, ms in parts)}."


def other_part(name: str) -> str:
    """Name a key of `other_parts_ms`, in words that follow its time."""
    return _OTHER_PARTS.get(name, f"in {name}")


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


def remarks(row: Row, watch: Watch) -> Iterator[str]:
    """Yield sentences on uneven steps, long evaluation and growing memory."""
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
    for name, growth in (("GPU", watch.gpu_growth), ("Host", watch.host_growth)):
        if growth and growth.verdict == "growing":
            yield f"{name} memory grows with every step: look for tensors that are kept, such as losses."
            break


def _shares(watch: Watch) -> dict[str, float]:
    return {phase: share for phase, share in watch.shares.items() if share is not None}


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.0095 else f"{share:.1%}"


def duration_text(ms: float) -> str:
    if ms < 1000:
        return f"{format_number(ms)} ms"
    return f"{format_number(ms / 1000)} s" if ms < 10_000 else duration(ms / 1000)
