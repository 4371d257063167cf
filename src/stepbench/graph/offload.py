"""Parking idle activations in pinned host memory, where both copies hide behind the operators in between."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stepbench.graph import operators, timeline
from stepbench.graph.costs import Costs
from stepbench.graph.layouts import dense_strides
from stepbench.graph.program import (
    Input,
    Op,
    Program,
    Storage,
    Value,
    allocated_bytes,
    before,
    make_op,
    strides,
)
from stepbench.graph.rewriter import Rewriter

SMALLEST = 2**20  # a smaller copy's launch takes longer than its transfer


@dataclass(frozen=True)
class Trip:
    """Each number is the position of the operator before which it happens."""

    value: Value
    leaves: int
    freed: int
    returns: int
    needed: int


def plan_trips(program: Program, costs: Costs, bytes_per_s: float) -> list[Trip]:
    """As many as can be away at the peak, the oldest first. Copies run one after another."""
    ops = program.ops
    clock = np.array([0.0, *itertools.accumulate(map(costs.seconds, ops))])  # as each operator starts
    peak = int(timeline.live_bytes(program, costs.scratch)[1].argmax())
    trips, out_until, back_from = [], 0.0, float(clock[-1])
    for value, ready, last_use, needed in _idle_at(program, peak):
        takes = value.storage.size / bytes_per_s
        out, back = max(out_until, clock[ready]) + takes, min(back_from, clock[needed]) - takes
        freed = max(last_use + 1, int(np.searchsorted(clock, out)))
        returns = int(np.searchsorted(clock, back, side="right")) - 1
        if freed <= peak < returns:
            trips.append(Trip(value, ready, freed, returns, needed))
            out_until, back_from = out, back
    return trips


def _idle_at(program: Program, peak: int) -> Iterator[tuple[Value, int, int, int]]:
    """With where each is complete, its last use before the peak and its first after."""
    ops, returned, found = program.ops, program.returned_storages(), []
    for storage, positions in timeline.touches(program).items():
        earlier, later = [at for at in positions if at <= peak], [at for at in positions if at > peak]
        if storage.size < SMALLEST or not (earlier and later) or storage in returned:
            continue
        value = next(one for one in ops[earlier[0]].outputs if one.storage is storage)
        if ops[earlier[0]].phase == "forward" and _is_dense(value, program.device):
            complete = max(at for at in earlier if at == earlier[0] or storage in ops[at].written)
            found.append((value, complete + 1, earlier[-1], later[0]))
    return iter(sorted(found, key=lambda entry: entry[1]))


def _is_dense(value: Value, device: torch.device) -> bool:
    """Then a copy of the tensor is a copy of its memory."""
    tensor = value.example
    whole = tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()
    return (
        whole
        and value.storage.size == allocated_bytes(tensor, device)
        and strides(tensor) == dense_strides(tensor)
    )


def offload(program: Program, trips: list[Trip]) -> Program:
    hosts = {trip: _host_input(trip.value, program.device, number) for number, trip in enumerate(trips)}
    rewriter = Rewriter(dataclasses.replace(program, inputs=[*program.inputs, *hosts.values()]))
    copies = {trip: Value(trip.value.example, Storage(trip.value.storage.size)) for trip in trips}
    events: dict[int, list[tuple[str, Trip]]] = {}
    # Within one position, in the order in which the copies run.
    for event, ordered in (("leaves", trips), ("freed", trips), ("returns", trips[::-1]), ("needed", trips)):
        for trip in ordered:
            events.setdefault(getattr(trip, event), []).append((event, trip))

    for position, op in enumerate(program.ops):
        for event, trip in events.get(position, ()):
            host, copy, like = hosts[trip].value, copies[trip], trip.value.example
            target, source = (host, trip.value) if event in ("leaves", "freed") else (copy, host)
            if event == "returns":
                shape, options = (
                    (list(like.shape), list(like.stride())),
                    {"dtype": like.dtype, "device": like.device},
                )
                rewriter.add(_op(op, torch.ops.aten.empty_strided.default, shape, options, outputs=(copy,)))
                rewriter.replace(trip.value, copy)
            func = operators.start_copy if event in ("leaves", "returns") else operators.finish_copy
            rewriter.add(_op(op, func, (target, source), written=[target]))
        rewriter.keep(op)
    return rewriter.result()


def offloaded_bytes(program: Program) -> int:
    return sum(one.value.example.nbytes for one in program.inputs if one.kind == "host")


def _op(at: Op, func: Any, args: Any, kwargs: Any = None, **fields: Any) -> Op:
    return make_op(func, args, kwargs, role="offload", **before(at), **fields)


def _host_input(value: Value, device: torch.device, number: int) -> Input:
    like = value.example
    with like.fake_mode:
        example = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")

    @functools.cache
    def pinned() -> torch.Tensor:
        pin = device.type == "cuda"
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu", pin_memory=pin)

    return Input(f"host_{number}", "host", Value(example, Storage(0)), pinned)
