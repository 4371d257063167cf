"""The parent of a machine's ranks: it starts them, and posts the end of one that dies without a word."""

import multiprocessing
import os
import signal
import socket
import sys
from pathlib import Path
from typing import NoReturn

from torch._C._distributed_c10d import PrefixStore, TCPStore
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from stepbench.axes.parallel import rank_count
from stepbench.core.exits import abrupt_end
from stepbench.core.job import StepJob
from stepbench.core.torchrun import Torchrun
from stepbench.worker import driver, meeting
from stepbench.worker.blame import Ending
from stepbench.worker.meeting import Venue
from stepbench.worker.rank import be_rank

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def launch_all(job: StepJob, venue: Venue, folder: Path, method: str, listener: socket.socket) -> NoReturn:
    """With PyTorch's elastic launcher, and nothing that another machine could reach."""
    os.environ.update(GLOO_SOCKET_IFNAME=_LOOPBACK, NCCL_SOCKET_IFNAME=_LOOPBACK)
    # The launcher's own store would listen on every interface. It finds this one by its port instead.
    server = TCPStore(
        venue.address,
        venue.port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    with driver.left_asleep():  # it asks whether there is a GPU
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=rank_count(job.variant),
            logs_specs=DefaultLogsSpecs(str(folder)),
            run_id="stepbench",
            rdzv_backend="static",
            rdzv_endpoint=f"{venue.address}:{venue.port}",
            rdzv_configs={"rank": 0},
            local_addr=venue.address,
            max_restarts=0,
        )
    config.start_method = "spawn" if driver.has_started() else method
    try:
        elastic_launch(config, be_rank)(job, venue, folder)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        store = PrefixStore(venue.prefix, server)
        meeting.post(store, Ending(rank=rank, outcome=abrupt_end(failure.exitcode)))
    while True:  # the supervisor still needs the store
        signal.pause()


def launch_one(job: StepJob, venue: Venue, folder: Path, method: str, torchrun: Torchrun) -> None:
    """The rank that torchrun gave this process."""
    size = rank_count(job.variant)
    os.environ.update(RANK=str(torchrun.rank), LOCAL_RANK=str(torchrun.local_rank), WORLD_SIZE=str(size))
    rank = multiprocessing.get_context(method).Process(target=be_rank, args=(job, venue, folder))  # type: ignore[attr-defined]
    rank.start()
    rank.join()
    meeting.post(venue.connect(), Ending(rank=torchrun.rank, outcome=abrupt_end(rank.exitcode)))
