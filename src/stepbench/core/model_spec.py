"""What a MODEL argument names."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from stepbench.core.errors import UsageError, unknown
from stepbench.core.presets import PRESETS

_FORMS = (
    "MODEL is a preset (see `stepbench models`), a Hub id such as org/name, a model folder, "
    "a config.json, or a function such as file.py:build."
)


@dataclass(frozen=True)
class ModelSpec:
    name: str  # as results show it
    kind: Literal["preset", "hub", "folder", "config", "function"]
    location: str  # a preset's name, a Hub id, an absolute path or a module's name
    function: str | None = None


def parse_model(text: str) -> ModelSpec:
    text = text.strip()
    if text.lower() in PRESETS:
        return ModelSpec(text.lower(), "preset", text.lower())
    path = Path(text).expanduser()
    try:
        if text and path.exists():
            return _local(text, path)
        if ":" in text:
            return _function(text)
    except OSError as error:
        raise UsageError(f"cannot read {text}: {error.strerror}") from None
    if text.startswith((".", "/", "~")) or text.endswith((".json", ".py")):
        raise _missing(path)
    if re.fullmatch(r"[\w.-]+/[\w.-]+", text):
        return ModelSpec(text, "hub", text)
    raise unknown("model", text, PRESETS, _FORMS)


def _local(text: str, path: Path) -> ModelSpec:
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise UsageError(f"the folder {text} has no config.json. {_FORMS}")
        return ModelSpec(text, "folder", str(path.absolute()))
    if path.suffix == ".py":
        raise UsageError(f"name the function that builds the model, as in {text}:build.")
    return ModelSpec(text, "config", str(path.absolute()))


def _function(text: str) -> ModelSpec:
    module, _, function = text.rpartition(":")
    if not function.isidentifier():
        raise UsageError(f"{function!r} in {text!r} is not a function's name. {_FORMS}")
    if module.endswith(".py"):
        path = Path(module).expanduser()
        if not path.is_file():
            raise _missing(path)
        return ModelSpec(text, "function", str(path.absolute()), function)
    if not all(part.isidentifier() for part in module.split(".")):
        raise UsageError(f"{module!r} in {text!r} is neither a .py file nor a module. {_FORMS}")
    return ModelSpec(text, "function", module, function)


def _missing(path: Path) -> UsageError:
    siblings = [str(sibling) for sibling in path.parent.glob(f"*{path.suffix}")]
    return unknown("file or folder", str(path), siblings, "It does not exist.")
