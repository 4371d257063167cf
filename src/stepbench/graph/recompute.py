"""What of the forward pass can be done again in the backward pass, and the rewrite that does so.

A chosen unit runs once more, just before the backward pass first needs something that it makes.
"""

import bisect
import itertools
from collections.abc import Collection
from dataclasses import dataclass, field

import torch

from stepbench.graph import operators, timeline
from stepbench.graph.program import Op, Program, Storage, Value, before, make_op
from stepbench.graph.rewriter import Rewriter

# cuDNN's recurrent layers keep a random state of their own.
_UNREPEATABLE = (torch.ops.aten._cudnn_rnn, torch.ops.aten.miopen_rnn)


@dataclass(eq=False)
class Unit:
    """An operator of the forward pass, and those that then write into what it has made."""

    ops: list[Op]
    sources: list[Storage] = field(default_factory=list)  # what it reads, but for the step's inputs
    repeatable: bool = True

    @property
    def made(self) -> tuple[Storage, ...]:
        return self.ops[0].made


@dataclass(frozen=True)
class Life:
    """In slots."""

    last_forward: int
    first_later: int | None
    last: int


class Units:
    def __init__(self, program: Program) -> None:
        ops = program.ops
        grouped = itertools.groupby(ops, lambda op: op.phase)
        self._run = {op: number for number, (_, run) in enumerate(grouped) for op in run}
        self._touching = {s: [ops[at] for at in where] for s, where in timeline.touches(program).items()}
        self._writers: dict[Storage, list[Op]] = {}
        for op in ops:
            for storage in op.written:
                self._writers.setdefault(storage, []).append(op)
        self._returned = program.returned_storages()
        self.lives = {storage: self._life(storage, ops[-1].slot) for storage in self._touching}
        found = [self._unit(op) for op in ops if op.phase == "forward" and op.made]
        self.in_order = sorted(found, key=lambda unit: unit.ops[-1].slot)
        self.maker = {storage: unit for unit in found for storage in unit.made}

    def _life(self, storage: Storage, end: int) -> Life:
        touching = self._touching[storage]
        own = bisect.bisect_right(touching, self._run[touching[0]], key=self._run.__getitem__)
        later = [op.slot for op in touching[own:]] + [end] * (storage in self._returned)
        return Life(touching[own - 1].slot, later[0] if later else None, (later or [touching[-1].slot])[-1])

    def _unit(self, first: Op) -> Unit:
        writers = {op for storage in first.made for op in self._writers.get(storage, ())}
        unit, run = Unit([first, *sorted(writers, key=lambda op: op.slot)]), self._run[first]
        reads = [(op, v.storage) for op in unit.ops for v in op.operands if v.storage not in first.made]
        unit.sources = list(dict.fromkeys(storage for _, storage in reads if storage in self._touching))
        uses = (op for storage in first.made for op in self._touching[storage])
        overwritten = any(
            writer.slot > op.slot and self._run[writer] <= run + 1
            for op, storage in reads
            for writer in self._writers.get(storage, ())
        )
        unit.repeatable = (
            all(self._run[op] == run and self._stays_within(op, unit) for op in unit.ops)
            and all(self._run[op] == run or (self._run[op], op.phase) == (run + 1, "backward") for op in uses)
            and self._returned.isdisjoint(first.made)
            and not overwritten
        )
        return unit

    @staticmethod
    def _stays_within(op: Op, unit: Unit) -> bool:
        """Whether it has no effect but on the unit's own tensors."""
        if op.func.namespace != "aten" or op.func.overloadpacket in _UNREPEATABLE:
            return False
        written = (op.inputs[at].storage for at in op.writes if at not in op.statistics)
        return all(storage in unit.made for storage in (*op.made, *written))

    def schedule(self, chosen: Collection[Unit]) -> dict[Unit, int]:
        """The slot in which each runs again, in their order. One that nothing needs is left out."""
        needed: dict[Storage, int] = {}
        due: dict[Unit, int] = {}
        for unit in sorted(chosen, key=lambda unit: -unit.ops[-1].slot):
            direct = (self.lives[storage].first_later for storage in unit.made)
            slots = [slot for slot in (*direct, *map(needed.get, unit.made)) if slot is not None]
            if slots:
                due[unit] = min(slots) & ~1
                needed.update({s: min(due[unit], needed.get(s, due[unit])) for s in unit.sources})
        return dict(sorted(due.items(), key=lambda entry: (entry[1], entry[0].ops[-1].slot)))


def recompute(program: Program, units: Units, chosen: Collection[Unit]) -> Program:
    due: dict[int, list[Op]] = {}
    for unit, slot in units.schedule(chosen).items():
        due.setdefault(slot + 1, []).extend(unit.ops)
    drawing = {op for ops in due.values() for op in ops if op.is_random}
    rewriter, states = Rewriter(program), dict[Op, Value]()

    def save_state(draw: Op, at: Op) -> Value:
        device = draw.outputs[0].example.device
        state = operators.state_value(device, program.device)
        rewriter.add(
            make_op(operators.random_state, (device,), outputs=(state,), role="bookkeeping", **before(at))
        )
        return state

    def set_state(state: Value, draw: Op, at: Op) -> None:
        args = (state, draw.outputs[0].example.device)
        rewriter.add(make_op(operators.set_random_state, args, role="bookkeeping", **before(at)))

    for op in program.ops:
        if op in drawing:
            states[op] = save_state(op, op)
        for repeated in due.get(op.slot, ()):
            if repeated in drawing:
                present = save_state(repeated, op)
                set_state(states[repeated], repeated, op)
                rewriter.repeat(repeated, op)
                set_state(present, repeated, op)
            else:
                rewriter.repeat(repeated, op)
        rewriter.keep(op)
    return rewriter.result()
