"""What a MODEL argument names."""

import importlib.util
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from stepbench.core.errors import UsageError, nearest, unknown
from stepbench.core.presets import ALIASES, PRESETS, TIMM, find_preset

FORMS = (
    "MODEL is a preset (see `stepbench models`), a Hub id such as org/name, a model folder, a config.json, "
    "hf:Class, timm:name, torchbench:name, a function such as file.py:build, or a list such as @models.txt."
)

# "name" is a transformers class or a timm model, which only those libraries can tell.
Kind = Literal["preset", "hub", "folder", "config", "hf", "timm", "torchbench", "function", "name", "invalid"]
_PREFIXES: dict[str, Kind] = {"hf": "hf", "timm": "timm", "torchbench": "torchbench"}


@dataclass(frozen=True)
class ModelSpec:
    name: str  # as results show it
    kind: Kind
    location: str  # a name within its kind, or an absolute path. For an invalid line of a list, the reason
    function: str | None = None
    listed: bool = False  # then what is wrong with it fails its rows, and not the command
    batch: int | None = None  # its list's

    def with_set(self, overrides: Mapping[str, Any]) -> str:
        """For a message."""
        return f"{self.name} with --set {overrides}" if overrides else self.name

    @property
    def library(self) -> str | None:
        """The one that builds it, where that is known."""
        if self.kind == "timm" or (self.kind == "preset" and PRESETS[self.location].model_type == TIMM):
            return "timm"
        return "transformers" if self.kind in ("preset", "hub", "folder", "config", "hf") else None


def parse_model(text: str, folder: Path | None = None) -> ModelSpec:
    """A relative path that does not exist is looked for in `folder` too."""
    text = text.strip()
    if preset := find_preset(text):
        return ModelSpec(preset, "preset", preset)
    prefix, _, rest = (part.strip() for part in text.partition(":"))
    try:
        if text and (path := _find(text, folder)).exists():
            return _local(text, path)
        if ":" in text and prefix.lower() in _PREFIXES:
            if not rest:
                raise UsageError(f"{text} needs a name after it. {FORMS}")
            return ModelSpec(f"{prefix.lower()}:{rest}", _PREFIXES[prefix.lower()], rest)
        if ":" in text:
            return _function(text, folder)
    except (OSError, ValueError, RuntimeError) as error:
        if isinstance(error, UsageError):
            raise
        raise UsageError(f"cannot read {text}: {getattr(error, 'strerror', error)}") from None
    if text.startswith((".", "/", "~")) or text.endswith((".json", ".py")):
        raise _missing(Path(text).expanduser())
    if re.fullmatch(r"[\w.-]+/[\w.-]+", text):
        owner, _, name = text.partition("/")
        return ModelSpec(text, "timm", name) if owner == "timm" else ModelSpec(text, "hub", text)
    may_be_class = text.isidentifier() and not text.islower()
    if may_be_class or (re.fullmatch(r"\w+(\.[\w-]+)?", text) and importlib.util.find_spec("timm")):
        return ModelSpec(text, "name", text)
    raise unknown("model", text, [*PRESETS, *ALIASES], FORMS)


def _find(text: str, folder: Path | None) -> Path:
    path = Path(text).expanduser()
    return folder / path if folder and not path.exists() and (folder / path).exists() else path


def _local(text: str, path: Path) -> ModelSpec:
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise UsageError(f"the folder {text} has no config.json. {FORMS}")
        return ModelSpec(text, "folder", str(path.absolute()))
    if path.suffix == ".py":
        raise UsageError(f"name the function that builds the model, as in {text}:build.")
    if path.suffix in (".txt", ".csv"):
        raise UsageError(f"a list of models is given as @{text}.")
    return ModelSpec(text, "config", str(path.absolute()))


def _function(text: str, folder: Path | None) -> ModelSpec:
    module, _, function = text.rpartition(":")
    if not function.isidentifier():
        raise UsageError(f"{function!r} in {text!r} is not a function's name. {FORMS}")
    if module.endswith(".py"):
        path = _find(module, folder)
        if not path.is_file():
            raise _missing(path)
        return ModelSpec(text, "function", str(path.absolute()), function)
    if not all(part.isidentifier() for part in module.split(".")):
        raise UsageError(f"{module!r} in {text!r} is neither a .py file nor a module. {FORMS}")
    return ModelSpec(text, "function", module, function)


def _missing(path: Path) -> UsageError:
    siblings = [str(sibling) for sibling in path.parent.glob(f"*{path.suffix}")]
    close = nearest(str(path), siblings)
    return UsageError(f"{path} does not exist." + (f" Did you mean {close!r}?" if close else ""))
