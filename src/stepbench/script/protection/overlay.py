"""A copy-on-write view of the file system. No method changes anything outside the scratch folder.

The *lower* file is the user's own. Its *upper* twin, at the same path below the scratch folder, hides it. All
state is in that folder, so the script's other processes see the same view:

    upper/PATH      what the script has written
    deleted/HASH    a lower file or folder that the script has deleted, by the hash of its path
    names/NAME      some changed path ends in NAME. A read of any other name costs only one more system call
"""

import errno
import hashlib
import os
import stat
from collections.abc import Iterable
from io import FileIO
from os import access, close, getcwd, listdir, lstat, mkdir, readlink, rename, rmdir, symlink, unlink
from os import open as open_descriptor
from os.path import basename, dirname, join

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MAX_LINKS = 40
_INDIRECT = "\x01"  # among the names once a path may lead through the upper folder without ending there


class Overlay:
    """Maps the paths that a script uses to the paths that the system is given."""

    def __init__(self, scratch: str, writable: Iterable[str]) -> None:
        """Below the `writable` folders, the script changes the real files."""
        self._upper, self._deleted, self._names = (
            join(scratch, part) for part in ("upper", "deleted", "names")
        )
        for folder in (self._upper, self._deleted, self._names):
            _make_folders(folder)
        self._writable = tuple(join(folder, "") for folder in writable)

    def to_read(self, path: str, follow: bool = True) -> str:
        """Where to read this path. `follow` says whether a symbolic link at its end is followed."""
        name = basename(path)
        if name and ".." not in path and not (self._is_marked(name) or self._is_marked(_INDIRECT)):
            return path
        return self._located(self.resolved(path, follow)) if path and not _is_special(path) else path

    def to_open(self, path: str, flags: int) -> str:
        """Where to open this path with these flags of `os.open`."""
        follow = not flags & (os.O_NOFOLLOW | os.O_EXCL)
        if not flags & _WRITES:
            return self.to_read(path, follow)
        if not path or _is_special(path):
            return path
        if self._is_writable(real := self.resolved(path, follow)):
            return real
        mode = _mode(self._located(real))
        if mode and flags & os.O_CREAT and flags & os.O_EXCL:
            raise _error(errno.EEXIST, path)
        if mode and not stat.S_ISREG(mode):  # a pipe holds no data to lose, and a folder gives its own error
            return self._located(real)
        if not (mode or flags & os.O_CREAT):
            raise _error(errno.ENOENT, path)
        return self._copied_up(real, with_contents=not flags & os.O_TRUNC) if mode else self._new(real, path)

    def to_create(self, path: str) -> str:
        """Where to make a new folder or link."""
        if self._is_writable(real := self.resolved(path, follow=False)):
            return real
        if _mode(self._located(real)):
            raise _error(errno.EEXIST, path)
        return self._new(real, path)

    def to_change_metadata(self, path: str, follow: bool) -> str | None:
        """Where to set this path's times or permissions. None for a lower file, which keeps its own."""
        real = self.resolved(path, follow)
        if not _mode(found := self._located(real)):
            raise _error(errno.ENOENT, path)
        return found if found != real or self._is_writable(real) else None

    def note_indirection(self) -> None:
        """Call it for a new symbolic link, or a new working folder. Any path may then lead anywhere."""
        self._mark(_INDIRECT)

    def entries(self, path: str) -> dict[str, str] | None:
        """For each name in a folder, where it is. None if the script has changed nothing in it."""
        real = self.resolved(path)
        if _is_special(path) or not (_mode(upper := self._upper + real) or self._is_deleted(real)):
            return None if not self._is_marked(_INDIRECT) or _is_special(path) else self._listed(real, real)
        return self._listed(real, upper if self._is_deleted(real) or not _mode(real) else real, upper)

    def _listed(self, real: str, *folders: str) -> dict[str, str]:
        names = dict.fromkeys(name for folder in folders for name in listdir(folder))
        found = {name: self._located(join(real, name)) for name in names}
        return {name: place for name, place in found.items() if _mode(place)}

    def remove(self, path: str, is_folder: bool) -> None:
        """Do as `os.rmdir` or `os.unlink` does."""
        real, remove = self.resolved(path, follow=False), rmdir if is_folder else unlink
        if self._is_writable(real):
            remove(real)
            return
        if not (mode := _mode(self._located(real))):
            raise _error(errno.ENOENT, path)
        if stat.S_ISDIR(mode) != is_folder:
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, path)
        if is_folder and self._names_in(real):
            raise _error(errno.ENOTEMPTY, path)
        if _mode(real):
            self._mark(basename(real))
            _make_folders(self._upper + dirname(real))  # so that `entries` sees a change
            _touch(self._deletion_of(real))
        if _mode(self._upper + real):
            remove(self._upper + real)

    def move(self, source: str, target: str) -> None:
        """Do as `os.replace` does."""
        old, new = (self.resolved(path, follow=False) for path in (source, target))
        if self._is_writable(old) and self._is_writable(new):
            rename(old, new)
            return
        if not (mode := _mode(self._located(old))):
            raise _error(errno.ENOENT, source)
        if old == new:
            return
        if new.startswith(join(old, "")):
            raise _error(errno.EINVAL, source)
        if _mode(self._located(new)):
            self.remove(new, stat.S_ISDIR(mode))
        if stat.S_ISDIR(mode):
            mkdir(self.to_create(new))
            for name in self._names_in(old):
                self.move(join(old, name), join(new, name))
        elif self._located(old) != old and not (self._is_writable(new) or _mode(old)):
            rename(self._located(old), self.to_create(new))  # an open descriptor of it stays valid
            return
        else:
            self.copy(old, new)
        self.remove(old, stat.S_ISDIR(mode))

    def copy(self, source: str, target: str) -> None:
        """Copy a file or a symbolic link to a path that does not exist."""
        _copy(self._located(self.resolved(source, follow=False)), self.to_create(target))

    def working_folder(self) -> str:
        return self._as_given(getcwd())

    def resolved(self, path: str, follow: bool = True) -> str:
        """The absolute path without symbolic links, as the script sees them."""
        path = self._as_given(path) if path.startswith("/") else join(self.working_folder(), path)
        done, links, waiting = "/", 0, [part for part in reversed(path.split("/")) if part not in ("", ".")]
        while waiting:
            part = waiting.pop()
            place = dirname(done) if part == ".." else join(done, part)
            if (waiting or follow) and stat.S_ISLNK(_mode(found := self._located(place))):
                if (links := links + 1) > _MAX_LINKS:
                    raise _error(errno.ELOOP, path)
                target = readlink(found)
                waiting += [part for part in reversed(target.split("/")) if part not in ("", ".")]
                place = "/" if target.startswith("/") else done
            done = place
        return done

    def _as_given(self, path: str) -> str:
        return path.removeprefix(self._upper) if path.startswith(join(self._upper, "")) else path

    def _located(self, real: str) -> str:
        """Where a resolved path is. For one that was deleted, that is a path which does not exist."""
        if not self._is_marked(basename(real)):
            return real
        mode = _mode(upper := self._upper + real)
        is_hidden = mode and not (stat.S_ISDIR(mode) and _mode(real))  # folders are merged
        return upper if is_hidden or self._is_deleted(real) else real

    def _names_in(self, real: str) -> list[str]:
        found = self.entries(real)
        return listdir(real) if found is None else list(found)

    def _new(self, real: str, path: str) -> str:
        """Prepare the upper twin of a path, whose folder must exist."""
        if not stat.S_ISDIR(mode := _mode(self._located(dirname(real)))):
            raise _error(errno.ENOTDIR if mode else errno.ENOENT, path)
        _make_folders(self._upper + dirname(real))
        self._mark(basename(real))
        return self._upper + real

    def _copied_up(self, real: str, with_contents: bool) -> str:
        if self._located(real) == real:
            upper = self._new(real, real)
            _copy(real, upper) if with_contents else _touch(upper)
        return self._upper + real

    def _is_writable(self, real: str) -> bool:
        return join(real, "").startswith(self._writable)

    def _is_marked(self, name: str) -> bool:
        return access(join(self._names, name), os.F_OK)

    def _mark(self, name: str) -> None:
        _touch(join(self._names, name))

    def _is_deleted(self, real: str) -> bool:
        return access(self._deletion_of(real), os.F_OK)

    def _deletion_of(self, real: str) -> str:
        return join(self._deleted, hashlib.sha256(os.fsencode(real)).hexdigest())


def _is_special(path: str) -> bool:
    """Whether the path is a device, or a view of the kernel. /dev/shm holds ordinary files."""
    return path.startswith(("/dev/", "/proc/", "/sys/")) and not path.startswith("/dev/shm/")


def _mode(path: str) -> int:
    """The path's type and permissions, or 0 if it does not exist."""
    try:
        return lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def _touch(path: str) -> None:
    close(open_descriptor(path, os.O_CREAT | os.O_WRONLY, 0o666))


def _make_folders(path: str) -> None:
    if not _mode(path := path.rstrip("/")):
        _make_folders(dirname(path))
        try:
            mkdir(path)
        except FileExistsError:  # another of the script's processes has just made it
            return


def _copy(source: str, target: str) -> None:
    if stat.S_ISLNK(mode := _mode(source)):
        symlink(readlink(source), target)
        return
    reader = open_descriptor(source, os.O_RDONLY)
    writer = open_descriptor(target, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, stat.S_IMODE(mode) | stat.S_IWUSR)
    with FileIO(reader) as old, FileIO(writer, "w") as new:
        while chunk := old.read(2**24):
            new.write(chunk)
