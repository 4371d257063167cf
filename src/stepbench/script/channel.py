"""The pipe from the script's process to the parent."""

import json
import os
import signal
import sys

from stepbench.spec.watch_protocol import Topic

_encode = json.JSONEncoder(check_circular=False).encode  # the check slows every step's report


class Channel:
    """Writes each message as a line of JSON. Nothing is buffered, so a crash loses no message."""

    def __init__(self, pipe: int) -> None:
        self._pipe: int | None = pipe
        os.set_inheritable(pipe, False)

    def send(self, topic: Topic, content: object = None) -> None:
        line = _encode([topic, content]).encode() + b"\n"
        try:
            while line and self._pipe is not None:
                line = line[os.write(self._pipe, line) :]
        except BrokenPipeError:  # stepbench was killed, and the script must not outlive it
            self.close()
            os.kill(os.getpid(), signal.SIGTERM)
        except OSError:  # the script closed a descriptor that was not its own
            self._pipe = None
            print("stepbench: the script closed the pipe, so later steps go unreported.", file=sys.stderr)

    def close(self) -> None:
        pipe, self._pipe = self._pipe, None
        if pipe is not None:
            os.close(pipe)
