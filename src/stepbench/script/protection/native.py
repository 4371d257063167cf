"""Sending the paths that libraries open in native code through an `Overlay`.

A library that is missing here cannot damage anything. It fails to write, or misses what the script wrote.
"""

import functools
import os
import sys
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from stepbench.script.imports import after_import
from stepbench.script.protection.overlay import Overlay

_UPDATE = os.O_RDWR | os.O_CREAT
_FLAGS = {"r": os.O_RDONLY, "r+": os.O_RDWR, "a": _UPDATE, "w": _UPDATE | os.O_TRUNC}
_FLAGS |= dict.fromkeys(("x", "w-"), _UPDATE | os.O_EXCL)


class _Opener(NamedTuple):
    """A function that opens a path. In a method, `self` has position 0."""

    module: str
    name: str
    position: int
    keyword: str
    mode: str = "r"
    takes_mode: bool = False  # as the next argument, or as `mode=`


_OPENERS = [
    _Opener("torch.serialization", "save", 1, "f", "w"),
    _Opener("torch.serialization", "load", 0, "f"),
    _Opener("torch.jit", "load", 0, "f"),
    _Opener("torch.jit", "ScriptModule.save", 1, "f", "w"),
    _Opener("torch.jit", "RecursiveScriptModule.save", 1, "f", "w"),
    _Opener("torch.export", "save", 1, "f", "w"),
    _Opener("torch.export", "load", 0, "f"),
    _Opener("torch.profiler", "profile.export_chrome_trace", 1, "path", "w"),
    _Opener("torch.distributed.rendezvous", "FileStore", 0, "file_name", "a"),
    _Opener("torchvision.io.image", "read_file", 0, "path"),
    _Opener("torchvision.io.image", "write_file", 0, "filename", "w"),
    _Opener("safetensors", "serialize_file", 1, "filename", "w"),
    _Opener("safetensors", "safe_open", 0, "filename"),
    _Opener("tokenizers", "Tokenizer.save", 1, "path", "w"),
    _Opener("tokenizers", "Tokenizer.from_file", 0, "path"),
    _Opener("sentencepiece", "SentencePieceProcessor.LoadFromFile", 1, "arg"),
    _Opener("huggingface_hub.file_download", "xet_get", 0, "incomplete_path", "a"),
    _Opener("pyarrow", "memory_map", 0, "path", takes_mode=True),
    _Opener("pyarrow", "OSFile", 0, "path", takes_mode=True),
    _Opener("pyarrow", "input_stream", 0, "source"),
    _Opener("pyarrow", "output_stream", 0, "source", "w"),
    _Opener("pyarrow.parquet", "ParquetWriter.__init__", 1, "where", "w"),
    _Opener("pyarrow.parquet", "ParquetFile.__init__", 1, "source"),
    _Opener("pyarrow.parquet", "read_table", 0, "source"),
    _Opener("h5py", "File.__init__", 1, "name", takes_mode=True),
    _Opener("cv2", "imread", 0, "filename"),
    _Opener("cv2", "imwrite", 0, "filename", "w"),
]


def redirect_native(overlay: Overlay) -> None:
    for opener in _OPENERS:
        patch(opener.module, opener.name, functools.partial(_open, overlay, opener))
    patch("sqlite3.dbapi2", "connect", functools.partial(_connect, overlay))
    patch("lmdb", "open", _open_lmdb)


def patch(module: str, name: str, call: Callable[..., Any]) -> None:
    """Once the module is imported, replace its function by `call(original, ...)`, if this release has it."""

    def apply() -> None:
        *owners, last = name.split(".")
        owner: Any = sys.modules[module]
        for key in owners:
            owner = getattr(owner, key, None)
        if (original := getattr(owner, last, None)) is None:
            return

        def replacement(*args: Any, **kwargs: Any) -> Any:
            return call(original, *args, **kwargs)

        if isinstance(original, type):
            setattr(owner, last, _as_class(original, replacement))
        else:
            setattr(owner, last, functools.wraps(original)(replacement))

    after_import(module, apply)


def _as_class(original: type, make: Callable[..., Any]) -> type:
    """A stand-in for a native class, which still works in `isinstance` and in `safe_open | None`."""

    class Meta(type):
        def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, original)

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

    return Meta(original.__name__, (), {})


def _open(overlay: Overlay, opener: _Opener, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    position, mode = opener.position, opener.mode
    path = args[position] if position < len(args) else kwargs.get(opener.keyword)
    if isinstance(path, str | os.PathLike) and "://" not in (text := os.fsdecode(path)):
        if opener.takes_mode:
            mode = args[position + 1] if position + 1 < len(args) else kwargs.get("mode", mode)
        found = overlay.to_open(text, _FLAGS.get(str(mode).replace("b", ""), os.O_RDONLY))
        if found != text:
            path = Path(found) if isinstance(path, Path) else found
        if position < len(args):
            args = (*args[:position], path, *args[position + 1 :])
        else:
            kwargs[opener.keyword] = path
    return original(*args, **kwargs)


def _connect(overlay: Overlay, original: Any, /, database: Any, *args: Any, **kwargs: Any) -> Any:
    """SQLite works on a copy of the database, and of the files that hold its latest transactions."""
    path, query = os.fsdecode(database), None
    if kwargs.get("uri") and path.startswith("file:"):
        parts = urllib.parse.urlsplit(path)
        path, query = urllib.parse.unquote(parts.path), parts.query
    options = urllib.parse.parse_qs(query)
    if path in ("", ":memory:") or options.get("mode") == ["memory"]:
        return original(database, *args, **kwargs)
    found = overlay.to_read(overlay.resolved(path))
    if options.get("mode") != ["ro"] and "immutable" not in options:
        for ending in ("-wal", "-journal"):
            if os.path.exists(path + ending) and found == overlay.resolved(path):  # not yet copied
                overlay.to_open(path + ending, _UPDATE)
        found = overlay.to_open(path, _UPDATE)
    return original(found if query is None else f"file:{urllib.parse.quote(found)}?{query}", *args, **kwargs)


def _open_lmdb(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Even a reader would write to the lock file."""
    return original(*args, **kwargs | ({"lock": False} if kwargs.get("readonly") else {}))
