"""Keeping a script from uploading to the Hugging Face Hub, and from starting a run in a tracker."""

import functools
import importlib.machinery
import os
import sys
from typing import Any

from stepbench.script.imports import after_import

# These are replaced by modules that accept any call and do nothing. W&B has a mode for that, in which its
# config still works. TensorBoard only writes files.
_TRACKERS = frozenset(
    {"aim", "clearml", "codecarbon", "comet_ml", "dagshub", "dvclive", "mlflow", "neptune"}
    | {"neptune_scale", "swanlab", "trackio"}
)
_HUB_API = "huggingface_hub.hf_api"
_CHANGING = (  # the start of each HfApi method that changes something on the Hub
    *("add_", "batch_", "comment_", "copy_", "create_", "delete_", "duplicate_", "merge_", "move_"),
    *("permanently_", "preupload_", "rename_", "super_squash_", "sync_", "update_", "upload_"),
)


def silence_services() -> None:
    os.environ["WANDB_MODE"] = "disabled"
    after_import("wandb", _disable_wandb)
    after_import(_HUB_API, _disable_uploads)
    sys.meta_path.insert(0, _InertTrackers())


def _disable_wandb() -> None:
    """The script may name a mode of its own, which would override the environment's."""
    wandb: Any = sys.modules["wandb"]
    if init := getattr(wandb, "init", None):  # a folder of earlier runs is also called wandb
        wandb.init = functools.wraps(init)(
            lambda *args, **kwargs: init(*args, **kwargs | {"mode": "disabled"})
        )
        wandb.login = lambda *_, **__: True


def _disable_uploads() -> None:
    from unittest import mock

    def pretend(*args: Any, **kwargs: Any) -> Any:
        named = kwargs.get("repo_id") or next((value for value in args if isinstance(value, str)), None)
        return mock.MagicMock(repo_id=named)

    module: Any = sys.modules[_HUB_API]
    for name in [name for name in vars(module.HfApi) if name.startswith(_CHANGING)]:
        setattr(module.HfApi, name, pretend)
        if name in vars(module):
            setattr(module, name, pretend)


class _InertTrackers:
    """An import hook that gives a stand-in for each installed tracker, and for all of its submodules."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        package = name.partition(".")[0]
        real = importlib.machinery.PathFinder.find_spec(package) if package in _TRACKERS else None
        if not (real and real.origin and "-packages" in real.origin):  # the user's own `aim.py` stays
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> Any:
        from importlib import metadata
        from unittest import mock

        versions = (found.version for found in metadata.distributions(name=spec.name))
        return mock.MagicMock(name=spec.name, __version__=next(versions, "0"), __all__=[])

    def exec_module(self, module: object) -> None:
        """There is nothing to run."""
