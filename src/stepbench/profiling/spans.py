"""The host's side of a trace as a tree, with each backward node tied to the operator that made it."""

import collections
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from stepbench.meters import chrome
from stepbench.meters.chrome import Event

_BACKWARD_NODE = "autograd::engine::evaluate_function"
_ON_HOST = ("cpu_op", "user_annotation", *chrome.CUDA_CALLS)
_ROUNDING_US = 0.002


@dataclass(eq=False)
class Span:
    event: Event
    parent: "Span | None" = None
    origin: "Span | None" = None  # of a backward node
    children: int = 0
    children_us: float = 0.0

    @property
    def name(self) -> str:
        return str(self.event["name"])

    @property
    def args(self) -> dict[str, Any]:
        return self.event.get("args") or {}

    @property
    def own_us(self) -> float:
        return max(0.0, float(self.event["dur"]) - self.children_us)

    @property
    def is_operator(self) -> bool:
        """Such as aten::mm, and unlike autograd's own bookkeeping."""
        named = re.fullmatch(r"(?!autograd|profiler)\w+::\w+", self.name)
        return self.event["cat"] == "cpu_op" and bool(named)

    def callers(self) -> Iterator["Span"]:
        """From itself outwards."""
        span: Span | None = self
        while span:
            yield span
            span = span.parent

    def causes(self) -> Iterator["Span"]:
        """As `callers`, but from a backward node on to the forward pass."""
        span: Span | None = self
        while span:
            yield span
            span = span.origin or span.parent

    @functools.cached_property
    def module(self) -> str | None:
        """Its name, and its class in brackets."""
        return next((one.name for one in self.causes() if one.args.get("stepbench") == chrome.MODULE), None)


def spans_in(events: list[Event]) -> list[Span]:
    """In the order of their starts."""
    on_host = (one for one in events if one.get("ph") == "X" and one.get("cat") in _ON_HOST)
    spans = [Span(one) for one in sorted(on_host, key=lambda one: (one["ts"], -one["dur"]))]
    stacks: dict[object, list[Span]] = collections.defaultdict(list)
    for span in spans:
        stack, middle = stacks[span.event["tid"]], span.event["ts"] + span.event["dur"] / 2
        while stack and middle >= stack[-1].event["ts"] + stack[-1].event["dur"] + _ROUNDING_US:
            stack.pop()
        if stack:
            span.parent = stack[-1]
            span.parent.children += 1
            span.parent.children_us += span.event["dur"]
        stack.append(span)
    _link_backward(spans)
    return spans


def _link_backward(spans: list[Span]) -> None:
    """Operators carry the number that autograd's next node will get, so the last with a number made it.

    Each thread counts for itself, so a checkpoint's inner backward pass looks only among what it recomputed.
    """
    makers: dict[tuple[int, int], Span] = {}
    latest: Span | None = None
    for span in spans:
        number, is_node = span.args.get("Sequence number"), span.name.startswith(_BACKWARD_NODE)
        if number is None and not is_node:
            continue
        depth = sum(one.name.startswith(_BACKWARD_NODE) for one in span.callers())
        if is_node:
            # A weight's gradient is added up, without a number, right after the node that computed it.
            span.origin = latest = latest if number is None else makers.get((depth - 1, number))
        elif not span.args.get("Fwd thread id"):
            makers[depth, number or 0] = span
