"""The file commands that scripts run through a shell, as in `os.system("mkdir -p out")`.

The system's own could not write. These are Python, and so work on the script's view of the files. With an
option that they do not know, they hand over to the system's.
"""

import getopt
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path


def _mkdir(options: str, paths: list[str]) -> None:
    for path in paths:
        Path(path).mkdir(parents="p" in options, exist_ok="p" in options)


def _touch(_: str, paths: list[str]) -> None:
    for path in paths:
        Path(path).touch()


def _rm(options: str, paths: list[str]) -> None:
    for path in map(Path, paths):
        if "r" in options and path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok="f" in options)


def _pairs(paths: list[str], follow: bool = True) -> Iterator[tuple[str, str]]:
    """Each source with its target. The last path is the target, or the folder to put them in."""
    *sources, last = paths
    is_folder = os.path.isdir(last) and (follow or not os.path.islink(last))
    if len(sources) != 1 and not (sources and is_folder):
        raise NotADirectoryError(f"{last} is not a folder to put the others in")
    for source in sources:
        yield source, os.path.join(last, os.path.basename(source.rstrip("/"))) if is_folder else last


def _cp(options: str, paths: list[str]) -> None:
    for source, target in _pairs(paths):
        if {"r", "a"} & set(options) and os.path.isdir(source):
            shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
        else:
            shutil.copy(source, target)


def _mv(_: str, paths: list[str]) -> None:
    for source, target in _pairs(paths):
        shutil.move(source, target)


def _ln(options: str, paths: list[str]) -> None:
    for source, target in _pairs(paths if len(paths) > 1 else [*paths, "."], follow="n" not in options):
        if "f" in options:
            Path(target).unlink(missing_ok=True)
        (os.symlink if "s" in options else os.link)(source, target)


COMMANDS: dict[str, tuple[Callable[[str, list[str]], None], str]] = {  # with the options that each knows
    "mkdir": (_mkdir, "pv"),
    "touch": (_touch, ""),
    "rm": (_rm, "rRfv"),
    "cp": (_cp, "rRafpv"),
    "mv": (_mv, "fv"),
    "ln": (_ln, "sfnv"),
}


def main(program: str, *arguments: str) -> None:
    folder, name = os.path.split(program)
    command, known = COMMANDS[name]
    try:
        options, paths = getopt.gnu_getopt(list(arguments), known)
    except getopt.GetoptError:
        others = ":".join(entry for entry in os.get_exec_path() if entry != folder)
        os.execv(shutil.which(name, path=others) or name, [name, *arguments])
    try:
        command("".join(option for option, _ in options).lower(), paths)
    except (OSError, ValueError) as error:
        sys.exit(f"{name}: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
