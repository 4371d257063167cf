"""Copying a program's operators while some storages are replaced by later copies of themselves."""

from typing import Any

from stepbench.core.graphed import Role
from stepbench.graph.program import Op, Program, Storage, Value, before, make_op, without_dead_code


class Rewriter:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._makers = {value: op for op in program.ops for value in op.outputs}
        self._ops: list[Op] = []
        self._storages: dict[Storage, Storage] = {}
        self._values: dict[Value, Value] = {}

    def result(self) -> Program:
        return without_dead_code(self._program.with_ops(self._ops))

    def add(self, op: Op) -> None:
        self._ops.append(op)

    def keep(self, op: Op) -> None:
        """In its own place, reading the copies."""
        if any(map(self.is_replaced, op.inputs)):
            op = self._redirected(op, op, op.role)
        self.add(op)

    def repeat(self, op: Op, at: Op) -> None:
        """What it makes stands for the original from here on. Running statistics are left alone."""
        self._storages.update({storage: Storage(storage.size) for storage in op.made})
        again = self._redirected(op, at, "recompute", role="recompute", **before(at))
        if op.statistics:
            args, kwargs = again.filled(
                [None if n in op.statistics else v for n, v in enumerate(again.inputs)]
            )
            bare = make_op(op.func, args, kwargs)
            again = again.changed(arguments=bare.arguments, inputs=bare.inputs, writes=(), statistics=())
        self.add(again)

    def replace(self, original: Value, copy: Value) -> None:
        self._storages[original.storage], self._values[original] = copy.storage, copy

    def is_replaced(self, value: Value) -> bool:
        return value.storage in self._storages

    def _redirected(self, op: Op, at: Op, role_of_views: Role, **fields: Any) -> Op:
        inputs = tuple(self._current(value, at, role_of_views) for value in op.inputs)
        for value in op.outputs:
            if value.storage in self._storages:
                self._values[value] = Value(value.example, self._storages[value.storage])
        outputs = tuple(self._values.get(value, value) for value in op.outputs)
        return op.changed(inputs=inputs, outputs=outputs, **fields)

    def _current(self, value: Value, at: Op, role: Role) -> Value:
        """A view of a replaced storage is taken again from the copy."""
        if value.storage not in self._storages:
            return value
        if value not in self._values:
            maker = self._makers[value]
            if maker.writes:  # its result is the tensor that it wrote to
                written = (maker.inputs[position] for position in maker.writes)
                return self._current(next(one for one in written if one.storage is value.storage), at, role)
            self.add(self._redirected(maker, at, role, role=role, **before(at)))
        return self._values[value]
