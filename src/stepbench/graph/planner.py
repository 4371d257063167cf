"""Fitting a program to a memory budget at the least time: the free means first, then recomputation."""

import bisect
import functools
from collections.abc import Sequence

import numpy as np

from stepbench.core.errors import StepbenchError
from stepbench.graph import timeline
from stepbench.graph.costs import Costs
from stepbench.graph.offload import offload, offloaded_bytes, plan_trips
from stepbench.graph.options import Option, Options
from stepbench.graph.program import Program
from stepbench.graph.recompute import Units, recompute
from stepbench.graph.reuse import reuse_memory
from stepbench.graph.scheduling import update_early
from stepbench.graph.solver import Solver
from stepbench.graph.timeline import Bytes
from stepbench.graph.verify import compute_the_same

_CORRECTIONS = 4
# Copies that fit behind the operators still slow them: by about 1 to 3 ms a GB on an H100.
_OFFLOAD_S_PER_BYTE = 2e-12


class Planner:
    """All bytes are those beyond the program's inputs."""

    def __init__(self, program: Program, costs: Costs, offload_bytes_per_s: float | None) -> None:
        self._traced, self._costs, self._rate = program, costs, offload_bytes_per_s
        self._program = reuse_memory(program)
        self._units = Units(self._program)
        self._options = Options(self._units, costs)
        self._leanest = self._options.leanest()
        self._base = self._live(update_early(self._program))

    @functools.cached_property
    def _floor(self) -> tuple[list[Option], Bytes]:
        """It depends on no measured time, so a budget that a refusal names is met by the next run."""
        chosen = Solver(self._leanest, len(self._base)).leanest(self._base)
        live = self._live(self._rewritten(chosen))
        return (chosen, live) if live.max() < self._base.max() else ([], self._base)

    @functools.cached_property
    def _solver(self) -> Solver:
        return Solver([*self._leanest, *self._options.priced()], len(self._base))

    @property
    def smallest(self) -> int:
        return int(self._floor[1].max())

    def fit(self, limit: int) -> Program:
        """For a limit of at least `smallest`."""
        rates = dict.fromkeys((None, self._rate))
        program = min((self._fitted(limit, rate) for rate in rates), key=self._added_seconds)
        if not compute_the_same(self._traced, program) or self._live(program).max() > limit:
            raise StepbenchError("the graph that was fitted to the budget failed its check. This is our bug.")
        return program

    def _fitted(self, limit: int, rate: float | None) -> Program:
        late = self._recomputed(self._choose(limit, rate))
        if self._live(late).max() <= limit:
            return late
        return self._with_fewest_trips(update_early(late), limit, rate)

    def _added_seconds(self, program: Program) -> float:
        return self._costs.recomputed_seconds(program) + _OFFLOAD_S_PER_BYTE * offloaded_bytes(program)

    def _choose(self, limit: int, rate: float | None) -> list[Option]:
        """Options do not quite add up, and offloading is none of them, so each choice corrects the next."""
        if self._live(self._offloaded(self._rewritten([]), rate)).max() <= limit:
            return []
        solver, (best, floor) = self._solver, self._floor
        live, tried = self._base, list[list[Option]]()
        for _ in range(_CORRECTIONS):
            chosen = solver.quickest(live, limit)
            if chosen is None and not tried:  # near the floor, start from what is known to fit
                chosen = solver.quickest(live := floor - solver.change(best), limit)
            if chosen is None or chosen in tried:
                break
            tried.append(chosen)
            exact = self._live(self._offloaded(self._rewritten(chosen), rate))
            corrected = exact - solver.change(chosen)
            if exact.max() > limit:
                live = np.maximum(live, corrected)
                continue
            best = min(best, chosen, key=lambda options: sum(option.seconds for option in options))
            if not rate:
                break
            live = corrected
        return best

    def _recomputed(self, chosen: Sequence[Option]) -> Program:
        return recompute(self._program, self._units, [unit for option in chosen for unit in option.units])

    def _rewritten(self, chosen: Sequence[Option]) -> Program:
        return update_early(self._recomputed(chosen))

    def _offloaded(self, program: Program, rate: float | None) -> Program:
        return offload(program, plan_trips(program, self._costs, rate)) if rate else program

    def _with_fewest_trips(self, program: Program, limit: int, rate: float | None) -> Program:
        trips = plan_trips(program, self._costs, rate) if rate else []

        def fits(count: int) -> bool:
            return bool(self._live(offload(program, trips[:count])).max() <= limit)

        return offload(program, trips[: bisect.bisect_left(range(len(trips)), True, key=fits)])

    def _live(self, program: Program) -> Bytes:
        return timeline.by_slot(program, self._costs.scratch)
