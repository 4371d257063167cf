"""The caches that a script fills as usual while it is being measured."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

# They are named one by one. All of ~/.cache will not do, since some projects keep their checkpoints there.
_OF_HUGGING_FACE = ("hub", "datasets", "modules", "assets")
_VARIABLES = (
    *("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "HF_ASSETS_CACHE"),
    *("TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH", "TIKTOKEN_CACHE_DIR", "NUMBA_CACHE_DIR"),
)
_MAPPED = re.compile(r"cache-\w+\.arrow")  # a result of `Dataset.map`, beside the data that it came from
_DOWNLOADED = re.compile(r"/(models|datasets)--[^/]+/(blobs/\w+$|(snapshots|refs)/)")  # in any `cache_dir`


def cache_folders(own: Iterable[Path]) -> list[Path]:
    """Create and return them. A folder that holds one of the user's `own` paths is no cache."""

    def folder(variable: str, default: Path) -> Path:
        return Path(os.environ.get(variable) or default).expanduser()

    root = folder("XDG_CACHE_HOME", Path.home() / ".cache")
    found = [folder("HF_HOME", root / "huggingface") / name for name in _OF_HUGGING_FACE]
    found += [folder("TORCH_HOME", root / "torch") / name for name in ("hub", "kernels")]
    found += [root / "torch_extensions", root / "matplotlib", Path.home() / ".nv"]
    found += [folder(name, root) for name in _VARIABLES if os.environ.get(name)]
    held = [path.resolve() for path in (Path.home(), *own)]
    found = [real for real in map(Path.resolve, found) if not any(path.is_relative_to(real) for path in held)]
    for path in found:
        with contextlib.suppress(OSError):  # a home folder may be read-only
            path.mkdir(parents=True, exist_ok=True)
    return [path for path in found if path.is_dir()]


def keep_caches(written: Path, is_simulated: bool) -> None:
    """Put in place the cache files that lie outside those folders, and are known by their names.

    `written` holds what the script wrote, each file at its own absolute path.
    """
    files = [Path(folder, name) for folder, _, names in os.walk(written) for name in names]
    for file in sorted(files, key=Path.is_symlink):  # a snapshot's links come after the files they lead to
        target = "/" / file.relative_to(written)
        with contextlib.suppress(OSError):  # the folder may be read-only, and a cache is not needed
            if _is_bytecode(file, target) or (not is_simulated and _is_new_data(file, target)):
                _put(file, target)


def _is_bytecode(file: Path, target: Path) -> bool:
    """Whether it was compiled from a source file that the script has left as it is."""
    source = f"{file.name.partition('.')[0]}.py"
    is_cached = file.suffix == ".pyc" and file.parent.name == "__pycache__"
    return is_cached and (target.parents[1] / source).exists() and not (file.parents[1] / source).exists()


def _is_new_data(file: Path, target: Path) -> bool:
    if os.path.lexists(target):
        return False
    if _MAPPED.fullmatch(file.name):  # unless the script has also rewritten the data
        others = (other.name for other in file.parent.iterdir())
        return target.parent.is_dir() and all(name.startswith(("cache-", "tmp")) for name in others)
    if file.is_symlink() and not Path(os.path.normpath(target.parent / file.readlink())).exists():
        return False
    return bool(_DOWNLOADED.search(str(target)))


def _put(file: Path, target: Path) -> None:
    """The file appears whole, since a real run may be reading the cache."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        shutil.move(file, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
