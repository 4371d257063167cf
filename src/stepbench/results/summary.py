"""Compute a row's metrics from its raw samples."""

import statistics

from stepbench.base.gpus import peak_tflops
from stepbench.results.rank_metrics import summarize_ranks
from stepbench.results.row import PHASES, Process, Row
from stepbench.results.stats import Rule

UNEVEN = 1.2  # mean over median
_UNEVEN_WARNING = "some steps take much longer than the rest, so the median step understates the cost."


def _uneven(row: Row) -> bool:
    return all(statistics.fmean(p.step_ms) > UNEVEN * statistics.median(p.step_ms) for p in row.processes)


def has_periodic_cost(row: Row) -> bool:
    """Whether the mean step is well above the median in every process. Throughput then uses the mean.

    This needs several processes, because in a single one it could just be a disturbance.
    """
    return len(row.processes) > 1 and _uneven(row)


def goes_by_the_mean(row: Row) -> bool:
    """Whether throughput uses the mean step. A script's does, since its batches differ in their work."""
    return row.watch is not None or has_periodic_cost(row)


def mean_step_ms(row: Row) -> float:
    return statistics.geometric_mean(statistics.fmean(process.step_ms) for process in row.processes)


def startup_s(process: Process) -> float:
    """Return the seconds that warm-up took beyond the same number of steady steps."""
    steady = statistics.median(process.step_ms)
    return max(0.0, sum(process.warmup_ms) - steady * len(process.warmup_ms)) / 1000


def summarize(row: Row, rule: Rule, device_name: str | None) -> None:
    """Fill in the row's times, rates, MFU, energy and compile times, in place."""
    row.step_ms = rule.timing([process.step_ms for process in row.processes])
    for phase in (*PHASES, "data", "other"):
        samples = [getattr(process, f"{phase}_ms") for process in row.processes]
        setattr(row, f"{phase}_ms", rule.timing(samples) if all(samples) else None)
    row.interval = "across-processes" if len(row.processes) > 1 else "within-process"
    row.warmup_ms = row.processes[0].warmup_ms
    summarize_ranks(row, rule)

    seconds = row.step_ms.median / 1000
    row.warnings = [text for text in row.warnings if not text.startswith(_UNEVEN_WARNING)]
    if has_periodic_cost(row):
        seconds = mean_step_ms(row) / 1000
        row.warnings.append(
            f"{_UNEVEN_WARNING} Throughput and speedups use the mean, {seconds * 1000:.1f} ms."
        )
    elif _uneven(row):
        row.warnings.append(f"{_UNEVEN_WARNING} More rounds would show whether that is the machine's doing.")
    if row.watch:
        seconds = mean_step_ms(row) / 1000
    for unit in ("samples", "tokens"):
        counted = [getattr(process, f"{unit}_per_step") for process in row.processes]
        per_step = statistics.geometric_mean(counted) if all(counted) else getattr(row, f"{unit}_per_step")
        setattr(row, f"{unit}_per_s", per_step / seconds if per_step else None)
    row.tflops_per_s = row.flops_per_step / seconds / 1e12 if row.flops_per_step else None
    precision = row.variant.get("precision") or row.observed.get("precision")
    peak = peak_tflops(device_name, row.observed.get("computes_in") or precision)
    row.mfu = row.tflops_per_s / peak / len(row.ranks or [row]) if row.tflops_per_s and peak else None
    row.gb_per_s = row.bytes_per_step / seconds / 1e9 if row.bytes_per_step else None
    row.energy_j = row.power_w * seconds if row.power_w else None

    if row.compilation:
        cold = [startup_s(process) for process in row.processes if process.cold]
        warm = [startup_s(process) for process in row.processes if process.cold is False]
        row.compilation.cold_s = statistics.median(cold) if cold else None
        row.compilation.warm_s = statistics.median(warm) if warm else None
