"""Telling the model's and the loss's code from PyTorch's and ours, to name the line behind a finding."""

import contextlib
import traceback
from pathlib import Path

import torch

from stepbench.core.folders import LIBRARIES, OUR_FOLDER

TORCH_FOLDER = str(Path(torch.__file__).parent) + "/"
MACHINERY = (TORCH_FOLDER, OUR_FOLDER, contextlib.__file__, "<")


def caller(frames: traceback.StackSummary | None = None) -> str:
    """The line of the model or the loss that is running."""
    outside = _outside(frames)
    return _place(outside[-1]) if outside else "the step"


def quoted_caller(frames: traceback.StackSummary | None = None) -> str:
    """With its code and, if it is a library's, the user's line that led there."""
    if not (outside := _outside(frames)):
        return "the step"
    line, users = outside[-1], [one for one in outside if not one.filename.startswith(LIBRARIES)]
    text = _place(line) + (f" (`{line.line}`)" if line.line else "")
    if users and users[-1] is not line:
        text += f", reached from {_place(users[-1])},"
    return text


def _outside(frames: traceback.StackSummary | None) -> list[traceback.FrameSummary]:
    frames = traceback.extract_stack() if frames is None else frames
    return [one for one in frames if not one.filename.startswith(MACHINERY)]


def _place(frame: traceback.FrameSummary) -> str:
    return f"{Path(frame.filename).name}:{frame.lineno}"
