"""Choosing among the options with HiGHS: at most one for each part of the forward pass."""

import ctypes
import os
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse

from stepbench.graph.options import Option
from stepbench.graph.timeline import Bytes

# Limits on nodes, not on time, so that the answer does not depend on the machine.
_QUICKEST = {"mip_rel_gap": 0.02, "node_limit": 200}
_LEANEST = {"mip_rel_gap": 0.002, "node_limit": 200}
_SLOTS_A_ROUND = 48
_UNITS_OF_PEAK = 1000.0
_TOLERANCE = 1e-4


def _milp(objective: NDArray[np.float64], **arguments: Any) -> Any:
    """HiGHS prints a line of debugging at times, whatever its options say. Other output is passed on."""
    libc = ctypes.CDLL(None)
    with tempfile.TemporaryFile() as printed, os.fdopen(os.dup(1), "wb") as stdout:
        os.dup2(printed.fileno(), 1)
        try:
            return optimize.milp(objective, **arguments).x
        finally:
            libc.fflush(None)
            os.dup2(stdout.fileno(), 1)
            printed.seek(0)
            stdout.writelines(line for line in printed if not line.startswith(b"Highs"))


class Solver:
    """Few slots ever bind, so each is added to the program only once a solution has exceeded it."""

    def __init__(self, options: Sequence[Option], slots: int) -> None:
        self._options = options
        entries = [(slot, number, size) for number, one in enumerate(options) for slot, size in one.changes]
        rows, columns, sizes = np.array(entries, dtype=np.int64).reshape(-1, 3).T
        self._steps = sparse.csr_array((sizes, (rows, columns)), shape=(slots + 1, len(options)))[:slots]
        starts, ends = np.array([one.stretch for one in options], dtype=np.int64).reshape(-1, 2).T
        points = np.unique(starts)[:, None]
        self._overlaps = sparse.csr_array(((starts <= points) & (points < ends)).astype(float))
        self._rows: dict[int, NDArray[np.int64]] = {}

    def change(self, chosen: Sequence[Option]) -> Bytes:
        """In each slot's bytes."""
        taken = set(map(id, chosen))
        return np.cumsum(self._steps @ np.array([id(one) in taken for one in self._options], dtype=np.int64))

    def quickest(self, live: Bytes, limit: int) -> list[Option] | None:
        """Those that bring every slot within the limit, if any do."""
        if live.max() <= limit:
            return []
        seconds = np.array([one.seconds for one in self._options])
        return self._solve(live, np.append(seconds / seconds.mean(), 0), limit) if self._options else None

    def leanest(self, live: Bytes) -> list[Option]:
        objective = np.append(np.zeros(len(self._options)), 1)
        return (self._solve(live, objective, None) if self._options else None) or []

    def _solve(self, live: Bytes, objective: NDArray[np.float64], limit: int | None) -> list[Option] | None:
        """The last variable is the peak. The relaxed program finds most slots at little cost."""
        unit, count = max(1, live.max()) / _UNITS_OF_PEAK, len(self._options)
        bounds = optimize.Bounds(0, np.append(np.ones(count), np.inf if limit is None else limit / unit))
        once = optimize.LinearConstraint(
            sparse.hstack([self._overlaps, np.zeros((self._overlaps.shape[0], 1))]), ub=1
        )
        self._add(live - live.max() + 1)
        whole = False
        while True:
            rows = np.column_stack([np.array(list(self._rows.values())) / unit, -np.ones(len(self._rows))])
            found = _milp(
                objective,
                integrality=np.append(np.full(count, whole), False),
                bounds=bounds,
                constraints=[once, optimize.LinearConstraint(rows, ub=-live[list(self._rows)] / unit)],
                options=dict(_LEANEST if limit is None else _QUICKEST),
            )
            if found is None:
                return None
            taken = found[:-1].round() if whole else found[:-1]
            peak = (found[-1] + _TOLERANCE) * unit if limit is None else limit
            if not self._add(live + np.cumsum(self._steps @ taken) - peak):
                if whole:
                    return [self._options[int(number)] for number in np.flatnonzero(taken)]
                whole = True

    def _add(self, excess: NDArray[np.generic]) -> bool:
        """The worst slot of each part of the step. Returns whether any was new."""
        over = np.asarray(excess, dtype=float).copy()
        over[list(self._rows)] = 0
        parts = np.array_split(np.arange(len(over)), min(_SLOTS_A_ROUND, len(over)))
        worst = [int(part[over[part].argmax()]) for part in parts if over[part].max() > 0]
        self._rows.update({slot: self._steps[: slot + 1].sum(axis=0) for slot in worst})
        return bool(worst)
