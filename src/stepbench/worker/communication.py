"""The time that communication adds to a rank's forward and backward passes."""

import collections
import contextlib
import re

from stepbench.core.rank_figures import straggler
from stepbench.core.results import Process, RankSamples
from stepbench.fast.snapshot import Snapshot
from stepbench.meters.clock import latency_ms
from stepbench.meters.trace import operator_calls
from stepbench.worker.parallel_step import ParallelStep
from stepbench.worker.step import Step

_FEWEST_PAIRS, _MOST_PAIRS = 3, 50
_CHOOSERS = frozenset({"aten::topk", "aten::argmax", "aten::sort"})
_PRODUCT = re.compile(r"aten::(\w*mm|convolution)$")
_ROUTES = (
    "the weights decide what runs, as a router's do, so FSDP2's passes cannot be timed without communication."
)


def record_communication(step: Step, process: Process) -> list[str]:
    """Passes with it and without it, in turn so that drift cancels. No weight changes. Returns warnings."""
    if not isinstance(step, ParallelStep):
        return []
    loss, snapshot = step.last_loss, Snapshot(step.buffers(), step.device, None)
    if is_sound := not (step.needs_peers_weights and step.team.any(_weights_steer(step))):
        times: dict[bool, list[float]] = {False: [], True: []}
        for pair in range(max(_FEWEST_PAIRS, min(_MOST_PAIRS, len(process.step_ms) // 2))):
            for muted in (bool(pair % 2), not pair % 2):
                with step.without_communication() if muted else contextlib.nullcontext():
                    step.team.wait_for_all()
                    times[muted].append(round(latency_ms(step.compute_gradients, step.device), 5))
                step.clear_gradients()
        process.ranks = [RankSamples(step_ms=process.step_ms, passes_ms=times[False], work_ms=times[True])]
    step.last_loss = loss
    snapshot.restore()
    return [] if is_sound else [_ROUTES]


def _weights_steer(step: ParallelStep) -> bool:
    """Whether other work would be done with the made-up weights that stand in for the other ranks'."""

    def calls() -> collections.Counter[str]:
        found = operator_calls(step.compute_gradients)
        step.clear_gradients()
        return found

    real = calls()
    with step.without_communication():
        muted = calls()
    differs = any(real[name] != muted[name] for name in real | muted if _PRODUCT.match(name))
    return differs or not _CHOOSERS.isdisjoint(real)


def rank_to_trace(step: Step, process: Process) -> int:
    """A straggler, since the other ranks' traces would show only that they wait."""
    if not process.ranks:
        return 0
    return straggler([step.team.gather(process.ranks[0])]) or 0
