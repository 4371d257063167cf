"""Telling a library that fills its cache from a script that writes into the same folder.

A variable such as HF_DATASETS_CACHE may name a folder that also holds the user's checkpoints. So the folder
alone does not make a write real: the library that keeps the cache must be the one that writes.
"""

import sys
from types import FrameType

from stepbench.spec.watch_protocol import Protection

# What these store does not depend on the model's weights.
_DOWNLOADERS = (
    *("huggingface_hub.", "datasets.load.", "evaluate.loading.", "tiktoken.", "torch.hub."),
    *("transformers.dynamic_module_utils.", "torch.utils.cpp_extension.", "matplotlib.font_manager."),
)
# `Dataset.map` may store a model's outputs, and a real run would take those of a simulated model for its own.
_TRANSFORMERS_OF_DATA = ("datasets.", "numba.")
_EXPORTS = ("save", "to_")  # as in `save_to_disk`, `save_pretrained` and `to_parquet`


class WritablePaths:
    """Says whether the calling code may change the real file at a path."""

    def __init__(self, protection: Protection) -> None:
        self._writable = tuple(f"{folder.rstrip('/')}/" for folder in protection.writable)
        self._caches = tuple(f"{folder.rstrip('/')}/" for folder in protection.caches)
        self._libraries = _DOWNLOADERS + (() if protection.is_simulated else _TRANSFORMERS_OF_DATA)

    def __call__(self, path: str) -> bool:
        path += "/"
        return path.startswith(self._writable) or (path.startswith(self._caches) and self._is_caching())

    def _is_caching(self) -> bool:
        """Whether one of the libraries is at work, and was not called to save something for the user."""
        frame: FrameType | None = sys._getframe()
        called = None
        while frame:
            if f"{frame.f_globals.get('__name__')}.".startswith(self._libraries):
                name = frame.f_code.co_name.lstrip("_")
                if name.startswith("save_to_disk"):  # its worker processes enter elsewhere
                    return False
                called = name
            frame = frame.f_back
        return called is not None and not called.startswith(_EXPORTS)
