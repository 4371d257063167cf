"""What the Python processes that stepbench starts have in common."""

import os
import sys


def same_imports() -> dict[str, str]:
    """The environment with which a child imports what this process would."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
