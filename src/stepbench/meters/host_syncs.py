"""Finds host syncs: the lines where the host waits for the GPU or, on a CPU, reads a value and so would."""

import collections
import contextlib
import re
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from stepbench.base.folders import LIBRARIES
from stepbench.compat.cuda_memory import patch_synchronize
from stepbench.compat.dispatch import TorchDispatchMode, has_mask, tensors_among
from stepbench.compat.function_mode import DisableTorchFunction, whole_kwargs
from stepbench.compat.storage import has_non_parameter_storage
from stepbench.introspection.source_lines import MACHINERY
from stepbench.introspection.trees import tensors_in
from stepbench.results.profile import Synchronisation

_WARNING = "called a synchronizing CUDA operation"
_BYPASS_THE_DISPATCHER = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__)
_VALUE_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_WRAPPERS = re.compile(r"/torch/_(dynamo/|compile\.py)")
_NOT_THE_CALLER = (__file__, warnings.__file__)

Note = Callable[[], None]
# Where a loop is: in the model's passes, in the script's code around them, or where tensors stay on the host.
Place = Literal["model", "script", "host"]


def find_host_syncs(run: Callable[[], object], device: torch.device) -> list[Synchronisation]:
    """Call `run`, and count its host syncs by the innermost source line outside PyTorch."""
    with host_syncs(device) as found:
        run()
    return found


@contextlib.contextmanager
def host_syncs(
    device: torch.device,
    place: Callable[[], Place] = lambda: "model",
    counts: Callable[[], bool] = lambda: True,
) -> Iterator[list[Synchronisation]]:
    """Like `find_host_syncs`, for a block while `counts()` holds. The list is filled at its end."""
    found: list[Synchronisation] = []
    places: collections.Counter[tuple[str, int, str, bool]] = collections.Counter()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def note() -> None:
        if not counts():
            return
        frames = [frame for frame in traceback.extract_stack() if not _WRAPPERS.search(frame.filename)]
        frames = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_CALLER)]
        outside = [frame for frame in frames if not frame.filename.startswith(MACHINERY)]
        frame = (outside or frames)[-1]
        own = bool(outside) and not frame.filename.startswith(LIBRARIES)
        places[frame.filename, frame.lineno or 0, frame.line or "", own] += 1

    with _on_gpu(note) if device.type == "cuda" else _on_cpu(note, place):
        yield found
    found += [
        Synchronisation(line=f"{_short(file)}:{line}", code=code or None, calls=calls, in_own_code=own)
        for (file, line, code, own), calls in places.most_common()
    ]


def _short(file: str) -> str:
    """Return the path relative to a library folder or to the working directory, if it is in one."""
    folders: list[str] = sorted(LIBRARIES, key=len, reverse=True)
    for folder in (*folders, str(Path.cwd())):
        if Path(file).is_relative_to(folder):
            return str(Path(file).relative_to(folder))
    return file


@contextlib.contextmanager
def _on_gpu(note: Note) -> Iterator[None]:
    """Call `note` at each host sync on a GPU.

    PyTorch's sync debug mode warns of an implicit sync when its call returns to Python. It does not warn of
    explicit ones, so the `synchronize` functions are patched.
    """

    def with_note(wait: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any) -> Any:
            note()
            return wait(*args)

        return torch.compiler.disable(wrapper)  # type: ignore[no-any-return]

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if _WARNING in str(message):
            note()

    earlier = torch.cuda.get_sync_debug_mode()
    with (
        warnings.catch_warnings(action="always"),
        patch_synchronize(with_note),
        mock.patch.object(torch.cuda.Event, "synchronize", with_note(torch.cuda.Event.synchronize)),
    ):
        warnings.showwarning = torch.compiler.disable(show)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(earlier)


@contextlib.contextmanager
def _on_cpu(note: Note, place: Callable[[], Place]) -> Iterator[None]:
    """Call `note` at each read of a tensor's values that would be a host sync on a GPU."""
    # Scalars made without a device tensor, as in `torch.rand([]) < p`, stay on the host even with a GPU.
    on_host = WeakIdKeyDictionary()
    # Outside the model, only its results are sure to be on a GPU, and what is computed from them.
    results = weakref.WeakSet[torch.UntypedStorage]()

    def is_on_device(args: Any) -> bool:
        return place() == "model" or (place() == "script" and any(s in results for s in _storages(args)))

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func in _BYPASS_THE_DISPATCHER and is_on_device(args):
                note()
            return func(*args, **whole_kwargs(func, args, kwargs))

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            from_host = func is torch.ops.aten.lift_fresh.default or all(
                tensor in on_host for tensor in tensors_in(args)
            )
            on_device = not from_host and is_on_device(args)
            if on_device and _reads_values(func, args, kwargs or {}):
                note()
            result = func(*args, **(kwargs or {}))
            if on_device:
                results.update(_storages(result))
            if from_host and isinstance(result, Tensor) and result.numel() == 1:
                on_host[result] = True
            elif isinstance(result, Tensor):  # it may have been written to
                on_host.pop(result, None)
            return result

    with torch.compiler.set_stance("force_eager"), Functions(), Operators():
        yield


def _storages(value: Any) -> list[torch.UntypedStorage]:
    with DisableTorchFunction():
        return [
            tensor.untyped_storage() for tensor in tensors_among(value) if has_non_parameter_storage(tensor)
        ]


def _reads_values(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the operator's Python result, or the shape of its output, depends on a tensor's values."""
    if func is torch.ops.aten.index.Tensor:
        return has_mask(args[1])
    return not _VALUE_READING_TAGS.isdisjoint(func.tags) and kwargs.get("output_size") is None
