"""From flags, keyword arguments or a config file to a checked request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from stepbench.axes import AXES
from stepbench.axes.base import KeyedAxis, require_small_grid
from stepbench.core import parse
from stepbench.core.errors import UsageError, summary, unknown
from stepbench.core.files import read_text
from stepbench.core.model_spec import ModelSpec, parse_model
from stepbench.core.settings import SETTINGS, Settings, flag


@dataclass(frozen=True)
class Request:
    models: list[ModelSpec]
    axes: dict[str, list[Any]]  # only those that the user named
    settings: Settings

    def values(self, axis: str) -> list[Any]:
        return self.axes.get(axis, [AXES[axis].default])


def make_request(models: Sequence[object], options: Mapping[str, Any]) -> Request:
    """Options that are None count as not given. Those given win over the `config` file's."""
    given = {name: value for name, value in options.items() if value is not None}
    config = given.pop("config", None)
    filed = _read_config(Path(config)) if config is not None else {}
    models = models or filed.get("models", [])

    axes: dict[str, list[Any]] = {}
    settings: dict[str, Any] = {}
    for name, raw in {**filed, **given}.items():
        if name == "models":
            continue
        if name not in AXES and name not in SETTINGS:
            raise unknown("option", name, [*AXES, *SETTINGS])
        try:
            if name in SETTINGS:
                settings[name] = SETTINGS[name].parse(raw)
            elif isinstance(AXES[name], KeyedAxis) and name in filed:  # a flag replaces only its own keys
                axes[name] = AXES[name].values({**parse.assignments(filed[name]), **parse.assignments(raw)})
            else:
                axes[name] = AXES[name].values(raw)
        except UsageError as error:
            raise UsageError(f"{flag(name) if name in given else f'{name} in {config}'}: {error}") from None

    if not models:
        raise UsageError(
            "name a model, as in `stepbench run mini-llama`. `stepbench models` lists the presets."
        )
    for model in models:
        if not isinstance(model, str | Path):
            raise UsageError(
                f"a model is named by text such as 'gpt2' or 'file.py:build', not a {type(model).__name__}. "
                "For a model in memory, use stepbench.measure."
            )
    specs = list(dict.fromkeys(parse_model(str(model)) for model in models))
    require_small_grid([len(specs), *map(len, axes.values())])
    request = Request(specs, axes, Settings(**settings))
    if request.settings.resume and request.settings.out is None:
        raise UsageError("--resume needs --out, the file to go on with.")
    return request


def _read_config(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(read_text(path)) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML: {summary(error, 300)}") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold lines of the form `batch: [4, 8]`.")
    known = ["models", *AXES, *SETTINGS]
    options = {}
    for key, value in content.items():
        name = parse.word(key).lstrip("-").replace("-", "_")
        name = "models" if name == "model" else name
        if name not in known:
            raise UsageError(f"{path}: {unknown('key', key, known)}")
        if value is not None:
            options[name] = parse.listed(value) if name == "models" else value
    return options
