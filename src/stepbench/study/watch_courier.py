"""The parent's end of watcher/courier.py."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from typing import Any

from stepbench.core.children import same_imports
from stepbench.study.script import RELAYED


class Courier:
    """It starts with the script, so that torch is imported by the time that torchrun is in a hurry."""

    def __init__(self) -> None:
        environment = os.environ | same_imports() | {"CUDA_VISIBLE_DEVICES": ""}
        # It inherits the mask. So it outlives the signal with which torchrun ends our group, but not SIGKILL.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "stepbench.watcher.courier"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # torch's warnings would pass for the script's
                env=environment,
            )
            self._heard: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
            threading.Thread(target=self._listen, daemon=True).start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # what a sitecustomize or a library printed
                    topic, content = json.loads(line)
                    self._heard.put((topic, content))
        self._heard.put(("broken", f"its process ended with status {self._process.wait()}"))

    def say(self, topic: str, content: object = None) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # hear() tells why
            self._process.stdin.write(json.dumps([topic, content]).encode() + b"\n")
            self._process.stdin.flush()

    def hear(self, wait_s: float) -> tuple[str | None, Any]:
        try:
            return self._heard.get(timeout=wait_s)
        except queue.Empty:
            return None, None

    def close(self) -> None:
        assert self._process.stdin
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
