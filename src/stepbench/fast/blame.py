"""From an error to the reason why a technique is left out."""

import traceback

from stepbench.core.errors import StepbenchError, summary
from stepbench.meters.source_lines import caller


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
