"""Python imports this before the script, which therefore runs exactly as under `python train.py`."""

import importlib.util
import sys
from pathlib import Path


def _start_watching() -> None:
    folder = Path(__file__).parent
    sys.path.remove(str(folder))
    sys.path.append(str(folder.parents[2]))  # the parent may have found stepbench in its working folder
    try:
        from stepbench.watcher.process import start
    finally:
        sys.path.pop()
    start()


def _run_the_one_this_hides() -> None:
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _start_watching()
    _run_the_one_this_hides()
