"""The search space: the configs that a search may try."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

from stepbench.axes import AXES
from stepbench.base.errors import UsageError
from stepbench.spec.job import Context, Facts
from stepbench.study import grid
from stepbench.study.grid import Planned
from stepbench.study.probe import ProbedModel
from stepbench.study.request import Request

Choice = dict[str, Any]  # a value for each axis that is searched

_LARGEST_BATCH = 2**16
_MIN_BATCH_RATIO = 1.4  # between neighboring micro-batch sizes under --global-batch


class Space:
    """The `values` of each axis that is searched. Each axis's first value is its default."""

    def __init__(self, request: Request, facts: Facts, model: ProbedModel, fx_budget: int | None) -> None:
        self._request, self._facts, self._model, self._fx_budget = request, facts, model, fx_budget
        self.listed = frozenset(request.axes)
        self.is_script = request.has_scripts
        context = Context(model.spec.name, model.facts[0], facts, self.listed)
        if self.is_script:
            self._fx_budget = None
            values = {"compile": request.axes.get("compile") or ["off", "step"], "set": request.values("set")}
        else:
            values = {name: request.axes.get(name) or axis.candidates(context) for name, axis in AXES.items()}
        if self._fx_budget and "compile" not in request.axes:
            values["compile"] = [*values["compile"], "fx"]
        if request.auto_batch or request.settings.global_batch:
            values["batch"] = self._batches(request.axes.get("batch"))
        self.values: dict[str, list[Any]] = {name: found for name, found in values.items() if len(found) > 1}
        self._pinned = {name: found[0] for name, found in values.items() if len(found) == 1}
        self._planned: dict[str, Planned] = {}

    def _batches(self, listed: list[int] | None) -> list[int]:
        """Return the batch sizes to search, the default first.

        They are the usual batch halved and doubled or, under --global-batch, divisors of the global batch.
        """
        usual, total = self._model.facts[0].defaults.get("batch"), self._request.settings.global_batch
        if usual is None:
            raise UsageError("to search the batch, the function needs a parameter named batch.")
        usual = self._model.spec.batch or usual
        if not total:
            larger = (usual << power for power in range(1, _LARGEST_BATCH.bit_length()))
            smaller = (usual >> power for power in range(usual.bit_length()))
            return [*smaller, *(batch for batch in larger if batch <= _LARGEST_BATCH)]
        if indivisible := [batch for batch in listed or () if total % batch]:
            raise UsageError(f"--batch {indivisible[0]} does not divide --global-batch {total}.")
        sizes: list[int] = []
        for batch in range(min(total, _LARGEST_BATCH), 0, -1):
            if total % batch == 0 and (not sizes or batch * _MIN_BATCH_RATIO <= sizes[-1]):
                sizes.append(batch)
        return listed or sorted(sizes, key=lambda batch: (batch > usual, abs(batch - usual)))

    @property
    def defaults(self) -> Choice:
        return {name: values[0] for name, values in self.values.items()}

    @property
    def size(self) -> int:
        return math.prod(map(len, self.values.values()))

    def moves(self, name: str, value: Any) -> list[Any]:
        """The axis's values that are one change away. Each `{key}` of a script changes on its own."""
        others = [other for other in self.values[name] if other != value]
        if name == "set" and self.is_script:
            return [other for other in others if sum(other[key] != value[key] for key in value) == 1]
        return others

    def choices(self) -> Iterator[Choice]:
        for values in itertools.product(*self.values.values()):
            yield dict(zip(self.values, values, strict=True))

    def planned(self, choice: Choice) -> Planned:
        """Return the planned row for `choice`, which may also set an axis that is not searched."""
        if (key := repr(choice)) not in self._planned:
            self._planned[key] = self._plan(choice)
        return self._planned[key]

    def _plan(self, choice: Choice) -> Planned:
        asked = self._pinned | choice
        if total := self._request.settings.global_batch:
            asked["accumulate"] = total // asked["batch"]
        if self._fx_budget:
            asked["memory_budget"] = self._fx_budget
        facts = self._model.facts[self._request.values("set").index(asked.get("set", {}))]
        axes = {name: [value] for name, value in asked.items() if value is not None}
        request = dataclasses.replace(self._request, axes=axes)
        return grid.plan(request, self._facts, [dataclasses.replace(self._model, facts=[facts])])[0]
