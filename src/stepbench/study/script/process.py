"""Running a watched script: start it, read its messages, forward signals to it, and clean up after it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil

from stepbench.spec.watch_protocol import ORDERS, Orders

_STARTUP = Path(__file__).absolute().parents[2] / "script" / "startup"
RELAYED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_POLL_S = 0.04  # poll instead of blocking, so that the script's writes do not wake this process
_SENTINEL_WAIT_S = 0.25
GRACE_S = 30  # for the script's own clean-up after --steps


def with_startup(orders: dict[str, str]) -> dict[str, str]:
    """The environment in which Python runs `script/startup` before a script, with these variables added."""
    folders = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
    return os.environ | orders | {"PYTHONPATH": os.pathsep.join(folders)}


class Script:
    """The user's script as a subprocess, with stepbench's hooks loaded and a pipe for their messages."""

    def __init__(
        self, command: Sequence[str], steps: int | None, warmup: int | None, is_rank: bool, **orders: Any
    ) -> None:
        """`orders` are the other fields of `Orders`."""
        self._command = command
        self._orders = Orders(-1, steps, warmup, os.environ.get("PYTHONPATH"), is_rank, **orders)
        self._signals: list[int] = []
        self._descendants: set[psutil.Process] = set()  # the script's known subprocesses
        self._unread = b""
        self._deadline = float("inf")
        self._ended_by_itself = False
        self.overstayed = False  # it was killed because it ran past the grace period
        self.told_to_end: float | None = None  # when the first terminating signal came

    def catch_signals(self) -> dict[signal.Signals, Any]:
        """Install handlers that queue signals for the script, and return the handlers that they replace."""
        return {
            number: signal.signal(number, self._on_signal)
            for number in RELAYED
            if signal.getsignal(number) != signal.SIG_IGN  # as under nohup
        }

    def _on_signal(self, number: int, _: object) -> None:
        self._signals.append(number)
        if self.told_to_end is None and number not in (signal.SIGUSR1, signal.SIGUSR2):
            self.told_to_end = time.monotonic()

    def run(self, on_message: Callable[[str, Any], None], on_poll: Callable[[], None]) -> int:
        """Run the script to its end, and return its exit status, or minus the signal that killed it.

        `on_message(topic, content)` is called for each message, and `on_poll()` after each poll.
        """
        with contextlib.ExitStack() as on_exit:
            for number, handler in self.catch_signals().items():
                on_exit.callback(signal.signal, number, handler)
            sentinel = on_exit.enter_context(contextlib.closing(_SignalSentinel()))
            reader, child = self._start()
            on_exit.callback(os.close, reader)
            on_exit.callback(self._clean_up, child)
            while child.poll() is None:
                time.sleep(_POLL_S)
                self._read(reader, on_message)
                self._forward_signals(child, sentinel)
                on_poll()
                if time.monotonic() > self._deadline:
                    self.overstayed = True
                    break
            self._read(reader, on_message)
        return child.returncode

    def _start(self) -> tuple[int, subprocess.Popen[bytes]]:
        """Start the script, and return the read end of its message pipe and its process."""
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        environment = with_startup({ORDERS: json.dumps(self._orders._replace(pipe=writer))})
        os.set_inheritable(writer, True)
        try:
            return reader, self._launch(environment, writer)
        finally:
            os.close(writer)

    def _launch(self, environment: dict[str, str], pipe: int) -> subprocess.Popen[bytes]:
        # Descriptors stay open, since an argument may name one, as the shell's <(...) does.
        return subprocess.Popen([sys.executable, *self._command], env=environment, close_fds=False)

    def _read(self, reader: int, on_message: Callable[[str, Any], None]) -> None:
        """Handle the complete messages in the pipe, without blocking. Each is one line of JSON."""
        with contextlib.suppress(BlockingIOError):
            *lines, self._unread = (self._unread + os.read(reader, 2**20)).split(b"\n")
            for line in lines:
                topic, content = json.loads(line)
                if topic == "processes":
                    self._track_pids(content)
                    continue
                if topic == "stopping":
                    self._deadline = time.monotonic() + GRACE_S
                self._ended_by_itself |= topic == "ended" and self._deadline == float("inf")
                on_message(topic, content)

    def _track_pids(self, pids: Sequence[int]) -> None:
        self._descendants = {process for process in self._descendants if process.is_running()}
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                self._descendants.add(psutil.Process(pid))

    def _track_descendants(self, child: subprocess.Popen[bytes]) -> None:
        if child.poll() is None:
            with contextlib.suppress(psutil.Error):
                self._descendants.update(psutil.Process(child.pid).children(recursive=True))

    def _forward_signals(self, child: subprocess.Popen[bytes], sentinel: "_SignalSentinel") -> None:
        """Send each queued signal to the script, unless it already got it as part of our process group."""
        while self._signals:
            number = self._signals.pop(0)
            self._track_descendants(child)
            if not sentinel.got(number):
                child.send_signal(number)

    def _clean_up(self, child: subprocess.Popen[bytes]) -> None:
        """Kill the script and its subprocesses. If it ended by itself, its subprocesses are left running."""
        self._track_descendants(child)
        child.kill()
        child.wait()
        if not self._ended_by_itself:
            # Python's resource tracker ignores SIGTERM, and ends once it has freed what the others left.
            for end, wait_s in ((psutil.Process.terminate, 2), (psutil.Process.kill, 2)):
                for process in self._descendants:
                    with contextlib.suppress(psutil.Error):
                        end(process)
                deadline = time.monotonic() + wait_s
                while any(map(_alive, self._descendants)) and time.monotonic() < deadline:
                    time.sleep(_POLL_S)


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class _SignalSentinel:
    """An idle process in our process group, which shows whether a signal went to the whole group.

    If a signal kills it, the script has received that signal too. Forwarding Ctrl-C regardless would
    interrupt the script a second time, perhaps while it saves.
    """

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._process = subprocess.Popen("ulimit -c 0; read line", shell=True, stdin=subprocess.PIPE)

    def got(self, number: int) -> bool:
        """Whether the signal killed the sentinel too. A dead sentinel is replaced."""
        try:
            status = self._process.wait(_SENTINEL_WAIT_S)
        except subprocess.TimeoutExpired:
            return False
        self.close()
        self._start()
        return status in (-number, 128 + number)

    def close(self) -> None:
        self._process.communicate()
