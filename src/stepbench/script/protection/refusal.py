"""Making a write fail if it gets past the overlay, as one from native code or another program does.

Linux's Landlock does that for the process and all that it starts, with no privileges. Without Landlock, an
audit hook does it for Python's own file operations only.
"""

import ctypes
import errno
import os
import struct
import sys
from collections.abc import Sequence
from typing import Any

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # system calls, the same on every architecture
_ASK_VERSION, _PATH_BENEATH, _SET_NO_NEW_PRIVS = 1, 1, 38
# The rights to write, remove, make and move files (linux/landlock.h). Version 3 adds truncating.
_RIGHTS = {2: 0b11_1111_1111_0010, 3: 0b111_1111_1111_0010}
_SYSTEM_FOLDERS = ("/dev", "/proc")  # the GPU's driver and shared memory need them
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CHANGED_PATHS = {"os.remove": 1, "os.rmdir": 1, "os.mkdir": 1, "os.truncate": 1, "os.rename": 2}


def refuse_writes_outside(folders: Sequence[str]) -> bool:
    """Returns whether that holds for native code and other programs too."""
    folders = [*folders, *_SYSTEM_FOLDERS]
    if sys.platform == "linux" and _restrict(folders):
        return True
    allowed = tuple(f"{folder.rstrip('/')}/" for folder in folders)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        # With an opener, `open` announces the script's path before the overlay has mapped it. It has a mode.
        is_write = event == "open" and arguments[1] is None and arguments[2] & _WRITES
        for path in arguments[: 1 if is_write else _CHANGED_PATHS.get(event, 0)]:
            if not isinstance(path, int) and not f"{os.path.abspath(os.fsdecode(path))}/".startswith(allowed):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)

    sys.addaudithook(audit)
    return False


def _restrict(folders: Sequence[str]) -> bool:
    """Apply Landlock. False if the kernel or the container does not offer it."""
    libc = ctypes.CDLL(None)

    def call(number: int, *arguments: int | bytes) -> int:
        return int(libc.syscall(number, *(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))

    # Version 1 forbids every move between folders, even within those that are allowed.
    if (version := call(_CREATE_RULESET, 0, 0, _ASK_VERSION)) < 2:
        return False
    rights = _RIGHTS[min(version, max(_RIGHTS))]
    if (ruleset := call(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0)) < 0:
        return False
    for folder in filter(os.path.isdir, folders):
        descriptor = os.open(folder, os.O_PATH)
        call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    libc.prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_long, (1, 0, 0, 0)))
    is_applied = call(_RESTRICT_SELF, ruleset, 0) == 0
    os.close(ruleset)
    return is_applied
