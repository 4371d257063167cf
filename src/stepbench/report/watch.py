"""The steps of a watched script in a terminal."""

import shlex
from collections.abc import Iterator

from rich.console import Console

from stepbench.core.numbers import figure, size
from stepbench.core.results import Results, Row, Timing
from stepbench.core.watch_protocol import STEP_PHASES
from stepbench.core.watched import Growth, Watch
from stepbench.report.labels import duration
from stepbench.report.tables import Column, plain, print_notes, print_table, print_trimmed
from stepbench.study.growth import FEWEST_STEPS

_WORTH_ADVICE = 0.1  # of the step
_UNEVEN = 1.2  # mean over median
_ACTIVITY = {
    "data": "waiting for data",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer",
    "other": "the script's other work",
}


def print_watch(results: Results, console: Console) -> None:
    for row in results.rows:
        if row.watch:
            _print_row(row, row.watch, results, console)


def _print_row(row: Row, watch: Watch, results: Results, console: Console) -> None:
    command = shlex.join([row.model, *row.variant["set"]["arguments"]])
    print_trimmed(console, plain(f"stepbench watch: {command}", "bold"))
    if device := results.environment.get("device_name"):
        print_trimmed(console, plain(f"{device}, torch {results.environment.get('torch')}"))
    warnings = [("warning", text) for text in row.warnings]
    if row.status != "ok":
        times = ", ".join(map(figure, (row.warmup_ms or [])[:10]))
        print_notes(console, [("warm-up", f"{times} ms")] * bool(times) + warnings)
        console.print()
        print_trimmed(console, plain(f"Nothing was measured: {row.reason}", "bold"))
        return
    console.print()
    print_table(console, _columns(row, watch), [[*STEP_PHASES, "step"]])
    print_notes(console, [*_notes(row, watch), *warnings])
    console.print()
    print_trimmed(console, plain(" ".join(_conclusion(row, watch)), "bold"))


def _columns(row: Row, watch: Watch) -> list[Column[str]]:
    means = {**watch.mean_ms, "step": watch.mean_step_ms}

    def timing(phase: str) -> Timing | None:
        found: Timing | None = getattr(row, f"{phase}_ms")
        return found

    def interval(phase: str) -> str:
        found = timing(phase)
        if not found or found.low is None or found.high is None:
            return ""
        return f"{figure(found.low)}–{figure(found.high)}"

    return [
        Column("phase", str, "left"),
        Column("median ms", lambda phase: figure(found.median) if (found := timing(phase)) else "not seen"),
        Column("95% interval", interval),
        Column("mean ms", lambda phase: "" if (mean := means[phase]) is None else figure(mean)),
        Column("share", lambda phase: "" if (share := watch.shares.get(phase)) is None else _percent(share)),
    ]


def _notes(row: Row, watch: Watch) -> Iterator[tuple[str, str]]:
    yield "steps", _steps(row, watch)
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
    if watch.evaluation_ms:
        yield "evaluation", f"{_span(watch.evaluation_ms)} in all, which is part of no step."
    yield "memory", _peak(row, watch)
    for name, growth in (("GPU memory", watch.gpu_growth), ("host memory", watch.host_growth)):
        if growth:
            yield name, _growth(growth)


def _steps(row: Row, watch: Watch) -> str:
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
            (watch.compiling_steps, f"that compiled ({_span(watch.compiling_ms or 0)})"),
            (watch.skipped_steps, "that the loss scaler skipped"),
        )
        if count
    ]
    text += f". Left out: {', '.join(left_out)}." if left_out else "."
    return text + " The script was stopped there." * (watch.ending == "stopped")


def _peak(row: Row, watch: Watch) -> str:
    memory = row.memory
    if memory.peak_bytes is None:
        return f"peak {size(memory.process_bytes)} resident, for the whole process."
    higher = watch.peak_with_evaluation_bytes
    with_evaluation = f" ({size(higher)} with evaluation)" if higher else ""
    return (
        f"peak {size(memory.peak_bytes)} of tensors{with_evaluation}, {size(memory.reserved_bytes)} reserved."
    )


def _growth(growth: Growth) -> str:
    if growth.bytes_per_step is None:
        return f"it takes {FEWEST_STEPS} measured steps to tell whether it grows."
    rate = size(round(growth.bytes_per_step))
    if growth.verdict == "growing":
        return f"grows by {rate} a step. {size(growth.last_bytes)} in use after the last."
    if growth.verdict == "unclear":
        return f"rose by {rate} a step, too briefly or unevenly to tell a leak. Try more steps."
    return f"no growth seen. {size(growth.last_bytes)} in use after the last step."


def _conclusion(row: Row, watch: Watch) -> Iterator[str]:
    shares = {phase: share for phase, share in watch.shares.items() if share is not None}
    first, *rest = sorted(shares, key=shares.__getitem__, reverse=True)
    parts = [f"{_percent(shares[first])} goes to {_ACTIVITY[first]}"]
    parts += [f"{_percent(shares[phase])} to {_ACTIVITY[phase]}" for phase in rest[:1]]
    mean = watch.mean_step_ms or 0
    yield f"A step takes {figure(mean)} ms on average: {' and '.join(parts)}."
    if row.step_ms and mean > _UNEVEN * row.step_ms.median:
        excess = {phase: (watch.mean_ms[phase] or 0) - getattr(row, f"{phase}_ms").median for phase in shares}
        where = _ACTIVITY[max(excess, key=excess.__getitem__)]
        yield f"Some steps take much longer than the median, mostly through {where}."
    if (evaluation_ms := watch.evaluation_ms or 0) >= _WORTH_ADVICE * mean * watch.steps:
        yield (
            f"Beside the steps' {_span(mean * watch.steps)}, {_span(evaluation_ms)} count as evaluation: "
            "calls without gradients or in eval mode, and what follows them until training goes on."
        )
    if shares.get("data", 0) >= _WORTH_ADVICE:
        yield "Try more DataLoader workers, persistent ones, or cheaper samples."
    for name, growth in (("GPU", watch.gpu_growth), ("Host", watch.host_growth)):
        if growth and growth.verdict == "growing":
            yield f"{name} memory grows with every step: look for tensors that are kept, such as losses."
            break


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.0095 else f"{share:.1%}"


def _span(ms: float) -> str:
    return (
        f"{figure(ms)} ms" if ms < 1000 else f"{figure(ms / 1000)} s" if ms < 10_000 else duration(ms / 1000)
    )
