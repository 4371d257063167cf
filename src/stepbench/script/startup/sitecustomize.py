"""Start our hooks. Python imports this before the script, which then runs as under `python train.py`."""

import importlib.util
import os
import sys
from pathlib import Path


def _start() -> None:
    folder = Path(__file__).parent
    sys.path.remove(str(folder))
    sys.path.append(str(folder.parents[2]))  # the parent may have found stepbench in its working folder
    try:
        from stepbench.script.process import start
    except Exception as error:  # Python would only print it, and then run the script with no protection
        if {"STEPBENCH_PROTECT", "STEPBENCH_WATCH"} <= os.environ.keys():
            print(f"stepbench could not start in the script's process: {error!r}", file=sys.stderr)
            os._exit(1)
        raise
    finally:
        sys.path.pop()
    start()


def _import_shadowed_sitecustomize() -> None:
    """Import the environment's own sitecustomize, which this file shadows, if there is one."""
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _start()
    _import_shadowed_sitecustomize()
