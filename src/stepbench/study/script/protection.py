"""Preparing the environment in which a measured script can change none of the user's files."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from stepbench.base import landlock
from stepbench.base.errors import UnsupportedError, UsageError
from stepbench.spec.watch_protocol import PROTECTION, WRITTEN_FOLDER, Guard, Protection
from stepbench.study.script.caches import cache_folders, keep_caches

WRITABLE = "STEPBENCH_WRITABLE"  # the user's variable for folders that the script may really change
GUARD = "STEPBENCH_GUARD"
REFUSAL_HINT = (
    "While a script is measured, native code and other programs can write only into its caches. "
    f"{WRITABLE}=FOLDER lets them change a folder."
)
_SOURCE = Path(__file__).with_name("write_guard.c")


@contextlib.contextmanager
def protected(
    script: str, folder: Path, compiler_caches: dict[str, str], is_simulated: bool = False
) -> Iterator[dict[str, str]]:
    """Yield the variables for one process of the script. Afterwards, keep what it has cached.

    `folder` is an empty temporary folder, which gets all that the script writes. `compiler_caches` are the
    variables that name Inductor's and Triton's. `is_simulated` says that the model's weights have no values.
    """
    folder = folder.resolve()
    own = {"TMPDIR": str(folder / "tmp"), "HF_XET_CACHE": str(folder / "xet"), **compiler_caches}
    for path in own.values():
        Path(path).mkdir(parents=True, exist_ok=True)
    writable = [folder, *map(Path, compiler_caches.values()), *_opened_by_user()]
    protection = Protection(
        changes=str(folder / "changes"),
        writable=[str(path.resolve()) for path in writable],
        caches=[str(path) for path in cache_folders([Path.cwd(), Path(script)])],
        guard=_guard(),
        is_simulated=is_simulated,
    )
    if protection.guard == "preload":
        libraries = [str(_compiled_guard(protection, folder)), os.environ.get("LD_PRELOAD")]
        own["LD_PRELOAD"] = ":".join(filter(None, libraries))
    yield own | {PROTECTION: json.dumps(protection)}
    keep_caches(Path(protection.changes, WRITTEN_FOLDER), is_simulated)


def _opened_by_user() -> list[Path]:
    folders = [Path(name).expanduser() for name in os.environ.get(WRITABLE, "").split(os.pathsep) if name]
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise UsageError(f"{WRITABLE} names {missing[0]}, which is not a folder.")
    return folders


def _guard() -> Guard:
    match os.environ.get(GUARD) or "auto":
        case "auto":
            return "landlock" if landlock.is_available() else "preload"
        case "preload":
            return "preload"
        case "off":
            return "off"
        case other:
            raise UsageError(f"{GUARD} must be auto, preload or off, not {other!r}.")


def _compiled_guard(protection: Protection, folder: Path) -> Path:
    """Build the library with the folders in it, so that it depends on no variable but LD_PRELOAD."""
    compiler = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
    library, cause = folder / "write_guard.so", "there is no C compiler"
    if sys.platform != "linux":
        cause = "this is not Linux"
    elif compiler:
        paths = (os.fsencode(f"{path.rstrip('/')}/") for path in protection.unguarded())
        literals = ",".join('"' + "".join(f"\\{byte:03o}" for byte in path) + '"' for path in paths)
        command = [
            compiler,
            "-shared",
            "-fPIC",
            f"-DFOLDERS={literals}",
            "-o",
            str(library),
            str(_SOURCE),
            "-ldl",
        ]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode == 0:
            return library
        cause = f"{compiler} failed: {done.stderr.strip()[-300:]}"
    raise UnsupportedError(
        "Keeping a script's native code and subprocesses from your files takes Linux with Landlock or with a "
        f"C compiler, but {cause}. With {GUARD}=off, only the script's Python code is kept from them."
    )
