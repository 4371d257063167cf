"""Whether two programs compute the same, without running them.

Each storage's content is named by the operators, operands and random state that led to it. Two programs
agree if they leave the same names in their inputs, their outputs and the generators.
"""

from collections.abc import Hashable

import torch

from stepbench.graph import operators, reuse
from stepbench.graph.program import Op, Program, Storage, Value, layout


def compute_the_same(one: Program, other: Program) -> bool:
    names: dict[Hashable, int] = {}
    return _Meaning(one, names).outcome == _Meaning(other, names).outcome


class _Meaning:
    def __init__(self, program: Program, names: dict[Hashable, int]) -> None:
        self._names = names
        self._contents: dict[Storage, int] = {}
        self._generators: dict[torch.device, int] = {}
        self._in_flight: dict[Storage, int] = {}
        self._effects: list[int] = []
        self._checks: set[int] = set()  # they move with the updates, so their order means nothing
        self._defined = {one.value for one in program.inputs}
        given = [one for one in program.inputs if one.kind != "host"]
        for position, one in enumerate(given):
            self._contents.setdefault(one.value.storage, self._name("input", position))
        for op in program.ops:
            self._run(op)
        left = [self._of(one.value) for one in given]
        drawn = {device: state for device, state in self._generators.items() if state != self._name("seed")}
        self.outcome = left, list(map(self._of, program.outputs)), drawn, self._effects, self._checks

    def _name(self, *parts: Hashable) -> int:
        return self._names.setdefault(parts, len(self._names))

    def _unknown(self) -> int:
        return self._name("unknown", len(self._names))

    def _of(self, value: Value) -> int:
        if value not in self._defined or value.storage not in self._contents:
            return self._unknown()
        form = layout(value.example) if isinstance(value.example, torch.Tensor) else None
        return self._name(self._contents[value.storage], form)

    def _generator(self, device: torch.device) -> int:
        return self._generators.get(device, self._name("seed"))

    def _run(self, op: Op) -> None:
        contents, args = self._contents, op.filled(op.inputs)[0]
        if op.func is operators.random_state:
            contents[op.made[0]] = self._generator(args[0])
        elif op.func is operators.set_random_state:
            self._generators[args[1]] = contents[args[0].storage]
        elif op.func is operators.start_copy:
            self._in_flight[args[0].storage], contents[args[0].storage] = (
                contents[args[1].storage],
                self._unknown(),
            )
        elif op.func is operators.finish_copy:
            if self._in_flight.pop(args[0].storage) == contents[args[1].storage]:
                contents[args[0].storage] = contents[args[1].storage]
        elif reuse.overwrites(op):
            self._compute(op.origins[0].changed(inputs=op.inputs))
            contents[op.written[0]] = contents[op.origins[0].made[0]]
        elif not op.is_view:
            self._compute(op)
        if self._defined.issuperset(op.inputs):
            self._defined.update(op.outputs)

    def _compute(self, op: Op) -> None:
        operands = [None if at in op.statistics else f"<{self._of(v)}>" for at, v in enumerate(op.inputs)]
        device = op.outputs[0].example.device if op.is_random else None
        result = self._name(op.func, repr(op.filled(operands)), device and self._generator(device))
        if device:
            self._generators[device] = self._name(result, "drawn")
        for number, storage in enumerate(op.made):
            self._contents[storage] = self._name(result, number)
        for position, storage in zip(op.writes, op.written, strict=True):
            self._contents[storage] = self._name(result, "written", position, self._of(op.inputs[position]))
        if op.func is operators.require_strides:
            self._checks.add(result)
        elif op.has_unseen_effect and not op.is_wait:  # a wait may move, and shows in what it writes
            self._effects.append(result)
