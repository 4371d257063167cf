"""The pipe to the parent. Nothing is buffered, so what was sent outlives any end of this process."""

import json
import os
import signal
import sys

from stepbench.core.watch_protocol import Topic


class Channel:
    def __init__(self, pipe: int) -> None:
        self._pipe: int | None = pipe
        os.set_inheritable(pipe, False)

    def send(self, topic: Topic, content: object = None) -> None:
        line = json.dumps([topic, content]).encode() + b"\n"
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
