"""On a CPU, the time that another process takes is charged to whichever call it interrupts."""

import collections
import statistics

from stepbench.meters import chrome
from stepbench.meters.chrome import Event
from stepbench.profiling.spans import Span


def take_out_stalls(spans: list[Span], steps: list[Event]) -> None:
    """Cut each call's own time to its median over the steps. What most steps wait for stays."""
    calls: dict[object, list[Span]] = collections.defaultdict(list)
    for step in steps:
        earlier = collections.Counter[tuple[str, str]]()
        for span in spans:
            if chrome.containing([step], span.event["ts"]):
                alike = span.name, str(span.args.get("Input Dims"))
                calls[alike, earlier[alike]].append(span)
                earlier[alike] += 1
    for repeats in calls.values():
        usual_us = statistics.median_high(one.own_us for one in repeats)
        for span in repeats:
            if (stall_us := span.own_us - usual_us) > 0:
                for caller in span.callers():
                    caller.event = {**caller.event, "dur": caller.event["dur"] - stall_us}
                    caller.children_us -= stall_us * (caller is not span)
