"""Keep a script from downloading a model's checkpoints from the Hub. Other files load as usual."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from stepbench.base.errors import UnsupportedError
from stepbench.script.imports import after_import

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack", ".ot")


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function by `wrapper(call, arguments)`. It may change the arguments before `call()`."""
    function = getattr(owner, name)
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        return wrapper(lambda: function(**given), given)

    setattr(owner, name, call)


def guard_hub() -> None:
    def guard(module: str, name: str, wrapper: Callable[..., str]) -> None:
        after_import(module, lambda: around(sys.modules[module], name, wrapper))

    guard("huggingface_hub.file_download", "hf_hub_download", _only_if_cached)
    guard("huggingface_hub._snapshot_download", "snapshot_download", _without_checkpoints)


def _fetches_model(given: dict[str, Any]) -> bool:
    return given.get("repo_type") in (None, "model") and not given.get("local_files_only")


def _only_if_cached(call: Callable[[], str], given: dict[str, Any]) -> str:
    if not (_fetches_model(given) and given["filename"].endswith(_SUFFIXES)):
        return call()
    given.update(local_files_only=True, force_download=False)
    try:
        return call()
    except FileNotFoundError:
        raise UnsupportedError(
            f"the script asks for {given['filename']} of {given['repo_id']}, and an estimate downloads no "
            "weights. Download that file first."
        ) from None


def _without_checkpoints(call: Callable[[], str], given: dict[str, Any]) -> str:
    if _fetches_model(given):
        own = given.get("ignore_patterns") or []
        ours = [f"*{suffix}" for suffix in _SUFFIXES]
        given["ignore_patterns"] = [*([own] if isinstance(own, str) else own), *ours]
    return call()
