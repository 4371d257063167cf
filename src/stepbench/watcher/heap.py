"""The bytes that malloc has handed out. Unlike resident memory, they show a small leak of CPU tensors."""

import ctypes
import time

_FREE_S = 50e-6  # a reading that is quicker than this is taken whenever it is asked for
_PAUSE = 500  # times the rest of its cost
OLDEST = 1 / 32  # of the steps so far: an older reading, repeated, would pass for memory that does not grow


class _Mallinfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    ]


class Heap:
    def __init__(self) -> None:
        self._mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)  # glibc 2.33 and later
        if self._mallinfo:
            self._mallinfo.restype = _Mallinfo
        self._bytes: int | None = None
        self._due = self._due_step = self._cost_s = 0.0

    def used_bytes(self, step: int) -> int | None:
        """The latest reading. Each walks malloc's free lists, so a slow one is taken less often."""
        start = time.perf_counter()
        if self._mallinfo and (start >= self._due or step >= self._due_step):
            info = self._mallinfo()
            self._bytes = info.uordblks + info.hblkhd
            before, self._cost_s = self._cost_s, time.perf_counter() - start
            self._due = start + _PAUSE * (min(before, self._cost_s) - _FREE_S)  # one alone may be disturbed
            self._due_step = step * (1 + OLDEST)
        return self._bytes
