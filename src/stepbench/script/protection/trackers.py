"""Keeping experiment trackers from starting a run.

W&B has a mode for that. The others' switches are missing, or yield to the script's own arguments, so each is
replaced by a module that accepts any call. TensorBoard only writes files.
"""

import os
import sys
import types
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from typing import Any

from stepbench.script.protection.native import patch

_REPLACED = frozenset(
    {"aim", "clearml", "codecarbon", "comet_ml", "dagshub", "dvclive", "litlogger", "mlflow", "neptune"}
    | {"neptune_scale", "swanlab", "trackio"}
)
_DISTRIBUTION_ENDINGS = ("", "-skinny", "-client")
_RETURN_THEIR_ARGUMENT = ("connect", "connect_configuration")  # ClearML's, for hyperparameters
_ANY_LIMIT = 1000  # for constants such as MLflow's MAX_PARAMS_TAGS_PER_BATCH


def silence_trackers() -> None:
    os.environ["WANDB_MODE"] = "disabled"
    patch("wandb", "init", lambda init, *args, **kwargs: init(*args, **kwargs | {"mode": "disabled"}))
    patch("wandb", "login", lambda *_, **__: True)
    for name in ("sweep", "agent"):
        patch("wandb", name, _refuse_sweep)
    sys.meta_path.insert(0, _Finder())


def _refuse_sweep(*_: object, **__: object) -> None:
    raise RuntimeError("a W&B sweep would get runs from the measurement. Measure the script without it.")


class _Config(dict[str, Any]):
    """The `config` that the script gave to `init`, and reads its hyperparameters from."""

    __setattr__ = dict.__setitem__

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def update(self, values: Any = (), /, **_: Any) -> None:  # type: ignore[override]
        super().update(getattr(values, "__dict__", None) or values or ())


class _Inert(types.ModuleType):
    """Any module, class, function or object of a tracker.

    Unlike a `Mock`, it keeps no argument, which would hold on to the GPU's memory. It is no number either:
    a script that takes one from the tracker's server fails, and is not measured with a wrong one.
    """

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and not name.startswith("__internal_api"):  # Comet's, for integrations
            raise AttributeError(name)
        if name == "keys":  # `Config(**inert)` would silently be the default configuration
            raise AttributeError(name)
        if name.startswith("MAX_"):
            return _ANY_LIMIT
        setattr(self, name, child := _Inert(f"{self.__name__}.{name}"))
        return child

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        package, name = self.__name__.partition(".")[0], self.__name__.rpartition(".")[2]
        if name in _RETURN_THEIR_ARGUMENT and (args or kwargs):
            return args[0] if args else kwargs.get("mutable", kwargs.get("configuration"))
        if name == "running_locally":  # otherwise Trainer takes the model's configuration from ClearML
            return True
        if len(args) == 1 and isinstance(args[0], types.FunctionType):  # it is used as a decorator
            return args[0]
        if name == "init" and package in sys.modules:
            config = self.result.config = vars(sys.modules[package])["config"] = _Config()
            config.update(kwargs.get("config") if not isinstance(kwargs.get("config"), str) else None)
        return kwargs.get("default", self.result)

    def __getitem__(self, _: object) -> Any:
        return self.item

    def __setitem__(self, *_: object) -> None:
        """Nothing is kept."""

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __len__(self) -> int:
        """It is false, which ends a loop such as `while mlflow.active_run()`."""
        return 0

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: object) -> None:
        """An exception passes through."""

    def __fspath__(self) -> str:
        """A run's name or id often names its output folder."""
        return "disabled"

    __str__ = __fspath__

    def __add__(self, other: object) -> str:
        return f"{self}{other}"

    def __radd__(self, other: object) -> str:
        return f"{other}{self}"

    def __or__(self, _: object) -> Any:
        """As in an annotation."""
        return Any

    __ror__ = __or__

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, _Inert)

    def __mro_entries__(self, _: object) -> tuple[type, ...]:
        return (type("Tracker", (), {"__init__": lambda *_, **__: None}),)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Inert, (self.__name__,)


class _Finder:
    """An import hook that gives a stand-in for each installed tracker, and for all of its submodules."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if package not in _REPLACED:
            return None
        is_replaced = isinstance(sys.modules.get(package), _Inert) if name != package else _version(package)
        return ModuleSpec(name, self, is_package=True) if is_replaced else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> _Inert:
        module = _Inert(spec.name)
        vars(module).update(__version__=_version(spec.name.partition(".")[0]), __all__=[])
        return module

    def exec_module(self, module: object) -> None:
        """There is nothing to run."""


def _version(package: str) -> str | None:
    """The installed tracker's version. None if there is none, or if the script's folder has its own `aim`."""
    from importlib import metadata
    from importlib.machinery import PathFinder

    if (own := PathFinder.find_spec(package, [os.path.dirname(sys.argv[0]) or "."])) and own.origin:
        return None
    found = (each for end in _DISTRIBUTION_ENDINGS for each in metadata.distributions(name=package + end))
    return next((each.version for each in found), None)
