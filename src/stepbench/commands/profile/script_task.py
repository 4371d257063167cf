"""The worker that diagnoses the trace of a script."""

import bisect
from collections.abc import Iterator
from typing import Any

import torch

from stepbench.axes.command_line import run_command
from stepbench.commands.profile.analysis.case import Case
from stepbench.commands.profile.analysis.rules import diagnose
from stepbench.commands.profile.analysis.tally import tally
from stepbench.commands.profile.analysis.work import typical_step
from stepbench.commands.profile.job import ScriptTraceJob
from stepbench.commands.profile.task import optimizer_impls, profiler_warnings
from stepbench.meters import chrome_trace
from stepbench.meters.chrome_trace import Event
from stepbench.meters.profiler import Trace
from stepbench.spec.job import Outcome
from stepbench.spec.script_trace import ScriptTrace

_HINTS = {
    "optimizer_impl": "use the {} optimizer",
    "attention": "use {} attention",
    "precision": "train in {}",
}


class _ScriptCase(Case):
    """A script's step. `run` can try boost on it, and any other remedy is a change to the script."""

    def command(self, **changes: Any) -> str:
        own = {"set": self.given["set"]}
        if changes.get("fullgraph") and self.row.compilation:
            hint = "pass fullgraph=True to torch.compile"
        elif "compile" in changes:
            return run_command(self.row.model, own | {"compile": ("off", "step")})
        else:
            last = {axis: value[-1] for axis, value in changes.items() if isinstance(value, tuple)}
            hint = changes.get("hint") or ", ".join(
                _HINTS.get(axis, f"use {axis} {{}}").format(value) for axis, value in last.items()
            )
        command = run_command(self.row.model, own)
        return f"{command}  # first, in the script: {hint}" if hint else command

    def compare_with_larger_batch(self) -> str:
        return self.command(hint="use a larger batch")


def diagnose_script(job: ScriptTraceJob) -> Iterator[Outcome]:
    """Add the profile of the traced steps to the script's row, and save the trace."""
    found, row = ScriptTrace.model_validate_json(job.path.read_bytes()), job.row
    assert row.step_ms
    events, step_ms = found.trace["traceEvents"], row.step_ms.median
    traced = typical_step(_for_analysis(events, found.typical_steps), found.on_gpu)
    row.profile = profile = tally(traced, found.on_gpu, step_ms, found.synchronisations)
    row.warnings += profiler_warnings(traced, profile, step_ms)
    row.compilation = found.compilation
    if found.graph_break_reasons:
        row.observed["graph_break_reasons"] = found.graph_break_reasons
    seen = Trace(frozenset(str(event.get("name")) for event in events), [], None)
    row.observed["cuda_graphs"] = seen.launched_cuda_graphs
    if seen.sdpa_kernels:
        row.observed["attention_kernel"] = "+".join(seen.sdpa_kernels)
    if found.on_gpu:
        row.kernel_launches = sum(not work.is_transfer for work in traced.work)
    if job.settings.trace:
        row.trace = chrome_trace.save(found.trace, job.settings.trace)

    as_run = row.model_copy(update={"variant": row.variant | {"precision": row.observed.get("precision")}})
    impls = optimizer_impls(row, torch.device("cuda" if found.on_gpu else "cpu"))
    case = _ScriptCase(as_run, profile, traced, step_ms, job.variant, (), found.has_tensor_cores, impls)
    profile.diagnoses = diagnose(case)
    yield Outcome(row=row)


def _for_analysis(events: list[Event], typical: list[str]) -> list[Event]:
    """Keep only the typical steps' ranges, and no annotation that spans phases.

    The analysis needs ranges that nest, and Lightning runs a whole step within the optimizer's annotation.
    """
    ends = [phase["ts"] + phase["dur"] for phase in chrome_trace.ranges(events, chrome_trace.PHASE)]

    def is_kept(event: Event) -> bool:
        if role := event.get("args", {}).get("stepbench"):
            return role != chrome_trace.STEP or event["name"] in typical
        if event.get("cat") != "user_annotation":
            return True
        return bisect.bisect(ends, event["ts"]) == bisect.bisect(ends, event["ts"] + event["dur"])

    return list(filter(is_kept, events))
