"""What ran in a trace's steps: the GPU's kernels or, on a CPU, the operators."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from stepbench.core.errors import StepbenchError
from stepbench.meters import chrome
from stepbench.meters.chrome import Event
from stepbench.profiling.spans import Span, spans_in

COMPILED_CODE = "(compiled code)"

# On a CPU, Inductor's loops are no operators. They take the time that is left within these.
_CALLS_COMPILED_CODE = re.compile(r"## Call CompiledFxGraph|CompiledFunction(Backward)?$")
_PRODUCTS = {
    "aten::mm": 0,
    "aten::bmm": 0,
    "aten::addmm": 1,
    "aten::baddbmm": 1,
}  # the first factor's position
_ITEM_BYTES = {"c10::BFloat16": 2, "c10::Half": 2, "float": 4, "double": 8}
_WAITS = re.compile(r"cu(da)?(Stream|Device|Ctx|Event)Synchronize")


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
        (*_, m, k), (*_, n) = args["Input Dims"][at : at + 2]
        pitches = (*(max(strides[-2:]) for strides in args["Input Strides"][at : at + 2]), n)
        return Product(m, n, k, _ITEM_BYTES.get(args["Input type"][at], 1), pitches)


@dataclass(frozen=True)
class Steps:
    """Totals over all of them."""

    count: int
    us: float
    work: list[Work]
    launches: int
    waits: int  # of the host for the GPU

    def ms(self, work: Iterator[Work] | list[Work]) -> float:
        """In one step."""
        return math.fsum(one.us for one in work) / self.count / 1000


def read_steps(events: list[Event], on_gpu: bool) -> Steps:
    steps, phases = chrome.ranges(events, chrome.STEP), chrome.ranges(events, chrome.PHASE)
    spans = [one for one in spans_in(events) if chrome.containing(steps, one.event["ts"])]

    def phase_of(span: Span) -> str | None:
        found = chrome.containing(phases, span.event["ts"])
        return found["name"] if found else None

    total_us = sum(step["dur"] for step in steps)
    if not on_gpu:
        ran = [one for one in spans if one.is_operator or _CALLS_COMPILED_CODE.match(one.name)]
        work = [
            Work(
                one.name if one.is_operator else COMPILED_CODE,
                one.event["ts"],
                one.own_us,
                phase_of(one),
                one,
            )
            for one in ran
        ]
        outermost = sum(sum(caller.is_operator for caller in one.callers()) == 1 for one in ran)
        return Steps(len(steps), total_us, work, outermost, waits=0)

    calls = [one for one in spans if one.event["cat"] in chrome.CUDA_CALLS]
    _adopt_strays(calls, spans)
    by_number, work = {one.args.get("correlation"): one for one in calls}, []
    for event in events:
        if event.get("cat") in chrome.ON_GPU and (call := by_number.get(event["args"].get("correlation"))):
            work.append(
                Work(event["name"], event["ts"], event["dur"], phase_of(call), call, event["cat"] != "kernel")
            )
    if not work:
        raise StepbenchError(
            "the profiler saw no kernel on the GPU. It needs CUPTI, which Nsight or a debugger may hold."
        )
    waits = sum(bool(_WAITS.match(one.name)) for one in calls)
    return Steps(len(steps), total_us, work, len({one.source for one in work}), waits)


def _adopt_strays(calls: list[Span], spans: list[Span]) -> None:
    """CUDA may number a thread in another way than PyTorch. Its calls still name their operator."""
    operators = {one.args.get("External id"): one for one in spans if one.event["cat"] == "cpu_op"}
    for call in calls:
        if call.parent is None and call.args.get("External id"):
            call.parent = operators.get(call.args["External id"])
