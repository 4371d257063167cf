"""Ending the script after --steps."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import psutil

from stepbench.spec.watch_protocol import Topic


class StepsDone(SystemExit):
    """Ends the script.

    As a SystemExit it passes `except Exception`, runs `finally`, and prints no traceback.
    """


def descendants() -> list[int]:
    return [process.pid for process in psutil.Process().children(recursive=True)]


def stop(send: Callable[[Topic, Any], None]) -> NoReturn:
    """Tell the parent that the steps are done, and end the script."""
    send("processes", descendants())
    send("stopping", None)
    raise StepsDone(0)


def exit_now() -> NoReturn:
    """Run the exit handlers and end the process, for a script that caught StepsDone and kept training."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # replaced, or closed
            stream.flush()  # type: ignore[union-attr]
    os._exit(0)
