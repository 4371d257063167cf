"""Record a few steps with the profiler, as a Chrome trace with a named range for each phase."""

import bisect
import contextlib
import gzip
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.autograd.profiler import record_function

from stepbench.base.errors import StepbenchError
from stepbench.base.files import write_output
from stepbench.meters.clock import MarkedStep, no_mark, synchronize
from stepbench.meters.module_tracker import around_every_module
from stepbench.meters.profiler import END_OF, mark_end, profiler

Event = dict[str, Any]

STEP, PHASE, MODULE = "step", "phase", "module"  # in the `stepbench` argument of our ranges
ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
CUDA_CALLS = ("cuda_runtime", "cuda_driver")

_OURS = re.compile(rf"stepbench::({STEP}|{MODULE}) (.*)")
_STEPS, _SLOW_STEP_MS = 3, 2000.0


def record(step: MarkedStep, device: torch.device, step_ms: float, modules: Mapping[nn.Module, str]) -> Event:
    """Profile a few steps and return the trace, with a range for each call of one of `modules`.

    Pass no modules for a compiled model, because the hooks would make it recompile.
    """
    with module_ranges(modules), profiler(device.type == "cuda", record_shapes=True) as run:
        with record_function("warm-up"):  # this step absorbs the profiler's own start-up cost
            step(no_mark)
        for name in step_names(step_ms):
            with step_range(name):
                step(mark_end)
        synchronize(device)
    trace = exported(run)
    trace["traceEvents"] = with_ranges(trace["traceEvents"])
    return trace


def step_names(step_ms: float) -> list[str]:
    """Return a name for each step to trace."""
    return [f"step {number + 1}" for number in range(1 if step_ms >= _SLOW_STEP_MS else _STEPS)]


def step_range(name: str) -> record_function:
    return record_function(f"stepbench::{STEP} {name}")


def exported(run: Any) -> Event:
    """Return a finished profile as PyTorch writes it."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.json"
        run.export_chrome_trace(str(path))
        try:
            trace: Event = json.loads(path.read_text(encoding="utf-8", errors="replace"), strict=False)
        except (OSError, ValueError) as error:
            raise StepbenchError(f"PyTorch's profiler wrote no readable trace: {error}") from None
    trace.pop("traceName", None)  # the temporary file's
    return trace


def save(trace: Event, path: Path) -> str:
    text = json.dumps(trace, separators=(",", ":"))
    write_output("the trace", path, gzip.compress(text.encode()) if path.suffix == ".gz" else text)
    return str(path)


def ranges(events: list[Event], role: str) -> list[Event]:
    """Return stepbench's host-side ranges of one role (STEP, PHASE or MODULE), in time order."""
    found = (event for event in events if event.get("args", {}).get("stepbench") == role)
    return sorted(found, key=lambda event: event["ts"])


def containing(ordered: list[Event], time: float) -> Event | None:
    """Return the range that contains the time, from a sorted list of ranges that do not overlap."""
    at = bisect.bisect_right(ordered, time, key=lambda event: event["ts"]) - 1
    return ordered[at] if at >= 0 and time <= ordered[at]["ts"] + ordered[at]["dur"] else None


def with_ranges(events: list[Event]) -> list[Event]:
    """Replace the end-of-phase marks by ranges. A step names a phase only when the phase ends."""
    kept, marks = [], []
    for event in events:
        name, on_host = str(event.get("name")), event.get("cat") != "gpu_user_annotation"
        if name.startswith(END_OF.rstrip("_")):  # also drops a traced graph's operator around the mark
            if on_host and name.startswith(END_OF):
                marks.append(event)
        elif not (ours := _OURS.fullmatch(name)):
            kept.append(event)
        elif on_host:  # the profiler's copies on the GPU miss what autograd's thread launches
            kept.append({**event, "name": ours[2], "args": {**event.get("args", {}), "stepbench": ours[1]}})
    steps, phases = ranges(kept, STEP), list[Event]()
    for mark in sorted(marks, key=lambda event: event["ts"]):
        if step := containing(steps, mark["ts"]):
            start = max(step["ts"], phases[-1]["ts"] + phases[-1]["dur"] if phases else 0) + 0.001
            name = mark["name"].removeprefix(END_OF)
            phases.append(_range(name, "user_annotation", step, start, mark["ts"], stepbench=PHASE))
    return [*kept, *phases, *_on_streams(kept, phases)]


def launches_in(events: list[Event]) -> dict[int, Event]:
    """Return the CUDA API calls by correlation id, which links each to its work on the GPU."""
    calls = (e for e in events if e.get("cat") in CUDA_CALLS and "correlation" in e.get("args", {}))
    return {call["args"]["correlation"]: call for call in calls}


def _on_streams(events: list[Event], phases: list[Event]) -> Iterator[Event]:
    """Yield a range for each phase on each GPU stream, covering the work that the phase launched there."""
    launches, launched = launches_in(events), dict[tuple[object, ...], list[Event]]()
    for event in events:
        launch = event.get("cat") in ON_GPU and launches.get(event["args"].get("correlation"))
        if launch and (phase := containing(phases, launch["ts"])):
            launched.setdefault((phase["name"], phase["ts"], event["pid"], event["tid"]), []).append(event)
    for (name, *_), work in launched.items():
        start, end = min(event["ts"] for event in work), max(event["ts"] + event["dur"] for event in work)
        # Wider than the profiler's own ranges there, so that a viewer nests those within it.
        yield _range(str(name), "gpu_user_annotation", work[0], start - 0.002, end + 0.002)


def _range(name: str, category: str, track: Event, start: float, end: float, **args: str) -> Event:
    place = {"pid": track["pid"], "tid": track["tid"], "ts": round(start, 3), "dur": round(end - start, 3)}
    return {"ph": "X", "cat": category, "name": name, **place, "args": args}


def module_ranges(modules: Mapping[nn.Module, str]) -> contextlib.AbstractContextManager[None]:
    """A context in which each call of one of `modules` has a range with its name."""

    def label(name: str, module: nn.Module) -> str:
        # The profiler writes names into its JSON as they are.
        return re.sub(r'["\\\x00-\x1f]', "_", f"stepbench::{MODULE} {name} ({type(module).__name__})")

    labels = {id(module): label(name, module) for module, name in modules.items() if name}
    running: list[record_function] = []

    def enter(module: nn.Module, *_: Any) -> None:
        if id(module) in labels:
            running.append(record_function(labels[id(module)]).__enter__())

    def leave(module: nn.Module, *_: Any) -> None:
        if id(module) in labels:
            running.pop().__exit__(None, None, None)

    return around_every_module(enter, leave) if modules else contextlib.nullcontext()
