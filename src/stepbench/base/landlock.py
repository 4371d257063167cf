"""Linux's Landlock, with which a process gives up the right to write, for itself and all that it starts."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # system calls, the same on every architecture
_ASK_VERSION, _PATH_BENEATH, _SET_NO_NEW_PRIVS = 1, 1, 38
# The rights to write, remove, make and move files (linux/landlock.h), by version. The third adds truncating.
# The first forbids every move between folders, even within those that are allowed, and so is of no use.
_RIGHTS = {2: 0b11_1111_1111_0010, 3: 0b111_1111_1111_0010}


def is_available() -> bool:
    """Whether the kernel, and the container if there is one, offers it."""
    return sys.platform == "linux" and _call(_CREATE_RULESET, 0, 0, _ASK_VERSION) >= min(_RIGHTS)


def allow_writes_only_below(folders: Iterable[str]) -> None:
    """Call it before any thread has started, since it binds only this one and those to come."""
    rights = _RIGHTS[min(_checked(_call(_CREATE_RULESET, 0, 0, _ASK_VERSION)), max(_RIGHTS))]
    ruleset = _checked(_call(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0))
    for folder in filter(os.path.isdir, folders):
        descriptor = os.open(folder, os.O_PATH)
        _checked(_call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0))
        os.close(descriptor)
    ctypes.CDLL(None).prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_long, (1, 0, 0, 0)))
    _checked(_call(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _call(number: int, *arguments: int | bytes) -> int:
    converted = (ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)
    return int(ctypes.CDLL(None, use_errno=True).syscall(number, *converted))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
