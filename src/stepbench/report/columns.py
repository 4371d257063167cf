"""Columns that the tables of several commands share."""

from stepbench.base.numbers import size
from stepbench.report.document import Column
from stepbench.report.labels import Labels, with_interval, with_margin
from stepbench.results.row import Comparison, Row
from stepbench.results.tune import Contribution

STEP_MS = Column[Row]("step ms", lambda row: with_margin(row.step_ms) if row.step_ms else "")
PEAK = Column[Row]("peak", lambda row: size(row.memory.peak_bytes))
# On a CPU, a script's tensors are not counted.
SCRIPT_RAM = Column[Row](
    "RAM", lambda row: size(row.memory.process_bytes) if row.watch and not row.memory.peak_bytes else ""
)
SPEEDUP = Column[Row]("speedup (95%)", lambda row: with_interval(row.versus_baseline))
CHECK = Column[Row]("check", lambda row: "" if row.check.verdict == "skipped" else row.check.verdict, "left")


def number_column(labels: Labels) -> Column[Row]:
    """The rows' numbers, by which notes and figures refer to them."""
    return Column("#", lambda row: str(labels.number(row.id)))


def saved_cell(change: Comparison | Contribution | None) -> str:
    """Format the share of memory that a change saved, or return "" if that is not known."""
    return "" if not change or change.memory_saved is None else f"{round(change.memory_saved * 100)}%"
