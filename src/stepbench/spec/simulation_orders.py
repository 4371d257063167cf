"""What the parent tells a script's process that is to run on a simulated GPU."""

from pydantic import BaseModel

from stepbench.base.gpus import Target
from stepbench.results.row import Row


class SimulationOrders(BaseModel):
    """The GPU to simulate, the seconds for each scan, and the row to fill."""

    target: Target
    scan_s: float
    row: Row
