"""From flags, keyword arguments or a config file to a checked request."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepbench.axes import AXES
from stepbench.axes.base import KeyedAxis
from stepbench.axes.optimizer import IMPLEMENTATIONS
from stepbench.axes.phases import OPTIMIZER_ALONE
from stepbench.core import gpus, parse
from stepbench.core.errors import UsageError, unknown
from stepbench.core.limits import require_small_grid
from stepbench.core.model_list import expand
from stepbench.core.model_spec import ModelSpec
from stepbench.core.settings import SETTINGS, Settings, flag
from stepbench.study.commands import AXES_OF, SETTINGS_OF, Command
from stepbench.study.config_file import read_config

_OWN_DEFAULTS: dict[str, dict[str, list[Any]]] = {
    "optim": {"phases": [OPTIMIZER_ALONE], "optimizer_impl": list(IMPLEMENTATIONS)},
    "graph": {"compile": ["fx"]},
}


@dataclass(frozen=True)
class Request:
    command: Command
    models: list[ModelSpec]
    axes: dict[str, list[Any]]  # only those that the user named
    settings: Settings
    auto_batch: bool = False
    named: tuple[str, ...] = ()  # the MODEL arguments, before lists were expanded

    @property
    def target(self) -> gpus.Target | None:
        """The GPU to pretend."""
        return (
            gpus.target(self.settings.gpu, self.settings.gpu_memory) if self.command == "estimate" else None
        )

    @property
    def starts_ranks(self) -> bool:
        return self.command in ("run", "profile") and self.values("parallel") != ["none"]

    def values(self, axis: str) -> list[Any]:
        usual = _OWN_DEFAULTS.get(self.command, {}).get(axis)
        if axis == "parallel" and self.settings.min_gpus:
            usual = ["fsdp"]
        return self.axes.get(axis, usual or [AXES[axis].default])


def make_request(models: Sequence[object], options: Mapping[str, Any], command: Command = "run") -> Request:
    """Options that are None count as not given. Those given win over the `config` file's."""
    given = {name: value for name, value in options.items() if value is not None}
    config = given.pop("config", None)
    known = [*AXES_OF[command], *SETTINGS_OF[command]]
    filed = read_config(parse.path(config), ["models", *known]) if config is not None else {}
    models = models or _filed_models(filed.get("models"))

    axes: dict[str, list[Any]] = {}
    settings: dict[str, Any] = {}
    batch = {**filed, **given}.get("batch")
    auto_batch = (
        command == "tune" and batch is not None and list(map(parse.word, parse.listed(batch))) == ["auto"]
    )
    for name, raw in {**filed, **given}.items():
        if name == "models" or (name == "batch" and auto_batch):
            continue
        if name not in known:
            raise unknown("option", name, known)
        try:
            if name in SETTINGS:
                settings[name] = SETTINGS[name].parse(raw)
            elif isinstance(AXES[name], KeyedAxis) and name in filed:  # a flag replaces only its own keys
                axes[name] = AXES[name].values({**parse.assignments(filed[name]), **parse.assignments(raw)})
            else:
                axes[name] = AXES[name].values(raw)
            parse.require_text(settings.get(name, axes.get(name)))
        except UsageError as error:
            raise UsageError(f"{flag(name) if name in given else f'{name} in {config}'}: {error}") from None

    if not models:
        raise UsageError(
            f"name a model, as in `stepbench {command} mini-llama`. `stepbench models` lists the presets."
        )
    for model in models:
        if not isinstance(model, str | Path):
            raise UsageError(
                f"a model is named by text such as 'gpt2' or 'file.py:build', not a {type(model).__name__}. "
                "For a model in memory, use stepbench.measure."
            )
    specs = list(dict.fromkeys(spec for model in models for spec in expand(str(model))))
    for spec in specs:
        parse.require_text(spec.location)
    require_small_grid([len(specs), *map(len, axes.values())])
    request = Request(command, specs, axes, Settings(**settings), auto_batch, tuple(map(str, models)))
    if command == "tune":
        _require_one_job(request)
    if command == "profile":
        _require_one_variant(request)
    if request.values("parallel") == ["none"] and request.values("world_size") != [1]:
        raise UsageError("--world-size needs --parallel ddp or --parallel fsdp.")
    if request.settings.resume and request.settings.out is None:
        raise UsageError("--resume needs --out, the file to go on with.")
    _require_one_search(request)
    _require_models_unharmed(request)
    return request


def _require_models_unharmed(request: Request) -> None:
    """An output would replace the file between one row and the next."""
    outputs = {name: getattr(request.settings, name) for name in ("out", "emit", "trace")}
    written = {os.path.realpath(path): f"{flag(name)} {path}" for name, path in outputs.items() if path}
    for spec in request.models if written else ():
        file = Path(spec.location, "config.json" if spec.kind == "folder" else "")
        if file.is_absolute() and (output := written.get(os.path.realpath(file))):
            raise UsageError(f"{output} is the file of the model {spec.name}. Name another.")


def _filed_models(given: object) -> list[Any]:
    """A folder may be named 1000."""
    return [str(one) if type(one) is int else one for one in parse.listed(given)] if given else []


def _require_one_search(request: Request) -> None:
    settings = request.settings
    searches = [flag(name) for name in ("max_batch", "min_gpus") if getattr(settings, name)]
    if searches and not (settings.gpu or settings.gpu_memory):
        raise UsageError(f"{searches[0]} needs --gpu or --gpu-memory.")
    if len(searches) > 1:
        raise UsageError("give --min-gpus first, and then --max-batch with the --world-size that it finds.")
    if settings.min_gpus and "world_size" in request.axes:
        raise UsageError("--min-gpus finds the world size, so leave out --world-size.")


def _require_one_job(request: Request) -> None:
    fixed = [
        name for name in request.axes if (AXES[name].separates and name != "batch") or name == "memory_budget"
    ]
    several, settings = [flag(name) for name in fixed if len(request.axes[name]) > 1], request.settings
    if several or len(request.models) > 1:
        raise UsageError(f"tune takes one {f'value for {several[0]}' if several else 'model'}.")
    if settings.global_batch and "accumulate" in request.axes:
        raise UsageError("--global-batch sets the accumulation, so leave out --accumulate.")
    if settings.train_steps and settings.objective == "memory":
        raise UsageError("--train-steps counts time, which --objective memory does not.")


def _require_one_variant(request: Request) -> None:
    several = [flag(name) for name, values in request.axes.items() if len(values) > 1]
    if several or len(request.models) > 1:
        what = f"value for {several[0]}" if several else "model"
        raise UsageError(f"profile takes one {what}. `stepbench run --trace DIR` traces each row of a grid.")
