"""`overlap`: compute weight gradients on a second CUDA stream.

Nothing in the backward pass depends on a weight's gradient. So the matmuls that `direct` takes out of
autograd, and the Adam updates that follow them, can use the SMs that the backward pass leaves free.

`ForwardBackward.side_stream` picks the stream, and `Gradients.add` queues the work on it. That work
holds its block's activations until it has run, so a model that is checkpointed to save memory goes without.
"""

from stepbench.fast.config import is_checkpointed
from stepbench.fast.techniques.direct import NO_LAYER
from stepbench.fast.techniques.technique import Requires, Technique

_CHECKPOINTED = "the model is checkpointed, and it would hold two more blocks' activations"

TECHNIQUE = Technique(
    name="overlap",
    summary="runs weight gradients and their updates on a second stream, during the backward pass",
    fallback_order=50,
    requires=Requires.GPU,
    needs=("graph", "direct"),
    unsuited_reason=lambda config: _CHECKPOINTED if is_checkpointed(config.model.modules()) else None,
    unused_reason=lambda current: None if current.gradients.wgrads else NO_LAYER,
)
