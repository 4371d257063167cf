"""The parent's end of the rank relay, a helper process that sends rows to rank 0 through torchrun's store."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from typing import Any

from stepbench.base.child_processes import same_imports
from stepbench.study.script.process import RELAYED


class RankRelay:
    """Starts script/rank_relay.py, and exchanges [topic, content] messages with it as lines of JSON.

    The helper starts together with the script. After a failure torchrun leaves little time, so the helper
    must have imported torch by then.
    """

    def __init__(self) -> None:
        environment = os.environ | same_imports() | {"CUDA_VISIBLE_DEVICES": ""}
        # The helper inherits the signal mask, so it survives torchrun's signal to our group, but not SIGKILL.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "stepbench.script.rank_relay"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # torch's warnings would look like the script's
                env=environment,
            )
            self._inbox: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
            threading.Thread(target=self._listen, daemon=True).start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _listen(self) -> None:
        """Queue the helper's messages until it exits, and then the topic "broken"."""
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # what a sitecustomize or a library printed
                    topic, content = json.loads(line)
                    self._inbox.put((topic, content))
        self._inbox.put(("broken", f"its process ended with status {self._process.wait()}"))

    def send(self, topic: str, content: object = None) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # receive() reports why
            self._process.stdin.write(json.dumps([topic, content]).encode() + b"\n")
            self._process.stdin.flush()

    def receive(self, wait_s: float) -> tuple[str | None, Any]:
        """Return the next (topic, content), or (None, None) if none arrives within `wait_s`."""
        try:
            return self._inbox.get(timeout=wait_s)
        except queue.Empty:
            return None, None

    def close(self) -> None:
        assert self._process.stdin
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
