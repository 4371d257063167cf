"""The time that communication adds to a rank's forward and backward passes."""

import contextlib

from stepbench.core.rank_figures import straggler
from stepbench.core.results import Process, RankSamples
from stepbench.fast.snapshot import Snapshot
from stepbench.meters.clock import latency_ms
from stepbench.worker.parallel_step import ParallelStep
from stepbench.worker.step import Step

_FEWEST_PAIRS, _MOST_PAIRS = 3, 50


def record_communication(step: Step, process: Process) -> None:
    """Passes with communication and without it, in turn so that drift cancels. No weight changes."""
    if not isinstance(step, ParallelStep):
        return
    loss, snapshot = step.last_loss, Snapshot(step.buffers(), step.device, None)
    times: dict[bool, list[float]] = {False: [], True: []}
    for pair in range(max(_FEWEST_PAIRS, min(_MOST_PAIRS, len(process.step_ms) // 2))):
        for muted in (bool(pair % 2), not pair % 2):
            with step.without_communication() if muted else contextlib.nullcontext():
                step.team.wait_for_all()
                times[muted].append(round(latency_ms(step.compute_gradients, step.device), 5))
            step.clear_gradients()
    step.last_loss = loss
    snapshot.restore()
    process.ranks = [RankSamples(step_ms=process.step_ms, passes_ms=times[False], work_ms=times[True])]


def rank_to_trace(step: Step, process: Process) -> int:
    """A straggler, since the other ranks' traces would show only that they wait."""
    if not process.ranks:
        return 0
    return straggler(step.team.gather(process.ranks[0])) or 0
