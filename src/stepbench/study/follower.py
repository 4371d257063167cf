"""Under torchrun, every rank but the first: it takes its part in the jobs that rank 0 announces."""

import math

from stepbench.axes.parallel import rank_count
from stepbench.core.errors import StepbenchError
from stepbench.core.job import ListenJob
from stepbench.core.torchrun import Torchrun
from stepbench.study.launcher import Launcher


def follow(torchrun: Torchrun) -> None:
    """Returns when rank 0's command is over. It writes and prints nothing."""
    with Launcher() as launcher:
        while True:
            outcome = launcher.run(ListenJob(torchrun=torchrun), math.inf)
            if (heard := outcome.announcement) is None:
                raise StepbenchError(f"rank {torchrun.rank} has lost rank 0: {outcome.reason}")
            if heard.job is None:
                return
            if torchrun.rank < rank_count(heard.job.variant):
                launcher.preload(heard.modules)
                job = heard.job.model_copy(update={"torchrun": torchrun, "number": heard.number})
                launcher.run(job, math.inf)  # rank 0 keeps the time
