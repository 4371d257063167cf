"""Installing the protection in this process."""

import ctypes
import json
import os

from stepbench.base import landlock
from stepbench.script.protection.caches import WritablePaths
from stepbench.script.protection.hub import drop_uploads
from stepbench.script.protection.native import redirect_native
from stepbench.script.protection.overlay import Overlay
from stepbench.script.protection.programs import protect_subprocesses, provide_commands
from stepbench.script.protection.redirect import redirect
from stepbench.script.protection.trackers import silence_trackers
from stepbench.spec.watch_protocol import PROTECTION, Protection


def protect() -> None:
    """Follow the `Protection` in the environment. If this raises, the script must not run."""
    protection = Protection(*json.loads(os.environ[PROTECTION]))
    if protection.guard == "landlock":
        landlock.allow_writes_only_below(protection.unguarded())
    elif protection.guard == "preload" and not hasattr(ctypes.CDLL(None), "stepbench_write_guard"):
        raise OSError("the write guard was not loaded. Set TMPDIR to a folder that allows programs to run.")
    os.environ[PROTECTION] = json.dumps(protection._replace(guard="off"))  # subprocesses inherit the guard
    is_writable = WritablePaths(protection)
    overlay = Overlay(protection.changes, is_writable)
    provide_commands(os.path.join(protection.changes, "bin"))
    redirect(overlay)
    redirect_native(overlay)
    drop_uploads()
    silence_trackers()
    protect_subprocesses(overlay, is_writable)
