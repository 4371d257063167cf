"""The parent process of `estimate`."""

import itertools
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

from stepbench.axes.parallel import rank_count
from stepbench.base.errors import StepbenchError, UsageError
from stepbench.commands.estimate.gpu_rows import GpuRows
from stepbench.results.row import Row, id_on_gpu
from stepbench.results.run_cost import seconds_for, set_run_cost
from stepbench.spec.job import Facts, Job
from stepbench.spec.settings import MEASURE, Settings
from stepbench.study import grid
from stepbench.study.base import RowByRowStudy
from stepbench.study.launcher import Launcher
from stepbench.study.probe import ProbedModel, probe
from stepbench.study.request import Request
from stepbench.study.side_by_side import side_by_side

_MEASURE_HOST = "stepbench.commands.estimate.host_speed:measure"


class _Gpu(NamedTuple):
    """The part of the request that is for one GPU, and what the probes found on it."""

    request: Request
    facts: Facts
    models: list[ProbedModel]


class EstimateStudy(RowByRowStudy):
    """Estimates each row of a grid on each GPU. The GPUs vary fastest, and are simulated at the same time."""

    def _probe(self, launcher: Launcher) -> tuple[Facts, list[ProbedModel]]:
        if self._settings.host_speed == MEASURE and not self._settings.dry_run:
            self._measure_host(launcher)
        self._gpus = [_Gpu(request, *probe(request, launcher)) for request in self._request.for_each_gpu()]
        _, facts, models = self._gpus[0]
        if len(self._gpus) > 1:  # each row names its own
            environment = facts.environment | {"device_name": None, "device_bytes": None}
            facts = facts.model_copy(update={"environment": environment})
        return facts, models

    def _measure_host(self, launcher: Launcher) -> None:
        """Replace `measure` by this machine's speed."""
        outcome = launcher.run(Job(task=_MEASURE_HOST), self._settings.timeout)
        if outcome.host_speed is None:
            error = UsageError if outcome.bad_input else StepbenchError
            raise error(f"--host-speed {MEASURE}: {outcome.reason}")
        speed = self.results.settings["host_speed"] = float(f"{outcome.host_speed:.3g}")
        self._settings = replace(self._settings, host_speed=speed)
        self._request = replace(self._request, settings=self._settings)
        self._listener.notice(f"To predict for this host on any machine, give --host-speed {speed:g}.")

    def _plan(self, facts: Facts, models: list[ProbedModel]) -> list[grid.Planned]:
        """Plan for each GPU by itself, since a default such as the precision depends on it."""
        plans = [grid.plan(*gpu) for gpu in self._gpus]
        for notice in grid.unused_axes(self._request, [entry for plan in plans for entry in plan]):
            self._listener.notice(notice)
        priced = self._settings.price if isinstance(self._settings.price, dict) else {}
        if others := [key for key in priced if key not in self._settings.gpus]:
            self._listener.notice(f"--price has no effect for {', '.join(others)}, which --gpu lacks.")
        # For each row of the grid, its entry for each GPU, by that GPU's index.
        self._alike = [
            {index: entry for index, entry in enumerate(entries) if entry}
            for entries in itertools.zip_longest(*plans)
        ]
        return [
            replace(entry, id=self._id(entry.id, index))
            for alike in self._alike
            for index, entry in alike.items()
        ]

    def _blank_rows(self, planned: list[grid.Planned]) -> list[Row]:
        rows = []
        for index, entry in (pair for alike in self._alike for pair in alike.items()):
            if self._settings.dry_run:
                entry = grid.mark_if_unsupported(entry, self._gpus[index].facts)
            rows.append(self._with_gpu(entry.blank_row("estimated"), index))
        return rows

    def _rows(
        self, planned: list[grid.Planned], launcher: Launcher, facts: Facts
    ) -> Generator[Row, None, None]:
        if not self._request.has_scripts:
            launcher.preload(["transformers.modeling_utils"])  # each estimate replaces its attention kernels
        with side_by_side(launcher, len(self._gpus)) as (launchers, run_all):
            makers = [GpuRows(*gpu, own) for gpu, own in zip(self._gpus, launchers, strict=True)]
            for alike in self._alike:
                done = len(self.results.rows)
                for number in range(done, done + len(alike)):
                    self._listener.row_started(self.planned_rows[number], number, len(planned))
                made = run_all([partial(makers[index].row, entry) for index, entry in alike.items()])
                rows = dict(zip(alike, made, strict=True))
                # A search for remedies takes many estimates. Where another GPU fits, that is the remedy.
                too_small = [index for index, row in rows.items() if row.fits in ("no", "marginal")]
                if too_small and all(row.fits != "yes" for row in rows.values()):
                    largest = max(too_small, key=lambda index: self._capacity(index) or 0)
                    makers[largest].add_remedies(alike[largest], rows[largest])
                for index, row in rows.items():
                    if makers[index].is_bad_input(alike[index]):
                        self._bad_input.add(self._id(alike[index].id, index))
                    _add_run_cost(self._with_gpu(row, index), self._settings)
                    yield row

    def _with_gpu(self, row: Row, index: int) -> Row:
        """Have the row say which GPU it is for, and return it."""
        row.id = self._id(row.id, index)
        row.gpu, row.gpu_bytes = self._gpus[index].request.settings.gpu, self._capacity(index)
        return row

    def _id(self, row_id: str, index: int) -> str:
        return id_on_gpu(row_id, self._settings.gpus[index]) if len(self._gpus) > 1 else row_id

    def _capacity(self, index: int) -> int | None:
        target = self._gpus[index].facts.gpu
        return target.memory_bytes if target else None


def _add_run_cost(row: Row, settings: Settings) -> None:
    """Set the row's duration and cost. A step that cannot fit has neither."""
    unit: Literal["tokens", "samples"] = "tokens" if settings.tokens else "samples"
    if not ((amount := getattr(settings, unit)) and row.step_ms and row.gpu) or row.fits == "no":
        return
    if not (seconds := seconds_for(row, amount, unit)):
        advice = " Give the run's size with --samples." if row.samples_per_s else ""
        row.warnings.append(f"no {unit} were counted in its batch, so the run has no duration.{advice}")
        return
    if amount < (in_a_step := getattr(row, f"{unit}_per_step") or 0):
        row.warnings.append(
            f"--{unit} {amount} is less than the {in_a_step:,} of one step. Is its unit missing, as in 2B?"
        )
    price = settings.price.get(row.gpu) if isinstance(settings.price, dict) else settings.price
    set_run_cost(row, seconds, price, rank_count(row.variant))
