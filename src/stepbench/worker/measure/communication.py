"""Measure the time that communication adds to a rank's forward and backward passes, and to its update."""

import collections
import contextlib
import re

import torch

from stepbench.axes.phases import has_update
from stepbench.meters.clock import latency_ms
from stepbench.meters.profiler import operator_calls
from stepbench.results.rank_metrics import straggler
from stepbench.results.row import Process, RankSamples
from stepbench.runtime.state.undo import Snapshot
from stepbench.worker.measure.collectives import Collectives
from stepbench.worker.steps.parallel_step import ParallelStep
from stepbench.worker.steps.step import Step

_MIN_PAIRS, _MAX_PAIRS = 3, 50
_ROUTING_OPS = frozenset({"aten::topk", "aten::argmax", "aten::sort"})
_MATMUL = re.compile(r"aten::(\w*mm|convolution)$")
_ROUTING_WARNING = (
    "the parameters decide what runs, as in a router, so FSDP2 cannot be timed without communication."
)


def record_communication(step: Step, process: Process) -> list[str]:
    """Time the passes with and without communication, and store both in `process.ranks`. Returns warnings.

    The two alternate, so that drift cancels. The update's collectives are added to the first, without its
    computation. Under FSDP2, one more update runs to find them.
    """
    if not isinstance(step, ParallelStep):
        return []
    loss, snapshot = step.last_loss, Snapshot(step.buffers(), step.device, None)
    if is_sound := not (step.gathers_parameters and step.world.any(_work_depends_on_parameters(step))):
        times: dict[bool, list[float]] = {False: [], True: []}
        of_update = _collectives_of_update(step)

        def communicating() -> None:
            step.compute_gradients()
            of_update.replay()

        for pair in range(max(_MIN_PAIRS, min(_MAX_PAIRS, len(process.step_ms) // 2))):
            for local_only in (bool(pair % 2), not pair % 2):
                with step.without_communication() if local_only else contextlib.nullcontext():
                    step.world.wait_for_all()
                    work = step.compute_gradients if local_only else communicating
                    times[local_only].append(round(latency_ms(work, step.device), 5))
                step.clear_gradients()
        process.ranks = [RankSamples(step_ms=process.step_ms, passes_ms=times[False], work_ms=times[True])]
    step.last_loss = loss
    snapshot.restore()
    return [] if is_sound else [_ROUTING_WARNING]


def _collectives_of_update(step: ParallelStep) -> Collectives:
    """Record what an update sends. On shards, clipping needs a norm, and Muon needs whole matrices."""
    collectives = Collectives()
    if step.gathers_parameters and has_update(step.phases):
        step.compute_gradients()
        with torch.compiler.set_stance("force_eager"), collectives:
            step.update()
        step.clear_gradients()
    return collectives


def _work_depends_on_parameters(step: ParallelStep) -> bool:
    """Whether the operators that run depend on the parameters' values, as with a router.

    Without communication, FSDP2 fills in other ranks' shards with fake values, so the work would differ.
    """

    def calls() -> collections.Counter[str]:
        found = operator_calls(step.compute_gradients)
        step.clear_gradients()
        return found

    real = calls()
    with step.without_communication():
        local_only = calls()
    differs = any(real[name] != local_only[name] for name in real | local_only if _MATMUL.match(name))
    return differs or not _ROUTING_OPS.isdisjoint(real)


def rank_to_trace(step: Step, process: Process) -> int:
    """Return the straggler if there is one, else 0. The other ranks' traces would only show them waiting."""
    if not process.ranks:
        return 0
    return straggler([step.world.gather(process.ranks[0])]) or 0
