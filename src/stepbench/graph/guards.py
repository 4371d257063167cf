"""Values that the step reads into Python. The graph holds only for batches that give the same."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from stepbench.core.errors import UnsupportedError, UsageError
from stepbench.graph.program import Input, Op, Program, Value, ancestry, evaluate

aten = torch.ops.aten


class Unknowable(Exception):
    """Why no value can stand for every step."""


@dataclass(frozen=True)
class Guard:
    question: Op
    ops: list[Op]
    sources: dict[Value, Input]
    line: str
    answer: Any = None

    def ask(self) -> Any:
        writes = any(op.writes for op in self.ops)

        def supply(value: Value) -> Any:
            tensor = self.sources[value].fetch().detach()
            return tensor.clone() if writes else tensor

        args, kwargs = self.question.filled(evaluate(self.ops, self.question.inputs, supply))
        return self.question.func(*args, **kwargs)

    def require_same(self) -> None:
        if (now := self.ask()) != self.answer:
            raise UsageError(
                f"this batch breaks the trace: {self.line} read {self.answer!r:.60} then, "
                f"and would read {now!r:.60} now. Trace the step again for such batches."
            )


def sources_of(program: Program, ops: list[Op], values: tuple[Value, ...]) -> dict[Value, Input]:
    used = {*values, *(value for op in ops for value in op.inputs)}
    return {one.value: one for one in program.inputs if one.value in used}


def is_constant(program: Program, value: Value) -> bool:
    ops = ancestry(program.ops, [value])
    sources = sources_of(program, ops, (value,)).values()
    return not any(op.is_random for op in ops) and all(one.kind == "constant" for one in sources)


def read(program: Program, question: Op, line: str) -> Guard:
    ops = ancestry(program.ops, question.inputs)
    guard = Guard(question, ops, sources_of(program, ops, question.inputs), line)
    if _is_below_zero(ops):
        return Guard(question, [], {}, line, False)
    if any(one.kind not in ("batch", "buffer", "constant") for one in guard.sources.values()):
        raise Unknowable(
            "reads a value that depends on the weights or the optimizer. "
            "Return the tensor and read it after the step, or choose with torch.where."
        )
    if any(op.is_collective for op in ops):
        raise Unknowable("reads a value that depends on the other ranks.")
    if any(op.is_random for op in ops):
        raise Unknowable("reads a random number, as LayerDrop does, so each step may run other operators.")
    return dataclasses.replace(guard, answer=guard.ask())


def _is_below_zero(ops: list[Op]) -> bool:
    """`torch.rand([]) < 0.0`, which transformers asks where LayerDrop is off."""
    return [op.func for op in ops] == [aten.rand.default, aten.lt.Scalar] and ops[1].arguments[0][1] <= 0


def still_open(guards: list[Guard], program: Program) -> list[Guard]:
    """Those that another call could answer in another way."""
    written = program.written_storages()
    for guard in guards:
        for one in guard.sources.values():
            if one.kind == "buffer" and one.value.storage in written:
                raise UnsupportedError(
                    f"the step cannot be traced: {guard.line} reads {one.name}, which each step changes."
                )
    return [guard for guard in guards if any(one.kind != "constant" for one in guard.sources.values())]
