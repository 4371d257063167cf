"""The job that an `Estimator` sends to the task of `estimate`."""

from stepbench.base.gpus import Target
from stepbench.spec.job import VariantJob


class EstimateJob(VariantJob):
    """Estimate one variant on the simulated GPU `target`."""

    target: Target
    eager_because: str | None = None  # if set, its eager step stands in for it
    only_memory: bool = False  # if set, the row has no time and no notes on matmuls, which is quicker
