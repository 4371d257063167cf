"""From an exception to a row's status and reason."""

import re
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from stepbench.core.errors import StepbenchError, UnsupportedError, UsageError, summary
from stepbench.core.job import Outcome
from stepbench.meters import compiler

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|cannot allocate memory|_STATUS_ALLOC_FAILED|std::bad_alloc",
    re.IGNORECASE,
)
_NO_SDPA_KERNEL = re.compile(r"No available kernel|No viable backend")
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
)


def classify(error: BaseException, warned: Sequence[str] = ()) -> Outcome:
    """`warned` holds the Python warnings so far, in which SDPA explains its refusals."""
    if isinstance(error, UsageError):
        return Outcome(status="error", reason=str(error), bad_input=True)
    if isinstance(error, UnsupportedError):
        return Outcome(status="unsupported", reason=str(error))
    for cause in _causes(error):
        if isinstance(cause, torch.OutOfMemoryError | MemoryError) or _OUT_OF_MEMORY.search(str(cause)):
            asked = re.search(r"tried to allocate [\d.]+ \w+", str(cause), re.IGNORECASE)
            detail = f" ({asked[0][0].lower()}{asked[0][1:]})" if asked else ""
            advice = "Try a smaller --batch, or --checkpointing on."
            return Outcome(status="oom", reason=f"out of memory{detail}. {advice}")
        if _NO_SDPA_KERNEL.search(str(cause)):
            return Outcome(status="unsupported", reason=_sdpa_refusal(warned))
    if compiler.is_graph_break(error):
        reason = f"the compiler cannot capture the whole graph: {summary(error, 300)}"
        return Outcome(status="unsupported", reason=reason)
    refusal = isinstance(error, NotImplementedError) or (
        isinstance(error, ValueError | RuntimeError) and "not support" in str(error)
    )
    if refusal and not _user_line(error, innermost_only=True):
        return Outcome(status="unsupported", reason=summary(error, 300))
    place = "" if isinstance(error, StepbenchError) else _user_line(error)
    return Outcome(
        status="error", reason="\n".join([summary(error) + place, *getattr(error, "__notes__", ())])
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):  # a chain can be a loop
        if error is None:
            return
        yield error
        error = error.__cause__ or getattr(error, "inner_exception", None)


def _user_line(error: BaseException, innermost_only: bool = False) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    for frame in reversed(frames[-1:] if innermost_only else frames):
        if not frame.filename.startswith((*_LIBRARIES, "<")):
            return f" ({Path(frame.filename).name}, line {frame.lineno})"
    return ""


def _sdpa_refusal(warned: Sequence[str]) -> str:
    said = (text.partition(" (Triggered internally")[0].strip() for text in warned if "sdp_utils" in text)
    causes = [
        text for text in dict.fromkeys(said) if not re.search(r"not used because:$|runtime disabled", text)
    ]
    why = (
        " ".join(causes)
        or "Fused kernels take only some devices, types, masks, head sizes and dropout rates."
    )
    return f"no allowed SDPA kernel can run this attention. {why}"
