"""Naming the line of the model or the loss that keeps a technique from applying."""

import traceback
from pathlib import Path

import torch

from stepbench.core.errors import StepbenchError, summary

_MACHINERY = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parent) + "/", "<")


def caller(frames: traceback.StackSummary | None = None) -> str:
    for frame in reversed(traceback.extract_stack() if frames is None else frames):
        if not frame.filename.startswith(_MACHINERY) and Path(frame.filename).name != "contextlib.py":
            return f"{Path(frame.filename).name}:{frame.lineno}"
    return "the step"


def not_capturable(error: BaseException) -> str | None:
    """Why, if the error says that this code cannot be captured whatever else is left out."""
    chain = [error]
    while chain[-1].__context__ and chain[-1].__context__ not in chain:
        chain.append(chain[-1].__context__)
    for one in reversed(chain):  # once a capture is spoilt, all that follows fails too
        where = caller(traceback.extract_tb(one.__traceback__))
        if "legacy stream" in str(one):
            return "a loss or an output of an earlier forward pass is still alive: delete or detach it"
        if "not permitted when stream is capturing" in str(one):
            return f"{where} waits for the GPU"
        if "Cannot copy between CPU and CUDA tensors" in str(one):
            return f"{where} copies between the CPU and the GPU"
    return None


def reason_for(error: BaseException) -> str:
    return summary(error) if isinstance(error, StepbenchError) else f"it failed with {summary(error, 200)}"
