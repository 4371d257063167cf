"""Compare each row with its group's baseline: speedup, memory saved, scaling and compile break-even.

Steps within one process are correlated, so each process counts as one sample. A row and its baseline run
close together in every round, so pairing them by round cancels most of the machine's drift. For round r:

    d[r]     = log(baseline's time[r] / row's time[r]) + log(row's work / baseline's work)
    speedup  = exp(mean(d))
    interval = exp(mean(d) ± t * stdev(d) / sqrt(rounds))

A time is the process's median step, or its mean for a script or a periodic cost. Work is the tokens or
samples per step, so a speedup is a ratio of throughputs. `Rule` in results/stats.py chooses Student's t and
turns the interval into a verdict: `same` if it lies within ±2%, else `faster` or `slower` if it excludes 1,
else `unclear`.
"""

import math
from collections.abc import Sequence

from stepbench.axes.optimizer import IMPLEMENTATIONS
from stepbench.axes.parallel import rank_count
from stepbench.results.row import PHASES, Comparison, Process, Row, Scaling
from stepbench.results.stats import MIN_ROUNDS, SAME_WITHIN, Rule, log_time, rounds_to_settle
from stepbench.results.summary import goes_by_the_mean, mean_step_ms, startup_s

UNKNOWN_WORK = (
    "the samples in a step could not be counted, so the step times say nothing of throughput. "
    "They are counted from a DataLoader's batches, or from the model's inputs."
)


def log_ratios(baseline: Row, row: Row, phase: str = "step", before: float = math.inf) -> list[float]:
    """Return log(row's throughput / baseline's) for each round before `before` in which both ran."""
    theirs = {process.round: process for process in baseline.processes}
    by_mean = goes_by_the_mean(baseline) or goes_by_the_mean(row)
    found = []
    for process in row.processes:
        other, samples = theirs.get(process.round), getattr(process, f"{phase}_ms")
        if other and samples and process.round < before and (reference := getattr(other, f"{phase}_ms")):
            work = (
                _work_of_scripts(baseline, row, other, process) if row.watch else _work_ratio(baseline, row)
            )
            # Unknown work counts as equal, so that the rounds end. `_comparison` then gives no speedup.
            found.append(log_time(reference, by_mean) - log_time(samples, by_mean) + math.log(work or 1))
    return found


def _work_of_scripts(baseline: Row, row: Row, theirs: Process, own: Process) -> float | None:
    """Return a process's work per step over the baseline's in the same round, or None if that is unknown."""
    for name in ("tokens_per_step", "samples_per_step"):
        if getattr(own, name) and getattr(theirs, name):
            return float(getattr(own, name) / getattr(theirs, name))
    return 1.0 if (row.model, row.variant["set"]) == (baseline.model, baseline.variant["set"]) else None


def _work_ratio(baseline: Row, row: Row) -> float:
    """Return the row's work per step over the baseline's, in tokens, else samples, else micro-batches."""
    if row.tokens_per_step and baseline.tokens_per_step:
        return row.tokens_per_step / baseline.tokens_per_step
    if row.samples_per_step and baseline.samples_per_step:
        return row.samples_per_step / baseline.samples_per_step
    return _micro_batches(row) / _micro_batches(baseline)


def _micro_batches(row: Row) -> int:
    return int(row.variant.get("accumulate", 1)) * rank_count(row.variant)


def compare(group: Sequence[Row], rule: Rule) -> None:
    """Set each row's comparison with the group's first row, its scaling and its break-even steps.

    `group` holds the measured rows of one model, shape and --phases, in grid order.
    """
    for row in group:
        row.versus_baseline = None if row is group[0] else _comparison(group[0], row, rule)
        row.scaling = _scaling(row, group, rule)
        if row.compilation:
            row.compilation.break_even_steps = _break_even(row, group, rule)


def _comparison(baseline: Row, row: Row, rule: Rule) -> Comparison:
    is_known = not row.watch or _work_of_scripts(baseline, row, baseline.processes[0], row.processes[0])
    ratios = log_ratios(baseline, row) if is_known else []
    by_phase = {phase: log_ratios(baseline, row, phase) for phase in PHASES if is_known}
    comparison = Comparison(
        **rule.speedup(ratios).model_dump(),
        baseline=baseline.id,
        rounds=len(ratios),
        phases={phase: rule.speedup(logs) for phase, logs in by_phase.items() if logs},
    )
    if row.memory.peak_bytes and baseline.memory.peak_bytes:
        comparison.memory_saved = 1 - row.memory.peak_bytes / baseline.memory.peak_bytes
    if not is_known:
        comparison.advice = UNKNOWN_WORK
    elif comparison.verdict == "unclear":
        comparison.advice = _advice(ratios, rule)
    return comparison


def _scaling(row: Row, group: Sequence[Row], rule: Rule) -> Scaling | None:
    """Return the scaling efficiency: the speedup over one rank, divided by the number of ranks.

    The reference is the same variant at world size 1, or else without --parallel.
    """
    if (ranks := rank_count(row.variant)) == 1:
        return None
    twins = ({**row.variant, "world_size": 1, "parallel": kind} for kind in (row.variant["parallel"], "none"))
    if (single := next((other for twin in twins for other in group if other.variant == twin), None)) is None:
        return None
    share = rule.speedup([log - math.log(ranks) for log in log_ratios(single, row)])
    if share.speedup is None:
        return None
    return Scaling(one_rank=single.id, efficiency=share.speedup, low=share.low, high=share.high)


def _advice(ratios: Sequence[float], rule: Rule) -> str:
    """Say what would settle an `unclear` verdict."""
    if not rule.comparison_settled(ratios):
        return "it has not run all its rounds yet. With --out, --resume runs the rest."
    if len(ratios) < 2:
        return f"a verdict needs several processes per row: use --rounds {MIN_ROUNDS} or more."
    if needed := rounds_to_settle(ratios):
        return f"about {needed} rounds would settle it (--rounds {needed}; --resume keeps the saved ones)."
    return (
        f"at this noise even 200 rounds would not tell it from a {SAME_WITHIN:.0%} difference. "
        "Use a quieter machine, or more --steps."
    )


def _break_even(row: Row, group: Sequence[Row], rule: Rule) -> int | None:
    """Return the number of steps after which compiling has paid for itself.

    The reference is the fastest uncompiled row of the same variant. Return None if the grid has none, or if
    the compiled row is not clearly faster.
    """
    impl = row.variant["optimizer_impl"]
    uncompiled = [
        {
            **row.variant,
            "compile": "off",
            "fullgraph": row.variant["fullgraph"] and False,
            "optimizer_impl": other,
        }
        for other in (IMPLEMENTATIONS if impl == "compiled" else [impl])
        if other != "compiled"
    ]
    twins = [
        other
        for other in group
        if other is not row and other.model == row.model and other.variant in uncompiled
    ]
    twin = min(twins, key=lambda other: other.step_ms.median if other.step_ms else math.inf, default=None)
    if not (twin and twin.step_ms and row.step_ms and row.compilation and row.compilation.cold_s is not None):
        return None
    gain_s = (twin.step_ms.median - row.step_ms.median) / 1000
    ratio = rule.speedup(log_ratios(twin, row))
    if row.watch and ratio.speedup:  # the two measure other batches, so their steps differ in work
        gain_s = mean_step_ms(twin) * (1 - 1 / ratio.speedup) / 1000
    if gain_s <= 0 or (ratio.low is not None and ratio.verdict != "faster"):  # one round has no interval
        return None
    return max(1, math.ceil((row.compilation.cold_s - startup_s(twin.processes[0])) / gain_s))
