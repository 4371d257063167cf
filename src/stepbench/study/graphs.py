"""`graph` over a grid."""

from stepbench.core.job import Facts, GraphJob, Outcome
from stepbench.core.results import Row
from stepbench.core.stats import Rule
from stepbench.core.summary import summarize
from stepbench.study.base import OneJobStudy
from stepbench.study.grid import Planned
from stepbench.study.launcher import Launcher


class GraphStudy(OneJobStudy):
    def _row(self, entry: Planned, launcher: Launcher, facts: Facts) -> Row:
        job = GraphJob(settings=self._settings, id=entry.id, model=entry.model, variant=entry.variant)
        outcome = launcher.run(job, self._settings.timeout)
        if outcome.bad_input:
            self._bad_input.add(entry.id)
        return self._good_row(outcome.row, outcome) if outcome.row else entry.failed(outcome).blank_row()

    def _good_row(self, row: Row, outcome: Outcome) -> Row:
        assert row.graph and outcome.code
        if row.processes:
            summarize(row, Rule(1, sequential=False), self.results.environment.get("device_name"))
        if self._out:
            row.graph.code_file = self._out.save_beside(f"{row.id}.py", outcome.code)
        return row
