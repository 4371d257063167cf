"""A copy-on-write view of the file system.

The functions of `os` are imported by name, and so stay the system's own after `redirect` has replaced them.
"""

import contextlib
import errno
import os
import stat
import threading
from collections.abc import Callable
from io import FileIO
from os import access, getcwd, link, listdir, lstat, mkdir, readlink, rename, rmdir, symlink, unlink, utime
from os import open as open_descriptor
from os.path import dirname, join

from stepbench.script.protection.changes import Changes, make_folders, mode_of

WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MAX_LINKS = 40
_CHUNK_BYTES = 2**24


class Overlay:
    """Maps the paths that a script uses to the paths that the system is given."""

    def __init__(self, folder: str, is_writable: Callable[[str], bool]) -> None:
        """`folder` holds the changes. Where `is_writable(path)`, the script changes the real file."""
        self._folder, self._changes, self._may_write = folder, Changes(folder), is_writable
        self._upper, self._located = self._changes.upper, self._changes.located
        self.may_hide = self._changes.may_hide

    def to_read(self, path: str, follow: bool = True) -> str:
        """Where to read this path. `follow` says whether a symbolic link at its end is followed."""
        if not path or _is_special(path) or (not self.may_hide(path) and access(path, os.F_OK)):
            return path
        return self._located(self.resolved(path, follow))

    def to_open(self, path: str, flags: int) -> str:
        """Where to open this path with these flags of `os.open`."""
        follow = not flags & (os.O_NOFOLLOW | os.O_EXCL)
        if not flags & WRITES or not path or _is_special(path):
            return self.to_read(path, follow)
        if self._is_writable(real := self.resolved(path, follow)):
            return real
        mode = mode_of(found := self._located(real))
        if mode and flags & os.O_CREAT and flags & os.O_EXCL:
            raise _error(errno.EEXIST, path)
        if stat.S_ISDIR(mode) and flags & (unnamed := getattr(os, "O_TMPFILE", -1)) == unnamed:
            return self._folder
        if mode and not stat.S_ISREG(mode):  # a device holds no data to lose, and a folder gives an error
            return found
        if not (mode or flags & os.O_CREAT):
            raise _error(errno.ENOENT, path)
        self._changes.note_name(path)  # it may be a link to the file
        upper = self._new(real, path)
        if mode and found == real:
            self._copy_up(real, with_contents=not flags & os.O_TRUNC)
        return upper

    def to_create(self, path: str) -> str:
        """Where to make a new folder or link."""
        if self._is_writable(real := self.resolved(path, follow=False)):
            return real
        if mode_of(self._located(real)):
            raise _error(errno.EEXIST, path)
        return self._new(real, path)

    def to_change_metadata(self, path: str, follow: bool) -> str | None:
        """Where to set this path's times or permissions. None for a lower file, which keeps its own."""
        real = self.resolved(path, follow)
        if not mode_of(found := self._located(real)):
            raise _error(errno.ENOENT, path)
        return found if found != real or self._is_writable(real) else None

    def entries(self, path: str) -> list[str] | None:
        """The names in a folder. None if the script has changed nothing in it."""
        if not path or _is_special(path):
            return None
        found = self._located(real := self.resolved(path))
        has_changes = mode_of(self._upper + real)
        if found == real and not has_changes:
            return None
        if not stat.S_ISDIR(mode := mode_of(found)):
            raise _error(errno.ENOTDIR if mode else errno.ENOENT, path)
        for name in (written := listdir(self._upper + real)):
            self._changes.note_name(name)  # native code may have made it, as SQLite makes its journal
        names = dict.fromkeys([*listdir(found), *written])
        return [name for name in names if not self.may_hide(name) or mode_of(self._located(join(real, name)))]

    def remove(self, path: str, is_folder: bool) -> None:
        """Do as `os.rmdir` or `os.unlink` does."""
        real, remove = self.resolved(path, follow=False), rmdir if is_folder else unlink
        if self._is_writable(real):
            remove(real)
            return
        if not (mode := mode_of(self._located(real))):
            raise _error(errno.ENOENT, path)
        if stat.S_ISDIR(mode) != is_folder:
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, path)
        if is_folder and self._names_in(real):
            raise _error(errno.ENOTEMPTY, path)
        if mode_of(real):
            self._changes.delete(real)
        if mode_of(self._upper + real):
            remove(self._upper + real)

    def move(self, source: str, target: str) -> None:
        """Do as `os.replace` does."""
        old, new = (self.resolved(path, follow=False) for path in (source, target))
        if self._is_writable(old) and self._is_writable(new) and not mode_of(self._upper + old):
            rename(old, new)
            return
        if not (mode := mode_of(found := self._located(old))):
            raise _error(errno.ENOENT, source)
        if old == new:
            return
        if new.startswith(join(old, "")):
            raise _error(errno.EINVAL, source)
        replaced = mode_of(self._located(new))
        if stat.S_ISDIR(mode) or stat.S_ISDIR(replaced) or stat.S_ISLNK(replaced):
            with contextlib.suppress(FileNotFoundError):
                self.remove(new, stat.S_ISDIR(mode))
        if stat.S_ISDIR(mode):
            mkdir(self.to_create(new))
            for name in self._names_in(old):
                self.move(join(old, name), join(new, name))
            self.remove(old, is_folder=True)
            return
        place = new if self._is_writable(new) else self._new(new, target)
        if not ((found != old or self._is_writable(old)) and _renamed(found, place)):
            rename(self._copy(found, beside=new if place == new else join(self._folder, "copy")), place)
        if mode_of(self._located(old)):
            self.remove(old, is_folder=False)

    def link(self, source: str, target: str) -> None:
        """Do as `os.link` does. A lower file is copied, since a write through the link would reach it."""
        found, place = self._located(old := self.resolved(source, follow=False)), self.to_create(target)
        if found != old or self._is_writable(old):
            link(found, place, follow_symlinks=False)
        else:
            rename(self._copy(found, beside=place), place)

    def working_folder(self) -> str:
        return self._as_given(getcwd())

    def resolved(self, path: str, follow: bool = True) -> str:
        """The absolute path without symbolic links, as the script sees them."""
        if not path:
            raise _error(errno.ENOENT, path)
        path = self._as_given(path) if path.startswith("/") else join(self.working_folder(), path)
        done, links, waiting = "/", 0, _parts(path)
        while waiting:
            part = waiting.pop()
            place = dirname(done) if part == ".." else join(done, part)
            if (waiting or follow) and stat.S_ISLNK(mode_of(found := self._located(place))):
                if (links := links + 1) > _MAX_LINKS:
                    raise _error(errno.ELOOP, path)
                waiting += _parts(target := self._as_given(readlink(found)))
                place = "/" if target.startswith("/") else done
            done = place
        return done

    def _as_given(self, path: str) -> str:
        return path.removeprefix(self._upper) if path.startswith(self._upper + "/") else path

    def _is_writable(self, real: str) -> bool:
        """Whether to change the real path. Its folder is made, if so far only the view has it."""
        if not self._may_write(real) or self._located(real) != real:
            return False
        if stat.S_ISDIR(mode_of(self._upper + dirname(real))):
            make_folders(dirname(real))
        return True

    def _names_in(self, real: str) -> list[str]:
        found = self.entries(real)
        return listdir(real) if found is None else found

    def _new(self, real: str, path: str) -> str:
        """Prepare the upper twin of a path, whose folder must exist."""
        if not stat.S_ISDIR(mode := mode_of(self._located(dirname(real)))):
            raise _error(errno.ENOTDIR if mode else errno.ENOENT, path)
        return self._changes.to_write(real)

    def _copy_up(self, real: str, with_contents: bool) -> None:
        """The twin appears whole, and only once, even if all loader workers open the file together."""
        copy = self._copy(real, join(self._folder, "copy"), with_contents)
        with contextlib.suppress(FileExistsError):
            link(copy, self._upper + real)
        unlink(copy)

    @staticmethod
    def _copy(source: str, beside: str, with_contents: bool = True) -> str:
        """Copy a file or a symbolic link under a temporary name, and return that."""
        copy, status = join(dirname(beside), f".copy-{os.getpid()}-{threading.get_ident()}"), lstat(source)
        if stat.S_ISLNK(status.st_mode):
            symlink(readlink(source), copy)
            return copy
        permissions = stat.S_IMODE(status.st_mode) | stat.S_IWUSR
        writer = open_descriptor(copy, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, permissions)
        with FileIO(writer, "w") as new, FileIO(source) as old:
            while with_contents and (chunk := old.read(_CHUNK_BYTES)):
                while chunk:
                    chunk = chunk[new.write(chunk) :]
        utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))  # checkpoints are rotated by age
        return copy


def _renamed(source: str, target: str) -> bool:
    """Rename, which keeps an open descriptor valid. False if the two are on different file systems."""
    try:
        rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        return False
    return True


def _parts(path: str) -> list[str]:
    return [part for part in reversed(path.split("/")) if part not in ("", ".")]


def _is_special(path: str) -> bool:
    """Whether the path is a device, or a view of the kernel. /dev/shm holds ordinary files."""
    return path.startswith(("/dev/", "/proc/", "/sys/")) and not path.startswith("/dev/shm")


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
