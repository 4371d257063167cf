"""The process of a watched script: starting it, hearing from it, passing signals on, and clearing up."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from stepbench.core.watch_protocol import ORDERS, Orders

_STARTUP = Path(__file__).absolute().parents[1] / "watcher" / "startup"
RELAYED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_POLL_S = 0.04  # reading in batches, the script's writes wake nobody
_WITNESS_S = 0.25
GRACE_S = 30  # for the script's own clean-up after --steps


class Script:
    def __init__(self, command: Sequence[str], steps: int | None, warmup: int | None, is_rank: bool) -> None:
        self._command, self._steps, self._warmup, self._is_rank = command, steps, warmup, is_rank
        self._signals: list[int] = []
        self._helpers: set[psutil.Process] = set()  # the script's own subprocesses, as far as they are known
        self._unread = b""
        self._deadline = float("inf")
        self._ended_by_itself = False
        self.overstayed = False
        self.told_to_end: float | None = None  # when

    def catch_signals(self) -> dict[signal.Signals, Any]:
        """Returns the handlers that it replaced."""
        return {
            number: signal.signal(number, self._caught)
            for number in RELAYED
            if signal.getsignal(number) != signal.SIG_IGN  # as under nohup
        }

    def _caught(self, number: int, _: object) -> None:
        self._signals.append(number)
        if self.told_to_end is None and number not in (signal.SIGUSR1, signal.SIGUSR2):
            self.told_to_end = time.monotonic()

    def run(self, hear: Callable[[str, Any], None], meanwhile: Callable[[], None]) -> int:
        """Returns the exit status, or minus the signal."""
        with self._catching_signals(), contextlib.closing(_Witness()) as witness:
            reader, child = self._start()
            try:
                while child.poll() is None:
                    time.sleep(_POLL_S)
                    self._read(reader, hear)
                    self._relay(child, witness)
                    meanwhile()
                    if time.monotonic() > self._deadline:
                        self.overstayed = True
                        break
                self._read(reader, hear)
            finally:
                self._clear_up(child)
                os.close(reader)
        return child.returncode

    def _start(self) -> tuple[int, subprocess.Popen[bytes]]:
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        theirs = os.environ.get("PYTHONPATH")
        environment = os.environ | {
            ORDERS: json.dumps(Orders(writer, self._steps, self._warmup, theirs, self._is_rank)),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), theirs])),
        }
        os.set_inheritable(writer, True)
        try:
            # Descriptors stay open, since an argument may name one, as the shell's <(...) does.
            child = subprocess.Popen([sys.executable, *self._command], env=environment, close_fds=False)
        finally:
            os.close(writer)
        return reader, child

    def _read(self, reader: int, hear: Callable[[str, Any], None]) -> None:
        with contextlib.suppress(BlockingIOError):
            *lines, self._unread = (self._unread + os.read(reader, 2**20)).split(b"\n")
            for line in lines:
                topic, content = json.loads(line)
                if topic == "processes":
                    self._note_helpers(content)
                    continue
                if topic == "stopping":
                    self._deadline = time.monotonic() + GRACE_S
                self._ended_by_itself |= topic == "ended" and self._deadline == float("inf")
                hear(topic, content)

    def _note_helpers(self, pids: Sequence[int]) -> None:
        self._helpers = {helper for helper in self._helpers if helper.is_running()}
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                self._helpers.add(psutil.Process(pid))

    def _note_descendants(self, child: subprocess.Popen[bytes]) -> None:
        if child.poll() is None:
            with contextlib.suppress(psutil.Error):
                self._helpers.update(psutil.Process(child.pid).children(recursive=True))

    def _relay(self, child: subprocess.Popen[bytes], witness: "_Witness") -> None:
        while self._signals:
            number = self._signals.pop(0)
            self._note_descendants(child)
            if not witness.got(number):
                child.send_signal(number)

    def _clear_up(self, child: subprocess.Popen[bytes]) -> None:
        """A script that ran to its own end keeps what it chose to leave running."""
        self._note_descendants(child)
        child.kill()
        child.wait()
        if not self._ended_by_itself:
            # Python's resource tracker ignores SIGTERM, and ends once it has freed what the others left.
            for end, patience_s in ((psutil.Process.terminate, 2), (psutil.Process.kill, 2)):
                for helper in self._helpers:
                    with contextlib.suppress(psutil.Error):
                        end(helper)
                deadline = time.monotonic() + patience_s
                while any(map(_alive, self._helpers)) and time.monotonic() < deadline:
                    time.sleep(_POLL_S)

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        before = self.catch_signals()
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class _Witness:
    """An idle process in our group. If a signal ends it, the script has had that signal too.

    Passing Ctrl-C on regardless would interrupt the script a second time, perhaps while it saves.
    """

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._process = subprocess.Popen("ulimit -c 0; read line", shell=True, stdin=subprocess.PIPE)

    def got(self, number: int) -> bool:
        try:
            status = self._process.wait(_WITNESS_S)
        except subprocess.TimeoutExpired:
            return False
        self.close()
        self._start()
        return status in (-number, 128 + number)

    def close(self) -> None:
        self._process.communicate()
