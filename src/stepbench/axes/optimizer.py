"""--optimizer, --optimizer-arg and --optimizer-impl."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from stepbench.axes import apex
from stepbench.axes.base import ALL_BUT_UPDATE, NOTHING, Axis, KeyedAxis
from stepbench.axes.phases import has_update
from stepbench.base import parse
from stepbench.base.errors import UnsupportedError, UsageError, summary, unknown
from stepbench.base.extras import import_extra

if TYPE_CHECKING:
    import torch

    from stepbench.results.row import Row, Variant
    from stepbench.spec.job import Context

DEFAULT = "adamw"
ADAMW_8BIT = "adamw-8bit"
MUON, BESIDE_MUON = "muon", "adamw"  # the second updates all but the hidden matrices
# Each optimizer that computes another's update less exactly, with that other.
APPROXIMATED = {ADAMW_8BIT: "adamw"}
# Small, so that hundreds of steps on one batch leave the parameters in an ordinary range.
_LEARNING_RATE = 1e-5
IMPLEMENTATIONS = ("loop", "foreach", "fused", "compiled", "apex")
_IMPL_FLAGS = ("fused", "foreach")
# AdamW8bit ignores or rejects the first two. Paged state is outside the allocator, so no peak would count it.
_NOT_FOR_8BIT = ("args", "optim_bits", "is_paged")
_FUSED_FOR_SHARDS = ("adam", "adamw")
_TUPLES = ("betas", "etas", "step_sizes", "ns_coefficients")
# A planned row's values where the user's function may bring the optimizer.
UNSET: dict[str, Any] = {"optimizer": None, "optimizer_arg": {}, "optimizer_impl": None}


def _is_left_to_the_model(context: Context) -> bool:
    """Whether the model may bring its own optimizer, and no flag overrides it. Only the worker finds out."""
    return context.model.may_bring_optimizer and context.given.isdisjoint(UNSET)


def _resolve_name(value: str | None, variant: Variant, context: Context) -> str | None:
    if not has_update(variant["phases"]) or _is_left_to_the_model(context):
        return None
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
    """Return the implementations that accept the row's parameters.

    Few fused kernels accept FSDP2's shards.
    """
    lacks_fused = variant["parallel"] == "fsdp" and variant["optimizer"] not in _FUSED_FOR_SHARDS
    return [impl for impl in known if not (impl == "fused" and lacks_fused)]


def _impl_candidates(context: Context) -> list[str | None]:
    """Return the implementations for `tune` to try. None means each optimizer's default.

    An optimizer that the user's function brings is not tuned.
    """
    if _is_left_to_the_model(context):
        return []
    known = [facts.implementations for facts in context.facts.optimizers.values()]
    wanted = ["foreach"] if all("fused" in impls for impls in known) else ["foreach", "compiled"]
    return [None, *(name for name in wanted if any(name in impls[1:] for impls in known))]


def _pointless_impl(value: str | None, row: Row) -> str | None:
    """Return why trying this implementation cannot change the row's step, or None if it can.

    Only noise could make it win. The default is still tried, because it is the simplest to recommend.
    """
    is_bypassed = value is not None and "update" in row.observed.get("techniques", ())
    return "compile_step updates with a kernel of its own" if is_bypassed else None


def _parse_args(raw: object) -> dict[str, list[Any]]:
    by_key = parse.assignments(raw)
    for key, values in by_key.items():
        if key in _IMPL_FLAGS:
            raise UsageError(f"choose {key} with --optimizer-impl {key}.")
        # In Python and YAML, betas=(0.9, 0.95) is one pair and not two values to try.
        if key.rpartition(".")[2] in _TUPLES and all(isinstance(value, int | float) for value in values):
            by_key[key] = [values]
    return by_key


AXIS = Axis(
    name="optimizer",
    metavar="NAME",
    help="adamw (default), adamw-8bit, muon (with AdamW), sgd, or any other class in torch.optim",
    parse=parse.word,
    resolve=_resolve_name,
    preserves=lambda value, other: ALL_BUT_UPDATE,
    approximates=lambda value, exact: (
        frozenset({"update"}) if (value, exact) in APPROXIMATED.items() else NOTHING
    ),
    self_explaining=True,
)

ARG = KeyedAxis(
    name="optimizer_arg",
    metavar="KEY=V",
    help="an optimizer hyperparameter; repeatable (default: torch's, but lr=1e-5, and momentum=0.9 for SGD)",
    parse=_parse_args,
    default={},
    resolve=_resolve_args,
    preserves=lambda value, other: ALL_BUT_UPDATE,
)

IMPL = Axis(
    name="optimizer_impl",
    metavar="IMPL",
    help="optimizer implementation: loop, foreach, fused, compiled, apex (default: fused where it exists)",
    parse=parse.choice(IMPLEMENTATIONS, {"for-loop": "loop"}),
    resolve=_resolve_impl,
    candidates=_impl_candidates,
    pointless=_pointless_impl,
    self_explaining=True,
)


def hyperparameters(name: str, given: Mapping[str, Any], accepted: Collection[str]) -> dict[str, Any]:
    """Merge the user's values into stepbench's defaults, keeping only the keys that this optimizer takes."""
    defaults = {"lr": _LEARNING_RATE, **({"momentum": 0.9} if name == "sgd" else {})}
    return {key: value for key, value in {**defaults, **given}.items() if key in accepted}


def find_class(name: str) -> Any:
    import torch

    if name == ADAMW_8BIT:
        return import_extra("bitsandbytes", f"--optimizer {name}", UnsupportedError).optim.AdamW8bit
    classes = {
        key.lower(): value
        for key, value in vars(torch.optim).items()
        if isinstance(value, type) and torch.optim.Optimizer in value.__mro__[1:]
    }
    if name not in classes:
        raise unknown("optimizer", name, sorted([*classes, ADAMW_8BIT]))
    return classes[name]


def arguments(name: str) -> list[str]:
    """Return the keys that --optimizer-arg takes for this optimizer."""
    if name != MUON:
        return _class_arguments(name)
    keys = [(part, key) for part in (MUON, BESIDE_MUON) for key in _class_arguments(part)]
    return [*dict.fromkeys(key for _, key in keys), *(f"{part}.{key}" for part, key in keys)]


def _class_arguments(name: str) -> list[str]:
    hidden = ("params", *_IMPL_FLAGS, *(_NOT_FOR_8BIT if name == ADAMW_8BIT else ()))
    return [key for key in inspect.signature(find_class(name)).parameters if key not in hidden]


def split_arguments(name: str, args: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the hyperparameters of each class that this optimizer consists of, by the class's name.

    A plain key goes to every class that takes it. One such as `adamw.lr` goes to that class alone, and wins.
    """
    shares = {}
    for part in (MUON, BESIDE_MUON) if name == MUON else (name,):
        taken = _class_arguments(part)
        shares[part] = {key: value for key, value in args.items() if key in taken}
        shares[part] |= {key: args[f"{part}.{key}"] for key in taken if f"{part}.{key}" in args}
    return shares


