"""The length of each segment, by the host's clock and by CUDA events that are read once they are done."""

import time
from collections import deque
from typing import Any

import torch

from stepbench.watcher.segments import Segment


class Clock:
    def __init__(self) -> None:
        self.gpu: torch.device | None = None
        self._host = time.perf_counter()
        self._stream: Any = None
        self._event: Any = None  # where the running segment began
        self._spare: list[Any] = []  # an event belongs to the device that first recorded it
        self._in_flight: deque[tuple[Segment, Any, Any, list[Any]]] = deque()

    def follow(self, gpu: torch.device) -> None:
        """Keep to the stream that trains: a loader may be read under a stream that runs apart from it."""
        if gpu != self.gpu:
            self.gpu, self._event, self._spare = gpu, None, []
        self._stream = torch.cuda.current_stream(gpu)

    def capturing(self) -> bool:
        """Then an event would become part of a CUDA graph, and a query would spoil the capture."""
        return self.gpu is not None and torch.cuda.is_current_stream_capturing()

    def end(self, segment: Segment) -> None:
        now = time.perf_counter()
        segment.host_ms, self._host = (now - self._host) * 1000, now
        start = self._event
        if self.gpu is not None:
            self._event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
            self._event.record(self._stream)
        if start is None:
            segment.ms = segment.host_ms
        else:
            self._in_flight.append((segment, start, self._event, self._spare))

    def collect(self, wait: bool = False) -> None:
        while self._in_flight:
            segment, start, end, spare = self._in_flight[0]
            if wait:
                start.synchronize()
                end.synchronize()
            elif not (end.query() and start.query()):  # their streams differ if the script changed its own
                return
            self._in_flight.popleft()
            segment.ms = max(0.0, start.elapsed_time(end))
            spare.append(start)
