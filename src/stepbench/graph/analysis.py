"""What each node costs and how long each tensor lives, as a record for the results."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx

from stepbench.core.graphed import Graph, GraphNode, GraphTensor
from stepbench.core.results import KINDS
from stepbench.graph import timeline
from stepbench.graph.budget import Plan
from stepbench.graph.costs import Costs
from stepbench.graph.program import Op, Program, Value

_OF_INPUTS = {"constant": "buffer", "hyperparameter": "optimizer_state"}
# As in an estimate.
_AT_PEAK = {
    "parameter": "parameters",
    "buffer": "parameters",
    "batch": "activations",
    "optimizer_state": "optimizer_state",
    "gradient": "gradients",
    "activation": "activations",
}


def analyse(plan: Plan, costs: Costs, nodes: dict[Op | Value, fx.Node], planning_s: float) -> Graph:
    program = plan.program
    costs.measure(program)
    live = plan.resident + timeline.live_bytes(program, costs.scratch)[1]
    peak_at = int(live.argmax())
    tensors = [*_inputs(program), *_made(program, costs, nodes)]
    at_peak = dict.fromkeys(KINDS, 0)
    for one in tensors:
        if one.kind in _AT_PEAK and (one.made_at is None or one.made_at <= peak_at <= (one.freed_at or 0)):
            at_peak[_AT_PEAK[one.kind]] += one.size_bytes
    at_peak["temporaries"] = int(live[peak_at]) - sum(at_peak.values())
    return Graph(
        peak_bytes=int(live[peak_at]),
        peak_at=peak_at,
        at_peak=at_peak,
        time_ms=_ms(sum(map(costs.seconds, program.ops))),
        planning_s=round(planning_s, 3),
        budget_bytes=plan.budget,
        plain_peak_bytes=plan.resident + int(timeline.live_bytes(plan.plain, costs.scratch)[1].max()),
        recomputed_ms=_ms(costs.recomputed_seconds(program)),
        early_update=plan.updates_early,
        offloaded_bytes=plan.offloaded_bytes,
        timeline=live.tolist(),
        nodes=[_node(op, nodes[op].name, costs) for op in program.ops],
        tensors=tensors,
    )


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 6)


def _node(op: Op, name: str, costs: Costs) -> GraphNode:
    cost = costs.of(op)
    return GraphNode(
        name=name,
        operator=str(op.func),
        phase=op.phase,
        module=op.module,
        role=op.role,
        time_ms=None if cost.seconds is None else _ms(cost.seconds),
        made_bytes=sum(storage.size for storage in op.made),
        scratch_bytes=cost.scratch,
    )


def _tensor(value: Value, **fields: Any) -> GraphTensor:
    dtype = str(value.example.dtype).removeprefix("torch.")
    return GraphTensor(size_bytes=value.storage.size, shape=list(value.example.shape), dtype=dtype, **fields)


def _inputs(program: Program) -> Iterator[GraphTensor]:
    by_storage = {one.value.storage: one for one in reversed(program.inputs)}
    for one in program.inputs:
        if (
            by_storage[one.value.storage] is one
            and isinstance(one.value.example, Tensor)
            and one.kind != "host"
        ):
            yield _tensor(one.value, name=one.name, kind=_OF_INPUTS.get(one.kind, one.kind))


def _made(program: Program, costs: Costs, nodes: dict[Op | Value, fx.Node]) -> Iterator[GraphTensor]:
    ops, lives = program.ops, timeline.lives(program)
    clock = [0.0, *itertools.accumulate(map(costs.seconds, ops))]
    for storage, positions in timeline.touches(program).items():
        maker = ops[positions[0]]
        if maker.role == "bookkeeping":
            continue
        value = next(one for one in maker.outputs if one.storage is storage)
        is_copy = maker.role in ("recompute", "offload")
        uses = [at for at in positions if not ops[at].is_view]  # taking a view reads nothing
        backward = next(
            (at for at in uses if ops[at].phase == "backward" and ops[at].role != maker.role), None
        )
        fields: dict[str, Any] = {"kind": "gradient" if storage in program.gradients else "temporary"}
        if maker.phase == "forward":
            backward = next((at for at in uses if ops[at].phase == "backward"), None)
            forward = max(at for at in uses if ops[at].phase == "forward" and at < (backward or len(ops)))
            if backward is not None:
                idle = _ms(clock[backward] - clock[forward + 1])
                fields = {"kind": "activation", "last_forward_use": forward, "idle_ms": idle}
        elif is_copy and backward is not None:
            fields = {"kind": "activation"}
        if fields["kind"] == "activation":
            fields["first_backward_use"] = backward
        name = nodes.get(value, nodes[maker]).name
        if "empty" in maker.func.__name__:  # what fills it says more
            name = next((nodes[ops[at]].name for at in positions if storage in ops[at].written), name)
        yield _tensor(
            value, name=name, module=maker.module, made_at=positions[0], freed_at=lives[storage][1], **fields
        )
