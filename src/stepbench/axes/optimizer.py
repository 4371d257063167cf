"""--optimizer, --optimizer-arg and --optimizer-impl."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

from stepbench.axes import apex
from stepbench.axes.base import ALL_BUT_UPDATE, Axis, KeyedAxis
from stepbench.axes.phases import has_update
from stepbench.core import parse
from stepbench.core.errors import UnsupportedError, UsageError, summary, unknown

if TYPE_CHECKING:
    import torch

    from stepbench.core.job import Context
    from stepbench.core.results import Row, Variant

DEFAULT = "adamw"
# Small, so that hundreds of steps on one batch leave the weights in an ordinary range.
_LEARNING_RATE = 1e-5
IMPLEMENTATIONS = ("loop", "foreach", "fused", "compiled", "apex")
_IMPL_SWITCHES = ("fused", "foreach")
_FUSED_FOR_SHARDS = ("adam", "adamw")
# A planned row's values where the user's function may bring the optimizer.
UNSET: dict[str, Any] = {"optimizer": None, "optimizer_arg": {}, "optimizer_impl": None}


def _is_left_to_the_model(context: Context) -> bool:
    return context.model.may_bring_optimizer and context.given.isdisjoint(UNSET)


def _resolve_name(value: str | None, variant: Variant, context: Context) -> str | None:
    if not has_update(variant["phases"]):
        return None
    if _is_left_to_the_model(context):
        return None  # the function may bring its own, which only the worker finds out
    return value or DEFAULT


def _resolve_args(value: dict[str, Any], variant: Variant, context: Context) -> dict[str, Any]:
    name = variant["optimizer"]
    return hyperparameters(name, value, context.facts.optimizers[name].arguments) if name else {}


def _resolve_impl(value: str | None, variant: Variant, context: Context) -> str | None:
    name = variant["optimizer"]
    if variant["compile"] == "fx":  # the graph has the fused operators in it
        value = None
    return (value or usable(context.facts.optimizers[name].implementations, variant)[0]) if name else None


def usable(known: list[str], variant: Variant) -> list[str]:
    """Those implementations of the row's optimizer that take its weights. Few fused kernels take shards."""
    lacks_fused = variant["parallel"] == "fsdp" and variant["optimizer"] not in _FUSED_FOR_SHARDS
    return [one for one in known if not (one == "fused" and lacks_fused)]


def _impl_candidates(context: Context) -> list[str | None]:
    """None is each optimizer's own default. A function's optimizer is left as it is."""
    if _is_left_to_the_model(context):
        return []
    known = [facts.implementations for facts in context.facts.optimizers.values()]
    wanted = ["foreach", *["compiled"] * any("fused" not in one for one in known)]
    return [None, *(name for name in wanted if any(name in one[1:] for one in known))]


def _pointless_impl(value: str | None, row: Row) -> str | None:
    """Noise alone would choose it. The default stays worth a trial, since it needs no explaining."""
    is_bypassed = value is not None and "update" in row.observed.get("techniques", ())
    return "compile_step updates with a kernel of its own" if is_bypassed else None


def _parse_args(raw: object) -> dict[str, list[Any]]:
    by_key = parse.assignments(raw)
    for key in _IMPL_SWITCHES:
        if key in by_key:
            raise UsageError(f"choose {key} with --optimizer-impl {key}.")
    # In Python and YAML, betas=(0.9, 0.95) is one pair and not two values to try.
    for key in ("betas", "etas", "step_sizes"):
        if key in by_key and all(isinstance(value, int | float) for value in by_key[key]):
            by_key[key] = [by_key[key]]
    return by_key


AXIS = Axis(
    name="optimizer",
    metavar="NAME",
    help="adamw (default), adam, sgd, or another of torch.optim",
    parse=parse.word,
    resolve=_resolve_name,
    preserves=lambda one, other: ALL_BUT_UPDATE,
    self_explaining=True,
)

ARG = KeyedAxis(
    name="optimizer_arg",
    metavar="KEY=V",
    help="a hyperparameter; repeatable (default: torch's, but lr=1e-5, and momentum=0.9 for SGD)",
    parse=_parse_args,
    default={},
    resolve=_resolve_args,
    preserves=lambda one, other: ALL_BUT_UPDATE,
)

IMPL = Axis(
    name="optimizer_impl",
    metavar="IMPL",
    help="loop, foreach, fused, compiled, apex (default: fused where it exists)",
    parse=parse.choice(IMPLEMENTATIONS, {"for-loop": "loop"}),
    resolve=_resolve_impl,
    candidates=_impl_candidates,
    pointless=_pointless_impl,
    self_explaining=True,
)


def hyperparameters(name: str, given: Mapping[str, Any], accepted: Collection[str]) -> dict[str, Any]:
    """Our defaults under the user's values. A key is for those of the grid's optimizers that take it."""
    defaults = {"lr": _LEARNING_RATE, **({"momentum": 0.9} if name == "sgd" else {})}
    return {key: value for key, value in {**defaults, **given}.items() if key in accepted}


def find_class(name: str) -> Any:
    import torch

    classes = {
        key.lower(): value
        for key, value in vars(torch.optim).items()
        if isinstance(value, type) and torch.optim.Optimizer in value.__mro__[1:]
    }
    if name not in classes:
        raise unknown("optimizer", name, sorted(classes))
    return classes[name]


