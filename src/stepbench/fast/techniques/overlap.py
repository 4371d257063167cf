"""`overlap`: compute weight gradients on a second CUDA stream.

Nothing in the backward pass depends on a weight's gradient. So the matmuls that `direct` takes out of
autograd, and the Adam updates that follow them, can use the SMs that the backward pass leaves free.

`ForwardBackward.side_stream` picks the stream, and `Gradients.add` queues the work on it. That work
holds its block's activations until it has run, so a model that is checkpointed to save memory goes without.
"""

from stepbench.fast.config import StepConfig
from stepbench.fast.techniques.direct import NO_LAYER
from stepbench.fast.techniques.technique import Requires, Technique

_CHECKPOINTING_FLAGS = ("gradient_checkpointing", "grad_checkpointing")  # of transformers, diffusers and timm


def _unsuited_reason(config: StepConfig) -> str | None:
    if any(vars(part).get(flag) for part in config.model.modules() for flag in _CHECKPOINTING_FLAGS):
        return "the model is checkpointed, and it would hold two more blocks' activations"
    return None


TECHNIQUE = Technique(
    name="overlap",
    summary="runs weight gradients and their updates on a second stream, during the backward pass",
    fallback_order=50,
    requires=Requires.GPU,
    needs=("graph", "direct"),
    unsuited_reason=_unsuited_reason,
    unused_reason=lambda current: None if current.gradients.wgrads else NO_LAYER,
)
