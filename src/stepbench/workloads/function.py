"""The user's own function: `file.py:build` or `package.module:build`."""

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from stepbench.axes import attention, precision, shape
from stepbench.core.errors import UnsupportedError, UsageError, summary, unknown
from stepbench.core.files import short_digest
from stepbench.core.job import ModelFacts
from stepbench.core.model_spec import ModelSpec
from stepbench.core.results import Variant
from stepbench.workloads.structure import attention_implementation, transformers_models
from stepbench.workloads.trees import move
from stepbench.workloads.workload import Workload

_PROVIDED = (*shape.DEFAULTS, "device")
_MODEL_NAMES = ("model", "module", "net", "m")


def describe(spec: ModelSpec) -> ModelFacts:
    build_fn = _find(spec)
    named = _named_parameters(build_fn)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(build_fn).parameters.values())
    defaults = {
        name: named[name].default if isinstance(named[name].default, int | float) else stated
        for name, stated in shape.DEFAULTS.items()
        if name in named
    }
    set_keys = None if takes_any else [name for name in named if name not in _PROVIDED]
    source = getattr(_import(spec.location), "__file__", None)
    digest = short_digest(Path(source).read_bytes() if source else b"")
    return ModelFacts(digest=digest, defaults=defaults, set_keys=set_keys, is_function=True)


def require_arguments(spec: ModelSpec, overrides: dict[str, Any]) -> None:
    for name, parameter in _named_parameters(_find(spec)).items():
        if parameter.default is parameter.empty and name not in (*_PROVIDED, *overrides):
            raise UsageError(f"{spec.name} needs a value for {name}. Give it with --set {name}=VALUE.")


def build(spec: ModelSpec, variant: Variant, device: torch.device) -> Workload:
    build_fn = _find(spec)
    provided = {**{name: variant[name] for name in shape.DEFAULTS}, "device": device}
    arguments = {name: provided[name] for name in _named_parameters(build_fn) if name in provided}
    model, batch, loss_fn, factory = _unpack(spec, build_fn(**{**arguments, **variant["set"]}))

    dtype, _ = precision.dtypes(variant["precision"])
    theirs = {p.dtype for p in model.parameters() if p.is_floating_point()}
    warnings = []
    if theirs - {dtype, torch.float32}:
        had = " and ".join(sorted(str(kind).removeprefix("torch.") for kind in theirs))
        warnings.append(f"the function's {had} weights were cast for --precision {variant['precision']}.")
    cast = dtype if theirs != {dtype} else None
    for module in (model, loss_fn) if isinstance(loss_fn, nn.Module) else (model,):
        module.to(device)
        if cast:
            _cast_floats(module, cast)
    _set_attention(model, variant["attention"])
    return Workload(
        model=model,
        batch=move(batch, device, cast),
        loss_fn=loss_fn,
        make_optimizer=functools.partial(_call_factory, factory) if factory else None,
        attention=attention_implementation(model),
        warnings=warnings,
    )


def _cast_floats(model: nn.Module, dtype: torch.dtype) -> None:
    # Not `model.to(dtype)`, which also turns complex buffers, such as rotary tables, into real ones.
    {torch.float32: model.float, torch.bfloat16: model.bfloat16, torch.float16: model.half}[dtype]()


def _unpack(spec: ModelSpec, built: object) -> tuple[nn.Module, Any, Any, Any]:
    if isinstance(built, tuple | list) and len(built) in (3, 4):
        model, batch, loss_fn, factory = (*built, None)[:4]
        if isinstance(model, nn.Module) and callable(loss_fn) and (factory is None or callable(factory)):
            return model, batch, loss_fn, factory
        got = f"({', '.join(type(item).__name__ for item in built)})"
    else:
        got = f"{len(built)} items" if isinstance(built, tuple | list) else type(built).__name__
    raise UsageError(
        f"{spec.name} must return (model, batch, loss_fn), and may add a function that makes "
        f"an optimizer from the parameters. It returned {got}."
    )


def _call_factory(
    factory: Callable[..., object], model: nn.Module, weights: list[nn.Parameter]
) -> torch.optim.Optimizer:
    wants_model = next(iter(inspect.signature(factory).parameters), None) in _MODEL_NAMES
    optimizer = factory(model if wants_model else weights)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"the optimizer factory returned {type(optimizer).__name__}, not an optimizer.")
    return optimizer


def _set_attention(model: nn.Module, requested: str | None) -> None:
    name = attention.implementation(requested)
    if name is None:
        return
    found = transformers_models(model)
    if not found and name != "sdpa":
        raise UnsupportedError(
            f"--attention {name} needs a transformers model. For other models, hold SDPA to a kernel "
            "(sdpa:math, sdpa:flash) or choose in your function with --set."
        )
    for part in found:
        try:
            part.set_attn_implementation(name)
        except (ValueError, ImportError) as error:
            raise UnsupportedError(summary(error, 300)) from None
        if part.config._attn_implementation != name:  # transformers only logs this
            raise UnsupportedError(f"{type(part).__name__} cannot switch to {name} once it is built.")


def _named_parameters(build_fn: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(build_fn).parameters
    return {name: p for name, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def _find(spec: ModelSpec) -> Callable[..., Any]:
    try:
        module = _import(spec.location)
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot import {spec.name.rpartition(':')[0]}: {summary(error)}") from error
    build_fn: Callable[..., Any] | None = getattr(module, spec.function or "", None)
    if not callable(build_fn):
        own = [
            name
            for name, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == module.__name__
        ]
        raise unknown("function", spec.function, own)
    return build_fn


@functools.cache
def _import(location: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    if not location.endswith(".py"):
        return importlib.import_module(location)
    path = Path(location)
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    name = path.stem if path.stem.isidentifier() else "user_model"
    while name in sys.modules:
        name += "_"
    found = importlib.util.spec_from_file_location(name, path)
    if found is None or found.loader is None:
        raise ImportError("it is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module
