"""The lines at which the host waits for the GPU or, on a CPU, reads a value for which it would."""

import collections
import contextlib
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from stepbench.core.folders import LIBRARIES
from stepbench.core.profiled import Synchronisation
from stepbench.meters.dispatch import has_mask
from stepbench.meters.source_lines import MACHINERY
from stepbench.workloads.trees import tensors_in

_WARNING = "called a synchronizing CUDA operation"
_PAST_THE_DISPATCHER = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__)
_READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_WRAPPERS = re.compile(r"/torch/_(dynamo/|compile\.py)")
_NOT_THE_CALLER = (__file__, warnings.__file__)

Note = Callable[[], None]


def find_waits(run: Callable[[], object], device: torch.device) -> list[Synchronisation]:
    places: collections.Counter[tuple[str, int, str, bool]] = collections.Counter()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def note() -> None:
        frames = [one for one in traceback.extract_stack() if not one.filename.startswith(_NOT_THE_CALLER)]
        frames = [one for one in frames if not _WRAPPERS.search(one.filename)]
        outside = [one for one in frames if not one.filename.startswith(MACHINERY)]
        frame = (outside or frames)[-1]
        own = bool(outside) and not frame.filename.startswith(LIBRARIES)
        places[frame.filename, frame.lineno or 0, frame.line or "", own] += 1

    with _on_gpu(note) if device.type == "cuda" else _on_cpu(note):
        run()
    return [
        Synchronisation(line=f"{_short(file)}:{line}", code=code or None, calls=calls, in_own_code=own)
        for (file, line, code, own), calls in places.most_common()
    ]


def _short(file: str) -> str:
    folders: list[str] = sorted(LIBRARIES, key=len, reverse=True)
    for folder in (*folders, str(Path.cwd())):
        if Path(file).is_relative_to(folder):
            return str(Path(file).relative_to(folder))
    return file


@contextlib.contextmanager
def _on_gpu(note: Note) -> Iterator[None]:
    """PyTorch warns of its implicit waits as their call returns to Python, and of no explicit one."""

    def noting(wait: Callable[..., Any]) -> Callable[..., Any]:
        def stand_in(*args: Any) -> Any:
            note()
            return wait(*args)

        return torch.compiler.disable(stand_in)  # type: ignore[no-any-return]

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if _WARNING in str(message):
            note()

    earlier = torch.cuda.get_sync_debug_mode()
    with (
        warnings.catch_warnings(action="always"),
        mock.patch.object(torch._C, "_cuda_synchronize", noting(torch._C._cuda_synchronize)),
        mock.patch.object(torch.cuda.Event, "synchronize", noting(torch.cuda.Event.synchronize)),
    ):
        warnings.showwarning = torch.compiler.disable(show)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(earlier)


@contextlib.contextmanager
def _on_cpu(note: Note) -> Iterator[None]:
    # Single numbers that are made from nothing, as for `torch.rand([]) < p`, stay on the host beside a GPU.
    on_host = WeakIdKeyDictionary()

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func in _PAST_THE_DISPATCHER:
                note()
            return func(*args, **(kwargs or {}))

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            from_host = func is torch.ops.aten.lift_fresh.default or all(
                one in on_host for one in tensors_in(args)
            )
            if not from_host and _reads_values(func, args, kwargs or {}):
                note()
            result = func(*args, **(kwargs or {}))
            if from_host and isinstance(result, Tensor) and result.numel() == 1:
                on_host[result] = True
            elif isinstance(result, Tensor):  # it may have been written to
                on_host.pop(result, None)
            return result

    with torch.compiler.set_stance("force_eager"), Functions(), Operators():
        yield


def _reads_values(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if func is torch.ops.aten.index.Tensor:
        return has_mask(args[1])
    return not _READING.isdisjoint(func.tags) and kwargs.get("output_size") is None