def implementations(name: str, device: torch.device) -> list[str]:
    """Return the optimizer's own implementations that work on the device, with the default first."""
    names = inspect.signature(find_class(name)).parameters
    fused = ["fused"] if "fused" in names and _fused_runs(name, device) else []
    foreach = ["foreach"] if "foreach" in names else []
    return fused + (["loop", *foreach] if device.type == "cpu" else [*foreach, "loop"])


def all_implementations(name: str, device: torch.device) -> list[str]:
    if name == ADAMW_8BIT:
        return implementations(name, device)
    extras = ["compiled"] if apex.unsupported_reason(name, device) else ["compiled", "apex"]
    return implementations(name, device) + extras


def _fused_runs(name: str, device: torch.device) -> bool:
    import torch

    if name in ("adam", "adamw", "sgd"):
        return True
    # Others have had a fused kernel for some devices only, which no signature shows.
    param = torch.zeros(1, device=device, requires_grad=True)
    param.grad = torch.zeros_like(param)
    try:
        find_class(name)([param], fused=True).step()
    except RuntimeError:
        return False
    return True


def params_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def require_plain_step(cls: Any) -> None:
    """Reject an optimizer whose `step` requires a closure, such as LBFGS."""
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
    """Build one optimizer class with the given implementation.

    `cuda_graphs` lets a compiled optimizer use CUDA graphs, for which its gradients must keep their
    addresses.
    """
    import torch

    cls, available = find_class(name), implementations(name, device)
    require_plain_step(cls)
    keywords = {key: tuple(value) if isinstance(value, list) else value for key, value in args.items()}
    for key, value in args.items():  # as text, "no" would be true
        if isinstance(value, str) and isinstance(inspect.signature(cls).parameters[key].default, bool):
            raise UsageError(f"{cls.__name__}'s {key} must be true or false, not {value!r}.")
    if impl == "apex":
        if reason := apex.unsupported_reason(name, device):
            raise UnsupportedError(reason)
    elif impl == "compiled" and name != ADAMW_8BIT:
        if "lr" in keywords:  # a float would be built into the code, so that no scheduler could change it
            keywords["lr"] = torch.tensor(float(args["lr"]), device=device)
        if device.type == "cuda" and "capturable" in _class_arguments(name):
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
    return cast("torch.optim.Optimizer", apex.equivalent_of(built, name) if impl == "apex" else built)


