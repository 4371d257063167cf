"""When each storage lives, and how many bytes do.

FX frees a value after its last use, so a storage lives until the last operator that touches any view of it.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from stepbench.graph.program import Op, Program, Storage

Bytes = NDArray[np.int64]
Scratch = Callable[[Op], int]


def touches(program: Program) -> dict[Storage, list[int]]:
    """The positions of the operators that touch each storage that the step makes."""
    given = program.given_storages()
    found: dict[Storage, list[int]] = {}
    for position, op in enumerate(program.ops):
        for storage in op.touched:
            if storage not in given:
                found.setdefault(storage, []).append(position)
    return found


def lives(program: Program) -> dict[Storage, tuple[int, int]]:
    """The first and last position of each."""
    returned, end = program.returned_storages(), len(program.ops) - 1
    return {s: (at[0], end if s in returned else at[-1]) for s, at in touches(program).items()}


def live_bytes(program: Program, scratch: Scratch) -> tuple[Bytes, Bytes]:
    """Before each operator, and while it runs. The inputs are left out."""
    born, freed = np.zeros((2, len(program.ops)), dtype=np.int64)
    for storage, (first, last) in lives(program).items():
        born[first] += storage.size
        freed[last] += storage.size
    before = np.cumsum(born - freed) - born + freed
    return before, before + born + np.array([scratch(op) for op in program.ops], dtype=np.int64)


def by_slot(program: Program, scratch: Scratch) -> Bytes:
    """The most in each slot, so that the rewrites of one trace can be compared."""
    found, latest = np.zeros(program.ops[-1].slot + 1, dtype=np.int64), -1
    for op, before, during in zip(program.ops, *live_bytes(program, scratch), strict=True):
        found[latest + 1 : op.slot] = before
        found[op.slot], latest = max(found[op.slot], during), op.slot
    return found
