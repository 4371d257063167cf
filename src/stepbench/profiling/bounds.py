"""What limits the step: other ranks, the host, the memory's bandwidth, or arithmetic."""

from stepbench.axes.phases import has_backward
from stepbench.core.numbers import figure
from stepbench.core.profiled import Diagnosis
from stepbench.profiling.case import Case
from stepbench.profiling.kinds import kind_of
from stepbench.profiling.tally import module_of
from stepbench.profiling.work import OUTSIDE_OPERATORS, total_ms

_IDLE = 0.25
_DDP = "DistributedDataParallel."
_LONG_OPERATOR_US, _IN_LONG_OPERATORS = 50.0, 1 / 3
_ARITHMETIC, _TRAFFIC = 0.6, 0.4  # of the kernels' time
# A product that uses each entry less often than this waits for memory on any such device.
_THIN_REUSE = {"kernel": 32, "operator": 4}


def bound(case: Case) -> Diagnosis | None:
    """At most one holds."""
    if found := _communication_bound(case) or _host_bound(case) or _launch_bound(case):
        return found
    limit = _THIN_REUSE[case.profile.unit]
    thin = case.ms(lambda one: (product := one.product) and product.reuse < limit)
    thin = min(thin, case.of_kinds("matrix product"))  # some lie within attention
    arithmetic = case.of_kinds("matrix product", "attention") - thin
    traffic = case.of_kinds("elementwise", "normalisation", "copy", "optimizer") + thin
    own_ms = case.profile.kernel_ms - case.of_kinds("communication")  # which mostly runs beside the rest
    if arithmetic >= _ARITHMETIC * own_ms > 0:
        return _compute_bound(case, arithmetic)
    return _bandwidth_bound(case, traffic, thin) if traffic >= _TRAFFIC * own_ms > 0 else None


def _communication_bound(case: Case) -> Diagnosis | None:
    added, variant = case.row.communication_ms, case.row.variant
    if not added or not added.low or added.median < _IDLE * case.step_ms:
        return None
    if variant["parallel"] == "ddp" and has_backward(variant["phases"]):
        advice, command = (
            "Accumulation sends the gradients less often.",
            case.beside("accumulate", 4 * variant["accumulate"]),
        )
    else:
        advice, command = "A larger batch does more for each weight that is sent.", case.beside_larger_batch()
    return Diagnosis(
        rule="communication-bound",
        finding=f"The ranks' work does not hide their communication. {advice}",
        evidence=f"It adds {figure(added.median)} ms to the {figure(case.step_ms)} ms step.",
        command=command,
    )


def _host_bound(case: Case) -> Diagnosis | None:
    on_host = [one for one in case.traced.on_host if kind_of(one) != "communication"]
    ms, idle, added = total_ms(on_host), case.profile.idle_share, case.row.communication_ms
    if added and not case.on_gpu and case.row.variant["parallel"] == "ddp":
        ms -= added.median  # it waits for gloo under no name
    if ms < _IDLE * max(case.step_ms, case.profile.profiled_step_ms) or (idle is not None and idle < _IDLE):
        return None
    worst = max(on_host, key=lambda one: one.us)
    place = module_of(worst) if worst.source.module else worst.source.name.removeprefix(_DDP)
    return Diagnosis(
        rule="host-bound",
        finding="Much of the time goes to code that is no PyTorch operator, such as Python or NumPy. Move it "
        "out of the step, or onto tensors. The command times the step again.",
        evidence=f"Such code takes {figure(ms)} ms of the {figure(case.step_ms)} ms step, most of all in "
        f"{place}" + (f", in the {worst.phase} phase." if worst.phase not in (None, place) else "."),
        command=case.command(),
    )


def _launch_bound(case: Case) -> Diagnosis | None:
    profile, step = case.profile, f"{figure(case.step_ms)} ms step"
    if profile.idle_share is None:
        long = case.ms(lambda one: one.us >= _LONG_OPERATOR_US and one.name != OUTSIDE_OPERATORS)
        # The timed steps may have been held up by what the profiled one was spared.
        if long >= _IN_LONG_OPERATORS * min(case.step_ms, profile.profiled_step_ms):
            return None
        return Diagnosis(
            rule="launch-bound",
            finding="The operators are so short that calling them takes most of the time.",
            evidence=f"It calls {profile.launches:,} operators. Those of over {_LONG_OPERATOR_US:.0f} µs "
            f"take only {figure(long)} ms of the {step}.",
            command=case.beside_next_compile("default"),
        )
    if profile.idle_share < _IDLE:
        return None
    return Diagnosis(
        rule="launch-bound",
        finding="The GPU waits for the host to launch its kernels. A CUDA graph launches them all at once.",
        evidence=f"The GPU is idle for {profile.idle_share:.0%} of the {step}, with {profile.launches:,} "
        f"launches of {figure(1000 * profile.busy_ms / profile.launches)} µs of work each.",
        command=case.beside_next_compile("cudagraph", "step"),
    )


def _compute_bound(case: Case, ms: float) -> Diagnosis:
    variant, mfu = case.row.variant, case.row.mfu
    advice = "Only less of it, or a narrower type, can gain much."
    if variant["checkpointing"] == "on":
        advice, command = "Checkpointing repeats a part of it.", case.beside("checkpointing", "off")
    elif variant["precision"] in ("fp32", "tf32"):
        narrow = "fp16-mixed" if case.on_gpu and not case.has_tensor_cores else "bf16-mixed"
        command = case.beside("precision", narrow)
    else:
        advice, command = "Compiling can shorten the rest.", case.beside_next_compile("default", "step")
    return Diagnosis(
        rule="compute-bound",
        finding=f"Most of the time is arithmetic. {advice}",
        evidence=f"Matrix products and attention take {case.spent(ms)}."
        + (f" The step reaches {mfu:.0%} of the GPU's peak rate." if mfu else ""),
        command=command,
    )


def _bandwidth_bound(case: Case, ms: float, thin: float) -> Diagnosis:
    # Fusing shortens neither of these, but a larger batch shares them out.
    for_weights = thin + case.of_kinds("optimizer")
    if for_weights > ms / 2:
        advice, command = "A larger batch does more for each weight that is read.", case.beside_larger_batch()
    else:
        advice, command = "Compiling fuses such work.", case.beside_next_compile("default", "step")
    return Diagnosis(
        rule="bandwidth-bound",
        finding=f"Much of the time goes to moving memory, with little arithmetic. {advice}",
        evidence="Elementwise work, normalisation, copies, the optimizer and thin products take "
        f"{case.spent(ms)}.",
        command=command,
    )
