"""Digests of the files that define a script's training, so that rounds of different code are never pooled."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from stepbench.base import script_command
from stepbench.base.files import short_digest
from stepbench.spec.model_spec import ModelSpec

# Other files among the arguments may be data, or the output of a run that is going on.
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".gin", ".py")
_MAX_BYTES = 2**22


def named_files(spec: ModelSpec, values: Mapping[str, Any]) -> list[str]:
    """The script, and what looks like a config file among its arguments."""
    words = (word.rpartition("=")[2] for word in script_command.filled(spec.arguments, values))
    return [spec.location, *(word for word in words if word.endswith(_CONFIG_SUFFIXES))]


def digests(files: Iterable[str], script: str) -> dict[str, str]:
    """Each file's digest, by its path from the script's folder. One that cannot be read is left out."""
    found = {}
    for path in map(Path, files):
        with contextlib.suppress(OSError):
            if path.is_file() and path.stat().st_size <= _MAX_BYTES:
                found[os.path.relpath(path, Path(script).parent)] = short_digest(path.read_bytes())
    return found
