"""The record of what a script has written and deleted. It is a folder, so all its processes share it.

    upper/PATH      what the script has written at PATH, which hides the user's own, *lower*, file
    deleted/HASH    a lower file or folder that the script has deleted, by the hash of its path
    names           a Bloom filter of the last names of those paths, in shared memory

The filter is what keeps data loading fast: reading a file of any other name takes no extra system call.
"""

import contextlib
import hashlib
import mmap
import os
import stat
from os import close, ftruncate, lstat, mkdir
from os import open as open_descriptor
from os.path import dirname, join
from zlib import crc32

from stepbench.spec.watch_protocol import WRITTEN_FOLDER

_SLOTS = 2**20  # one more byte says that a link to a folder may have changed, and so any path


class Changes:
    def __init__(self, folder: str) -> None:
        self.upper, self._deleted = join(folder, WRITTEN_FOLDER), join(folder, "deleted")
        make_folders(self.upper)
        make_folders(self._deleted)
        descriptor = open_descriptor(join(folder, "names"), os.O_CREAT | os.O_RDWR, 0o600)
        ftruncate(descriptor, _SLOTS + 1)
        self._names = mmap.mmap(descriptor, _SLOTS + 1)
        close(descriptor)

    def may_hide(self, path: str) -> bool:
        """False if whatever the system finds at this path is also what the script should see."""
        name, names = path.rpartition("/")[2], self._names
        return bool(names[_slot(name)] or names[_SLOTS] or name in ("", ".", ".."))

    def located(self, real: str) -> str:
        """Where a path without symbolic links is. For one that was deleted, that is a missing path."""
        if not self.may_hide(real):
            return real
        mode = mode_of(upper := self.upper + real)
        is_hidden = mode and not (stat.S_ISDIR(mode) and mode_of(real))  # folders are merged
        return upper if is_hidden or self.is_deleted(real) else real

    def is_deleted(self, real: str) -> bool:
        if mode_of(self._deletion_of(real)):
            return True
        return bool(self._names[_SLOTS]) and real != "/" and self.is_deleted(dirname(real))

    def note_name(self, path: str) -> None:
        self._names[_slot(path.rpartition("/")[2])] = 1

    def to_write(self, real: str) -> str:
        """Prepare the upper twin of a path, and return it."""
        make_folders(self.upper + dirname(real))
        self.note_name(real)
        return self.upper + real

    def delete(self, real: str) -> None:
        """Hide a lower path."""
        self.to_write(real)  # a listing of its folder then looks for changes
        close(open_descriptor(self._deletion_of(real), os.O_CREAT | os.O_WRONLY, 0o600))
        if stat.S_ISLNK(mode_of(real)) and not stat.S_ISREG(mode_of(real + "/") or stat.S_IFREG):
            self._names[_SLOTS] = 1

    def _deletion_of(self, real: str) -> str:
        return join(self._deleted, hashlib.sha256(os.fsencode(real)).hexdigest())


def _slot(name: str) -> int:
    return crc32(name.encode("utf-8", "surrogatepass")) % _SLOTS


def mode_of(path: str) -> int:
    """The type and permissions of what is really at the path, or 0 if nothing is."""
    try:
        return lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def make_folders(path: str) -> None:
    if not mode_of(path := path.rstrip("/") or "/"):
        make_folders(dirname(path))
        with contextlib.suppress(FileExistsError):  # another of the script's processes has just made it
            mkdir(path)
