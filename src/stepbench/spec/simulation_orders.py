"""What the parent tells a script's process that is to run on a simulated GPU."""

from pydantic import BaseModel

from stepbench.base.gpus import Target
from stepbench.results.row import Row


class SimulationOrders(BaseModel):
    """The GPU to simulate, the seconds for each scan, and the row to fill."""

    target: Target
    scan_s: float
    row: Row
    eager_because: str | None = None  # why the script's own torch.compile is to be taken for eager code
    boosts: bool = False  # whether it runs under `boost`
