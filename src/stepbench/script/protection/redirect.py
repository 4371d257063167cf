"""Sending `open` and the file functions of `os` through an `Overlay`."""

import contextlib
import fcntl
import functools
import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from os import readlink
from typing import Any

from stepbench.script.protection.overlay import WRITES, Overlay

_MISSING = (FileNotFoundError, NotADirectoryError)
_READ_MODES = ("r", "rb", "rt")


def redirect(overlay: Overlay) -> None:
    files = _FileFunctions(overlay)
    calls: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(("stat", "access", "listxattr", "getxattr", "statvfs"), files.read),
        **dict.fromkeys(("lstat", "readlink"), files.read_link),
        **dict.fromkeys(("chmod", "chown", "utime", "setxattr", "removexattr"), files.change_metadata),
        **dict.fromkeys(("mkdir", "mkfifo"), files.create),
        **dict.fromkeys(("remove", "unlink", "rmdir"), files.remove),
        **dict.fromkeys(("rename", "replace"), files.move),
        **{name: getattr(files, name) for name in ("open", "symlink", "link", "truncate")},
        **{name: getattr(files, name) for name in ("listdir", "scandir", "chdir", "getcwd")},
    }
    wrapped = [_Wrapped(getattr(os, name), call) for name, call in calls.items() if hasattr(os, name)]
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        supported.update([function for function in wrapped if function.original in supported])
    _replace_everywhere([*wrapped, _Wrapped(io.open, files.builtin_open)])


class _Wrapped:
    """Calls `call(original, ...)`. Like a builtin, it does not become a method when a class holds it."""

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self.original, self._call = original, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.original, *args, **kwargs)

    def __reduce__(self) -> str:
        return str(self.original.__name__)


def _replace_everywhere(functions: list[_Wrapped]) -> None:
    """Replace the originals in every loaded module and its classes, the import system's `posix` included."""
    by_id = {id(function.original): function for function in functions}
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{__package__}."):
            continue
        names = getattr(module, "__dict__", {})
        classes = [value for value in names.values() if type(value) is type and value.__module__ == name]
        for owner in (module, *classes):
            for key, value in list(getattr(owner, "__dict__", {}).items()):
                if function := by_id.get(id(value.__func__ if type(value) is staticmethod else value)):
                    setattr(owner, key, function)


def _text(path: Any, dir_fd: int | None = None) -> str:
    """A path or an open folder as a string."""
    if not isinstance(path, int):
        return os.fsdecode(path) if dir_fd is None else os.path.join(_text(dir_fd), os.fsdecode(path))
    if request := getattr(fcntl, "F_GETPATH", None):  # macOS
        return os.fsdecode(fcntl.fcntl(path, request, bytes(1024)).rstrip(b"\0"))
    return readlink(f"/proc/self/fd/{path}")


class _FileFunctions:
    """Stands in for the functions of `os`. Each method gets the original function first."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def builtin_open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """The file goes through the patched `os.open`, which an opener of the script's own calls too."""
        if isinstance(file, int) or len(args) > 5 or kwargs.get("opener"):
            return original(file, mode, *args, **kwargs)
        if mode in _READ_MODES and not self._overlay.may_hide(os.fsdecode(file)):
            try:
                return original(file, mode, *args, **kwargs)
            except _MISSING:  # the path may lead through a link or a folder that the script has made
                pass
        kwargs["opener"] = lambda path, flags: os.open(path, flags, 0o666)
        return original(file, mode, *args, **kwargs)

    def open(
        self, original: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> Any:
        if not flags & WRITES:
            return self._read(not flags & os.O_NOFOLLOW, original, path, flags, dir_fd=dir_fd)
        return original(self._overlay.to_open(_text(path, dir_fd), flags), flags, mode)

    def read(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return self._read(kwargs.get("follow_symlinks", True), original, path, *args, **kwargs)

    def read_link(self, original: Any, path: Any, **kwargs: Any) -> Any:
        return self._read(False, original, path, **kwargs)

    def _read(self, follow: bool, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(path, int):
            return original(path, *args, **kwargs)
        if not self._overlay.may_hide(os.fsdecode(path)):
            try:
                if (result := original(path, *args, **kwargs)) is not False:  # as `os.access` says it
                    return result
            except _MISSING:
                pass
        found = self._overlay.to_read(_text(path, kwargs.pop("dir_fd", None)), follow)
        try:
            return original(os.fsencode(found) if isinstance(path, bytes) else found, *args, **kwargs)
        except OSError as error:
            error.filename = os.fspath(path)
            raise

    def change_metadata(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(path, int):
            text = _text(path, kwargs.pop("dir_fd", None))
            path = self._overlay.to_change_metadata(text, kwargs.get("follow_symlinks", True))
        if path is not None:
            original(path, *args, **kwargs)

    def create(self, original: Any, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
        original(self._overlay.to_create(_text(path, dir_fd)), *args, **kwargs)

    def symlink(self, original: Any, src: Any, dst: Any, *_: bool, **kwargs: Any) -> None:
        original(src, self._overlay.to_create(_text(dst, kwargs.get("dir_fd"))))

    def link(self, _: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        self._overlay.link(_text(src, kwargs.get("src_dir_fd")), _text(dst, kwargs.get("dst_dir_fd")))

    def truncate(self, original: Any, path: Any, length: int) -> None:
        original(path if isinstance(path, int) else self._overlay.to_open(_text(path), os.O_WRONLY), length)

    def remove(self, original: Any, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.remove(_text(path, dir_fd), is_folder=original.__name__ == "rmdir")

    def move(self, _: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        self._overlay.move(_text(src, kwargs.get("src_dir_fd")), _text(dst, kwargs.get("dst_dir_fd")))

    def listdir(self, original: Any, path: Any = None) -> Any:
        if (names := self._overlay.entries(_text("." if path is None else path))) is None:
            return original(self._unchanged_folder(path))
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def scandir(self, original: Any, path: Any = None) -> Any:
        if (names := self._overlay.entries(text := _text("." if path is None else path))) is None:
            if self._unchanged_folder(path) is path:
                return original(path)
            names = os.listdir(text)
        convert = os.fsencode if isinstance(path, bytes) else str
        return _Entries([_Entry(convert(name), convert(text)) for name in names])

    def _unchanged_folder(self, path: Any) -> Any:
        """The path, or the folder that it leads to if only the view leads there."""
        if path is None or isinstance(path, int):
            return path
        found = self._overlay.to_read(text := os.fsdecode(path))
        if found == text:
            return path
        return os.fsencode(found) if isinstance(path, bytes) else found

    def chdir(self, original: Any, path: Any) -> None:
        original(path if isinstance(path, int) else self._overlay.to_read(_text(path)))

    def getcwd(self, _: Any) -> str:
        return self._overlay.working_folder()


class _Entry:
    """An `os.DirEntry` of a folder that the script has changed."""

    def __init__(self, name: Any, folder: Any) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def _is(self, test: Callable[[int], bool], follow_symlinks: bool) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return test(self.stat(follow_symlinks=follow_symlinks).st_mode)
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False


class _Entries(contextlib.AbstractContextManager["_Entries"]):
    """What `os.scandir` returns."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[_Entry]:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
