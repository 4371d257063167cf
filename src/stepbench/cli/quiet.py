"""Keeping the parent off the CPU."""

import importlib
import os

_THREADS = "OPENBLAS_NUM_THREADS"


def import_numerics_without_threads() -> None:
    """NumPy and SciPy each start a spinning thread per core. Workers keep the user's own setting."""
    theirs = os.environ.get(_THREADS)
    os.environ[_THREADS] = "1"
    try:
        importlib.import_module("scipy.special")
    finally:
        if theirs is None:
            del os.environ[_THREADS]
        else:
            os.environ[_THREADS] = theirs
