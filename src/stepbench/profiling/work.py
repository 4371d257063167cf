"""What ran in a trace's step: the GPU's kernels or, on a CPU, the operators."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from stepbench.core.errors import StepbenchError
from stepbench.meters import chrome
from stepbench.meters.chrome import Event
from stepbench.profiling.spans import Span, spans_in
from stepbench.profiling.stalls import take_out_stalls

COMPILED_CODE, OUTSIDE_OPERATORS = "(compiled code)", "(outside operators)"

# On a CPU, Inductor's loops are no operators. They take the time that is left within these.
_CALLS_COMPILED_CODE = re.compile(r"## Call CompiledFxGraph|CompiledFunction(Backward)?$")
_PRODUCTS = {
    "aten::mm": 0,
    "aten::bmm": 0,
    "aten::addmm": 1,
    "aten::baddbmm": 1,
}  # the first factor's position
_ITEM_BYTES = {"c10::BFloat16": 2, "c10::Half": 2, "float": 4, "double": 8}
# Time between operators that is more than calling them takes, even under the profiler.
_LEAST_HOST_US, _HOST_US_PER_CALL = 500.0, 200.0
_WAITS = re.compile(r"cu(da)?(Stream|Device|Ctx|Event)Synchronize")

PhaseOf = Callable[[Span], str | None]


@dataclass(frozen=True)
class Product:
    """Of a matrix of m rows and one of n columns, over k."""

    m: int
    n: int
    k: int
    item_bytes: int
    pitches: tuple[int, ...]  # the entries from one row or column to the next, in the factors and the result

    @property
    def reuse(self) -> float:
        """Multiplications for each entry that is read or written."""
        return self.m * self.n * self.k / max(1, self.m * self.k + self.k * self.n + self.m * self.n)


@dataclass(frozen=True)
class Work:
    name: str
    start_us: float
    us: float
    phase: str | None
    source: Span  # what launched it, or itself
    is_transfer: bool = False

    @property
    def operator(self) -> Span | None:
        return next((one for one in self.source.callers() if one.is_operator), None)

    @property
    def product(self) -> Product | None:
        operator = self.operator
        if not operator or operator.name not in _PRODUCTS or "Input Strides" not in operator.args:
            return None
        at, args = _PRODUCTS[operator.name], operator.args
        if any(len(strides) < 2 for strides in args["Input Strides"][at : at + 2]):  # a sparse factor
            return None
        (*_, m, k), (*_, n) = args["Input Dims"][at : at + 2]
        pitches = (*(max(strides[-2:]) for strides in args["Input Strides"][at : at + 2]), n)
        return Product(m, n, k, _ITEM_BYTES.get(args["Input type"][at], 1), pitches)


@dataclass(frozen=True)
class Traced:
    """One step."""

    us: float
    work: list[Work]
    on_host: list[Work]  # code that is no operator. On a CPU it is part of `work`
    launches: int
    waits: int = 0  # of the host for the GPU
    unplaced: int = 0  # the whole trace's kernels whose launch was not recorded


def total_ms(work: Iterable[Work]) -> float:
    return math.fsum(one.us for one in work) / 1000


def typical_step(events: list[Event], on_gpu: bool) -> Traced:
    """A GPU's median one. On a CPU the quickest, since any other process can hold an operator up."""
    spans, phases = spans_in(events), chrome.ranges(events, chrome.PHASE)

    def phase_of(span: Span) -> str | None:
        found = chrome.containing(phases, span.event["ts"])
        return found["name"] if found else None

    # gloo's own threads work beside the step. What it waits for them shows on its own.
    beside = {one.event["tid"] for one in spans if one.name.startswith("gloo:")}
    spans, steps = [one for one in spans if one.event["tid"] not in beside], []
    if not on_gpu:
        take_out_stalls(spans, chrome.ranges(events, chrome.STEP))
    for step in chrome.ranges(events, chrome.STEP):
        own = [one for one in spans if chrome.containing([step], one.event["ts"])]
        steps.append(_on_gpu(step, own, phase_of, events) if on_gpu else _on_cpu(own, phase_of))
    return sorted(steps, key=lambda one: total_ms(one.work))[len(steps) // 2 if on_gpu else 0]


def _host_code(spans: Iterable[Span], phase_of: PhaseOf) -> list[Work]:
    return [
        Work(OUTSIDE_OPERATORS, one.event["ts"], one.own_us, phase_of(one), one)
        for one in spans
        if one.own_us >= max(_LEAST_HOST_US, _HOST_US_PER_CALL * one.children)
    ]


def _on_cpu(spans: list[Span], phase_of: PhaseOf) -> Traced:
    ran = {one: None for one in spans if one.is_operator or _CALLS_COMPILED_CODE.match(one.name)}
    work = [
        Work(one.name if one.is_operator else COMPILED_CODE, one.event["ts"], one.own_us, phase_of(one), one)
        for one in ran
    ]
    on_host = _host_code((one for one in spans if one not in ran), phase_of)
    outermost = sum(sum(caller.is_operator for caller in one.callers()) == 1 for one in ran)
    without_stalls = next(one.event for one in spans if one.args.get("stepbench") == chrome.STEP)
    return Traced(without_stalls["dur"], work + on_host, on_host, outermost)


def _on_gpu(step: Event, spans: list[Span], phase_of: PhaseOf, events: list[Event]) -> Traced:
    calls = [one for one in spans if one.event["cat"] in chrome.CUDA_CALLS]
    _adopt_strays(calls, spans)
    by_number, recorded = {one.args.get("correlation"): one for one in calls}, chrome.launches_in(events)
    on_gpu = [(one, one["args"].get("correlation")) for one in events if one.get("cat") in chrome.ON_GPU]
    work = [
        Work(event["name"], event["ts"], event["dur"], phase_of(call), call, event["cat"] != "kernel")
        for event, number in on_gpu
        if (call := by_number.get(number))
    ]
    if not work:
        raise StepbenchError(
            "the profiler saw no kernel on the GPU. It needs CUPTI, which Nsight or a debugger may hold."
        )
    # In the backward pass, the step's own thread only waits for autograd's.
    python = (
        one
        for one in spans
        if not (one.is_operator or one.event["cat"] in chrome.CUDA_CALLS)
        and not (one.event["tid"] == step["tid"] and phase_of(one) in ("backward", "graph", None))
    )
    return Traced(
        step["dur"],
        work,
        _host_code(python, phase_of),
        launches=len({one.source for one in work}),
        waits=sum(bool(_WAITS.match(one.name)) for one in calls),
        unplaced=sum(number not in recorded for _, number in on_gpu),
    )


def _adopt_strays(calls: list[Span], spans: list[Span]) -> None:
    """CUDA may number a thread in another way than PyTorch. Its calls still name their operator."""
    operators = {one.args.get("External id"): one for one in spans if one.event["cat"] == "cpu_op"}
    for call in calls:
        if call.parent is None and call.args.get("External id"):
            call.parent = operators.get(call.args["External id"])
