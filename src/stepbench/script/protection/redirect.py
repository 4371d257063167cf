"""Sending a process's file operations through an `Overlay`."""

import builtins
import contextlib
import functools
import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from typing import Any

from stepbench.script.imports import after_import
from stepbench.script.protection.overlay import Overlay

_REPLACE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
# Functions that open a path in native code: the module, the attribute, and the path's position and keyword.
_NATIVE_WRITERS = [
    ("torch.serialization", "save", 1, "f"),
    ("safetensors", "serialize_file", 1, "filename"),
    ("tokenizers", "Tokenizer.save", 1, "path"),
]
_NATIVE_READERS = [
    ("torch.serialization", "load", 0, "f"),
    ("safetensors", "safe_open", 0, "filename"),
    ("tokenizers", "Tokenizer.from_file", 0, "path"),
    ("pyarrow", "memory_map", 0, "path"),
]


def redirect(overlay: Overlay) -> None:
    """Patch `open`, the functions of `os`, and the native readers and writers of checkpoints and datasets."""
    functions = _FileFunctions(overlay)
    for name in filter(
        vars(os).__contains__, ("stat", "access", "readlink", "listxattr", "getxattr", "statvfs")
    ):
        _patch(os, name, functools.partial(functions.read, name != "readlink"))
    _patch(os, "lstat", functools.partial(functions.read, False))
    for name in filter(
        vars(os).__contains__, ("chmod", "chown", "lchown", "utime", "setxattr", "removexattr")
    ):
        _patch(os, name, functions.change_metadata)
    for name in (
        "open",
        "mkdir",
        "mkfifo",
        "symlink",
        "link",
        "truncate",
        "listdir",
        "scandir",
        "chdir",
        "getcwd",
    ):
        _patch(os, name, getattr(functions, name))
    for name in ("remove", "unlink", "rmdir"):
        _patch(os, name, functools.partial(functions.remove, name == "rmdir"))
    for name in ("rename", "replace"):
        _patch(os, name, functions.move)
    _patch(io, "open", _open)
    builtins.open = io.open
    to_write = functools.partial(overlay.to_open, flags=_REPLACE)
    for table, locate in ((_NATIVE_WRITERS, to_write), (_NATIVE_READERS, overlay.to_read)):
        for module, *where in table:
            after_import(module, functools.partial(_patch_native, locate, module, *where))


class _Wrapped:
    """Calls `call(original, ...)`. Like a builtin, it does not become a method when a class holds it."""

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._original, self._call = original, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._original, *args, **kwargs)

    def __reduce__(self) -> str:
        return str(self._original.__name__)


def _patch(module: Any, name: str, call: Callable[..., Any]) -> None:
    original = getattr(module, name)
    setattr(module, name, wrapped := _Wrapped(original, call))
    wrapped.__module__ = module.__name__
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        supported.update([wrapped] if original in supported else [])


def _open(original: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
    """The builtin `open`, through the patched `os.open`. An opener of the script's own calls that too."""
    if len(args) < 7 and not kwargs.get("opener"):
        kwargs["opener"] = lambda path, flags: os.open(path, flags, 0o666)
    return original(file, *args, **kwargs)


def _patch_native(locate: Callable[[str], str], module: str, name: str, position: int, keyword: str) -> None:
    *owners, name = name.split(".")
    owner: Any = functools.reduce(getattr, owners, sys.modules[module])
    if (original := getattr(owner, name, None)) is None:
        return

    def call(*args: Any, **kwargs: Any) -> Any:
        if isinstance(
            path := args[position] if position < len(args) else kwargs.get(keyword), str | os.PathLike
        ):
            path = locate(os.fsdecode(path))
            args = (*args[:position], path, *args[position + 1 :]) if position < len(args) else args
            kwargs |= {keyword: path} if keyword in kwargs else {}
        return original(*args, **kwargs)

    if isinstance(original, type):  # it stays a class, for annotations such as `safe_open | None`
        setattr(owner, name, type(name, (), {"__new__": lambda _, *args, **kwargs: call(*args, **kwargs)}))
    else:
        setattr(owner, name, functools.wraps(original)(call))


class _FileFunctions:
    """Stands in for the functions of `os`. Each method gets the original function first."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._opened: dict[int, str] = {}  # by descriptor, for calls with `dir_fd`

    def _text(self, path: Any, dir_fd: int | None = None) -> str:
        text = self._opened[path] if isinstance(path, int) else os.fsdecode(path)
        return os.path.join(self._opened[dir_fd], text) if dir_fd is not None else text

    def read(self, follows: bool, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(path, int):
            return original(path, *args, **kwargs)
        text = self._text(path, dir_fd := kwargs.pop("dir_fd", None))
        found = self._overlay.to_read(text, follows and kwargs.get("follow_symlinks", True))
        return original(path if found == text and dir_fd is None else found, *args, **kwargs)

    def change_metadata(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(path, int):
            text = self._text(path, kwargs.pop("dir_fd", None))
            path = self._overlay.to_change_metadata(text, kwargs.get("follow_symlinks", True))
        if path is not None:
            original(path, *args, **kwargs)

    def open(
        self, original: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        text = self._text(path, dir_fd)
        descriptor: int = original(self._overlay.to_open(text, flags), flags, mode)
        self._opened[descriptor] = os.path.abspath(text)
        return descriptor

    def mkdir(self, original: Any, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
        original(self._overlay.to_create(self._text(path, dir_fd)), *args, **kwargs)

    mkfifo = mkdir

    def symlink(
        self,
        original: Any,
        src: Any,
        dst: Any,
        target_is_directory: bool = False,
        *,
        dir_fd: int | None = None,
    ) -> None:
        original(src, self._overlay.to_create(self._text(dst, dir_fd)))
        self._overlay.note_indirection()

    def link(self, _: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        """A copy, since a write through a hard link would reach the user's file."""
        self._overlay.copy(
            self._text(src, kwargs.get("src_dir_fd")), self._text(dst, kwargs.get("dst_dir_fd"))
        )

    def truncate(self, original: Any, path: Any, length: int) -> None:
        original(
            path if isinstance(path, int) else self._overlay.to_open(self._text(path), os.O_WRONLY), length
        )

    def remove(self, is_folder: bool, _: Any, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.remove(self._text(path, dir_fd), is_folder)

    def move(self, _: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        self._overlay.move(
            self._text(src, kwargs.get("src_dir_fd")), self._text(dst, kwargs.get("dst_dir_fd"))
        )

    def listdir(self, original: Any, path: Any = None) -> list[Any]:
        if (found := self._overlay.entries(self._text("." if path is None else path))) is None:
            return original(path)  # type: ignore[no-any-return]
        return list(map(os.fsencode, found)) if isinstance(path, bytes) else list(found)

    def scandir(self, original: Any, path: Any = None) -> Any:
        if (found := self._overlay.entries(text := self._text("." if path is None else path))) is None:
            return original(path)
        convert = os.fsencode if isinstance(path, bytes) else str
        return _Entries([_Entry(convert(name), convert(text)) for name in found])

    def chdir(self, original: Any, path: Any) -> None:
        original(found := path if isinstance(path, int) else self._overlay.to_read(self._text(path)))
        if not isinstance(path, int) and found != self._text(path):
            self._overlay.note_indirection()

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