def keep_state_in_fp32(optimizer: Any, params: Iterable[torch.Tensor]) -> None:
    """Have bitsandbytes keep 32-bit state for these parameters, as Trainer does for embeddings."""
    for param in params:
        optimizer.mng.override_config(param, "optim_bits", 32)
        # That table is global and keyed by id, which a later model's parameter could get.
        weakref.finalize(optimizer, optimizer.mng.pid2config.pop, id(param), None)


def call_of(optimizer: torch.optim.Optimizer, args: Mapping[str, Any], impl: str) -> dict[str, Any]:
    """Return the class and keywords that reconstruct an optimizer made by `build`."""
    cls, defaults = type(optimizer), optimizer.defaults
    if impl == "apex":
        taken = inspect.signature(cls).parameters
        keywords = {key: value for key, value in (defaults | vars(optimizer)).items() if key in taken}
        return {"class": f"apex.optimizers.{cls.__name__}", "keywords": keywords}
    flags = {key: defaults[key] for key in _IMPL_FLAGS if defaults.get(key) is not None}
    flags |= {"capturable": True} if defaults.get("capturable") else {}
    library = cls.__module__.partition(".")[0]
    return {"class": f"{library}.optim.{cls.__name__}", "keywords": {**args, **flags}}


def describe(optimizer: torch.optim.Optimizer, device: torch.device) -> dict[str, Any]:
    """Return the values of the three optimizer axes for an optimizer that the user made."""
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
        if isinstance(value, list | tuple):
            return all(map(plain, value))
        return isinstance(value, int | float | str)

    args = {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in group.items()
        if key in optimizer.defaults and key not in _IMPL_FLAGS and plain(value)
    }
    return {"optimizer": type(optimizer).__name__.lower(), "optimizer_arg": args, "optimizer_impl": impl}


def describe_several(optimizers: Sequence[torch.optim.Optimizer], device: torch.device) -> dict[str, Any]:
    """Like `describe`, for one or more optimizers: `muon+adamw`, with keys such as `adamw.lr`."""
    found = [describe(optimizer, device) for optimizer in optimizers]
    if len(found) == 1:
        return found[0]
    names, impls = [one["optimizer"] for one in found], {one["optimizer_impl"] for one in found}
    prefixes = [f"{name}{number}" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]
    args = {
        f"{prefix}.{key}": value
        for prefix, one in zip(prefixes, found, strict=True)
        for key, value in one["optimizer_arg"].items()
    }
    impl = impls.pop() if len(impls) == 1 else None
    return {"optimizer": "+".join(names), "optimizer_arg": args, "optimizer_impl": impl}
