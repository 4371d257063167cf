"""Follow each DataLoader's epochs, and describe its work to the session."""

import multiprocessing
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from stepbench.script.hooks.session import Leave, Session
from stepbench.script.timeline.segments import Segment
from stepbench.script.timeline.work import batch_size_of


@dataclass
class _Epoch:
    """What is known about one iterator of a DataLoader."""

    loader: int
    batch_size: int | None = None
    workers: int | None = None
    has_begun: bool = False


class Loaders:
    """Knows which loader each iterator comes from, and whether it has given a batch."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._epochs = weakref.WeakKeyDictionary[Any, _Epoch]()  # by iterator

    def enter_epoch(self, loader: object) -> Leave | None:
        """Begin `iter(loader)`, which may start worker processes."""
        epoch = _Epoch(id(loader), batch_size_of(loader), getattr(loader, "num_workers", None))
        segment = Segment("data", epoch.loader, torch.is_grad_enabled(), opens=True, workers=epoch.workers)
        leave_data = self._session.enter_data(segment)
        if not leave_data:
            return None

        def leave(iterator: Any, error: BaseException | None) -> None:
            leave_data(iterator, error)
            if not error:
                self._epochs[iterator] = epoch
                if workers := [worker.pid for worker in multiprocessing.active_children()]:
                    self._session.send("processes", workers)

        return leave

    def enter_batch(self, iterator: object) -> Leave | None:
        """Begin `next(iterator)`."""
        epoch = self._epochs.get(iterator) or _Epoch(id(iterator), has_begun=True)
        segment = Segment("data", epoch.loader, torch.is_grad_enabled(), workers=epoch.workers)
        segment.is_first, epoch.has_begun = not epoch.has_begun, True
        return self._session.enter_data(segment, epoch.batch_size)
