"""Dropping a script's uploads to the Hugging Face Hub. Downloads and queries work."""

import inspect
import sys
from typing import Any

from stepbench.script.imports import after_import
from stepbench.script.protection.native import patch

_API = "huggingface_hub.hf_api"
# The methods of HfApi that only read. One that a later release adds counts as an upload.
_READING_STARTS = (
    *("_", "auth_", "download_", "fetch_", "get_", "inspect_", "list_", "parse_", "read_", "resolve_"),
    *("run_as_future", "search_", "verify_", "wait_", "whoami"),
)
_READING_ENDS = ("_download", "_exists", "_info")
# These would fail on reading from the repository that they believe they have just created.
_PUSHERS = [
    ("transformers.utils.hub", "PushToHubMixin"),
    ("diffusers.utils.hub_utils", "PushToHubMixin"),
    ("datasets.arrow_dataset", "Dataset"),
    ("datasets.dataset_dict", "DatasetDict"),
]


def drop_uploads() -> None:
    after_import(_API, _replace_methods)
    for module, owner in _PUSHERS:
        patch(module, f"{owner}.push_to_hub", _pretend)


def _replace_methods() -> None:
    module: Any = sys.modules[_API]
    for name, method in list(vars(module.HfApi).items()):
        if inspect.isfunction(method) and not (
            name.startswith(_READING_STARTS) or name.endswith(_READING_ENDS)
        ):
            setattr(module.HfApi, name, _pretend)
            if name in vars(module):
                setattr(module, name, _pretend)


class _Reply(str):
    """Stands in for a `RepoUrl` or a `CommitInfo`, which are strings too. Each field is the repository."""

    def __getattr__(self, name: str) -> str:
        if name.startswith("_"):
            raise AttributeError(name)
        return str(self)


def _pretend(*args: Any, **kwargs: Any) -> Any:
    from concurrent.futures import Future

    reply = _Reply(kwargs.get("repo_id") or next((value for value in args if isinstance(value, str)), ""))
    if not kwargs.get("run_as_future"):
        return reply
    future: Future[str] = Future()
    future.set_result(reply)
    return future