def arguments(name: str) -> list[str]:
    names = inspect.signature(find_class(name)).parameters
    return [key for key in names if key not in ("params", *_IMPL_SWITCHES)]


def implementations(name: str, device: torch.device) -> list[str]:
    """torch's own that exist on the device, with the default first."""
    names = inspect.signature(find_class(name)).parameters
    fused = ["fused"] if "fused" in names and _fused_runs(name, device) else []
    foreach = ["foreach"] if "foreach" in names else []
    return fused + (["loop", *foreach] if device.type == "cpu" else [*foreach, "loop"])


def all_implementations(name: str, device: torch.device) -> list[str]:
    return [*implementations(name, device), "compiled", *([] if apex.obstacle(name, device) else ["apex"])]


def _fused_runs(name: str, device: torch.device) -> bool:
    import torch

    if name in ("adam", "adamw", "sgd"):
        return True
    # Others have had a fused kernel for some devices only, which no signature shows.
    weight = torch.zeros(1, device=device, requires_grad=True)
    weight.grad = torch.zeros_like(weight)
    try:
        find_class(name)([weight], fused=True).step()
    except RuntimeError:
        return False
    return True


def weights_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def require_plain_step(cls: Any) -> None:
    closure = inspect.signature(cls.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise UnsupportedError(
            f"{cls.__name__} runs the model itself, through a closure, which is not supported."
        )


def build(
    parameters: Iterable[torch.Tensor],
    name: str,
    args: Mapping[str, Any],
    impl: str,
    device: torch.device,
    cuda_graphs: bool = False,
) -> torch.optim.Optimizer:
    """`cuda_graphs` is for a compiled optimizer whose gradients keep their addresses."""
    import torch

    cls, available = find_class(name), implementations(name, device)
    require_plain_step(cls)
    keywords = {key: tuple(value) if isinstance(value, list) else value for key, value in args.items()}
    for key, value in args.items():  # as text, "no" would be true
        if isinstance(value, str) and isinstance(inspect.signature(cls).parameters[key].default, bool):
            raise UsageError(f"{cls.__name__}'s {key} must be true or false, not {value!r}.")
    if impl == "apex":
        if obstacle := apex.obstacle(name, device):
            raise UnsupportedError(obstacle)
    elif impl == "compiled":
        if "lr" in keywords:  # a float would be built into the code, so that no scheduler could change it
            keywords["lr"] = torch.tensor(float(args["lr"]), device=device)
        if device.type == "cuda" and "capturable" in arguments(name):
            keywords["capturable"] = True
    elif impl not in available:
        raise UnsupportedError(
            f"{cls.__name__} has no {impl} implementation here, only {', '.join(available)}."
        )
    elif impl == "fused":
        keywords["fused"] = True
    elif "foreach" in available:  # named even for the loop: left to itself, torch picks foreach on CUDA
        keywords["foreach"] = impl == "foreach"

    try:
        built = cls(parameters, **keywords)
    except (TypeError, ValueError, IndexError) as error:
        with contextlib.suppress(TypeError, ValueError, IndexError):
            cls([torch.zeros(2, 2, device=device)], **keywords)
            raise UnsupportedError(f"{cls.__name__} cannot take these tensors: {summary(error)}") from None
        raise UsageError(f"{cls.__name__} rejects {dict(args)}: {summary(error)}") from None
    if impl == "compiled":
        built.step = torch.compile(built.step, mode="reduce-overhead" if cuda_graphs else "default")
    return cast("torch.optim.Optimizer", apex.like(built, name) if impl == "apex" else built)


def call_of(optimizer: torch.optim.Optimizer, args: Mapping[str, Any], impl: str) -> dict[str, Any]:
    """The class and keywords that make the same one as `build` did."""
    cls, defaults = type(optimizer), optimizer.defaults
    if impl == "apex":
        taken = inspect.signature(cls).parameters
        keywords = {key: value for key, value in (defaults | vars(optimizer)).items() if key in taken}
        return {"class": f"apex.optimizers.{cls.__name__}", "keywords": keywords}
    switches = {key: defaults[key] for key in _IMPL_SWITCHES if defaults.get(key) is not None}
    switches |= {"capturable": True} if defaults.get("capturable") else {}
    return {"class": f"torch.optim.{cls.__name__}", "keywords": {**args, **switches}}


def describe(optimizer: torch.optim.Optimizer, device: torch.device) -> dict[str, Any]:
    """The three axes' values for an optimizer that the user made."""
    group = optimizer.param_groups[0]
    if group.get("fused"):
        impl = "fused"
    elif "foreach" not in group or not type(optimizer).__module__.startswith("torch.optim"):
        impl = None
    elif group["foreach"] is None:
        impl = "foreach" if device.type == "cuda" and group.get("fused") is None else "loop"
    else:
        impl = "foreach" if group["foreach"] else "loop"

    def plain(value: object) -> bool:
        return (
            all(map(plain, value))
            if isinstance(value, list | tuple)
            else isinstance(value, int | float | str)
        )

    args = {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in group.items()
        if key in optimizer.defaults and key not in _IMPL_SWITCHES and plain(value)
    }
    return {"optimizer": type(optimizer).__name__.lower(), "optimizer_arg": args, "optimizer_impl": impl}
