"""What the results keep of a request, so that it can be made again."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from stepbench.axes import AXES
from stepbench.axes.base import KeyedAxis, distinct
from stepbench.axes.command_line import axis_words
from stepbench.core.settings import Settings, flag
from stepbench.study.commands import SETTINGS_OF
from stepbench.study.request import Request

# They say where the results go, and nothing of what is measured.
_NOT_SAVED = ("out", "emit", "trace", "memory_snapshot", "resume", "dry_run", "wandb")


def saved_settings(request: Request) -> dict[str, Any]:
    return {
        name: value
        for name, value in dataclasses.asdict(request.settings).items()
        if name in SETTINGS_OF[request.command] and name not in _NOT_SAVED
    }


def command_line(request: Request) -> list[str]:
    axes = {name: _to_compare(name, values) for name, values in request.axes.items()}
    if request.auto_batch:
        axes["batch"] = "auto"
    settings = unusual_words(request.settings, saved_settings(request))
    return ["stepbench", request.command, *request.named, *axis_words(axes), *settings]


def unusual_words(settings: Settings, names: Iterable[str]) -> list[str]:
    """The flags for those that differ from their defaults."""
    values = {name: getattr(settings, name) for name in names}
    return setting_words({name: value for name, value in values.items() if value != getattr(Settings, name)})


def setting_words(settings: Mapping[str, Any]) -> list[str]:
    return [
        word
        for name, value in settings.items()
        if value is not None
        for word in ([flag(name)] if value is True else [flag(name), str(value).removesuffix(".0")])
    ]


def _to_compare(name: str, values: list[Any]) -> Any:
    if isinstance(AXES[name], KeyedAxis):
        return {key: tuple(distinct(value[key] for value in values)) for key in values[0]}
    return any(values) if AXES[name].metavar is None else tuple(values)
