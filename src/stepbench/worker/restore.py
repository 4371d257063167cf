"""Running steps on the user's own objects and leaving no trace in them."""

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from stepbench.worker.step import Step
from stepbench.workloads.trees import tensors_in


@contextlib.contextmanager
def state_restored(step: Step) -> Iterator[None]:
    """Weights, buffers, gradients, modes, the optimizer, the batch and the random generators.

    Every tensor keeps its identity and its address, so the user's references and CUDA graphs stay valid.
    """
    optimizer = step.optimizer
    weights = list(dict.fromkeys([*step.model.parameters(), *step.trainable]))
    inputs = tensors_in(step.batch)
    attributes = [value for module in step.model.modules() for value in vars(module).values()]
    loose = [value for value in attributes if isinstance(value, torch.Tensor) and value.is_leaf]
    tensors = dict.fromkeys([*weights, *step.model.buffers(), *loose, *step.optimizer_state(), *inputs])
    # On the CPU, so that the copies are no part of the GPU's peak.
    values = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors]
    gradients = [(tensor, tensor.grad) for tensor in (*weights, *inputs) if tensor.is_leaf]

    containers: list[Any] = [vars(module) for module in step.model.modules()]
    if optimizer:
        containers += [vars(optimizer), *optimizer.param_groups, *optimizer.state.values()]
    containers += [
        value for owner in containers for value in owner.values() if isinstance(value, dict | list)
    ]
    contents = [(container, copy.copy(container)) for container in containers]
    python_state, numpy_state = random.getstate(), np.random.get_state()

    try:
        with torch.random.fork_rng([step.device] if step.device.type == "cuda" else []):
            for tensor, _ in gradients:
                tensor.grad = None
            yield
    finally:
        for container, content in contents:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        for tensor, value in values:
            if tensor.layout == torch.strided and not _overlaps_itself(tensor):
                tensor.data.copy_(value)
        for tensor, gradient in gradients:
            tensor.grad = gradient
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    """An expanded tensor cannot be written to, by the step or by us."""
    return any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
