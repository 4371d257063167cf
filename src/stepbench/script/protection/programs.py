"""Passing the protection on to a script's subprocesses."""

import os
import shlex
import sys
from collections.abc import Callable
from typing import Any

from stepbench.script.protection.commands import COMMANDS
from stepbench.script.protection.native import patch
from stepbench.script.protection.overlay import Overlay
from stepbench.spec.watch_protocol import PROTECTION

_SEARCH_PATHS = ("PYTHONPATH", "LD_PRELOAD")  # our entry is the first in each
# Compilers and the downloader write there in native code, so the folder must really be writable.
_FOLDERS = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "HF_XET_CACHE")


def protect_subprocesses(overlay: Overlay, is_writable: Callable[[str], bool]) -> None:
    """Keep our variables in force, whether the script changes `os.environ` or passes an `env` of its own."""
    ours = {name: os.environ[name] for name in (PROTECTION, "WANDB_MODE")}
    paths = {name: os.environ[name] for name in _SEARCH_PATHS if name in os.environ}
    folders = {name: os.environ[name] for name in _FOLDERS if name in os.environ}

    def kept(name: Any, value: Any) -> Any:
        if name in paths:
            first, given = paths[name].split(":")[0], os.fsdecode(value or paths[name]).split(":")
            return ":".join(dict.fromkeys([first, *given]))
        if name in folders and not (value and is_writable(overlay.resolved(os.fsdecode(value)))):
            return folders[name]
        return ours.get(name, value)

    class Environment(type(os.environ)):  # type: ignore[misc]
        def __setitem__(self, name: str, value: str) -> None:
            super().__setitem__(name, kept(name, value))

    def start(original: Any, /, *args: Any, **kwargs: Any) -> None:
        if (given := kwargs.get("env")) is not None:
            names = (*ours, *paths, *folders)
            kwargs["env"] = {**given, **{name: kept(name, given.get(name)) for name in names}}
        if kwargs.get("cwd"):
            kwargs["cwd"] = overlay.to_read(os.fsdecode(kwargs["cwd"]))
        original(*args, **kwargs)

    os.environ.__class__ = Environment
    patch("subprocess", "Popen.__init__", start)


def provide_commands(folder: str) -> None:
    """Put our own `mkdir`, `rm` and so on first on the PATH, unless a process before this one has."""
    if os.path.isdir(folder):
        return
    os.mkdir(folder)
    python = shlex.join([sys.executable, "-P", "-m", f"{__package__}.commands"])
    for name in COMMANDS:
        with open(path := os.path.join(folder, name), "w", encoding="utf-8") as file:
            file.write(f'#!/bin/sh\nexec {python} "$0" "$@"\n')
        os.chmod(path, 0o755)
    os.environ["PATH"] = f"{folder}:{os.environ.get('PATH', os.defpath)}"
