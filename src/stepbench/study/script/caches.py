"""The cache folders that a script may really write into while it is being measured.

They are named one by one. All of ~/.cache will not do, since some projects keep their checkpoints there.
"""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

_OF_HUGGING_FACE = ("hub", "datasets", "modules", "xet", "assets", "evaluate", "metrics")
_VARIABLES = (
    *("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "HF_XET_CACHE"),
    *("HF_ASSETS_CACHE", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH", "TIKTOKEN_CACHE_DIR", "NUMBA_CACHE_DIR"),
)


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
    return found
