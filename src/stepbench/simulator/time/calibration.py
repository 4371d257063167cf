"""Measure how fast this machine's host launches kernels, for `--host-speed measure`."""

import statistics
import time

import torch

from stepbench.base.errors import UsageError

_TENSORS, _ROUNDS = 200, 40
# The reference host's time for each tensor in AdamW's for-loop: 15.6 ms for BERT's 202, and 12.6 for
# ResNet-50's 161. The kernels are shorter than their launches in both.
_REFERENCE_S = 78e-6


def measure_host_speed() -> float:
    """Return this host's speed relative to the reference host's. It takes about a second."""
    if not torch.cuda.is_available():
        raise UsageError(
            "it times kernel launches, so it needs an NVIDIA GPU. Run it once on the kind "
            "of machine that you will train on, and give the number that it prints to --host-speed here."
        )
    return host_speed(torch.device("cuda"))


def host_speed(device: torch.device, rounds: int = _ROUNDS) -> float:
    """Time AdamW's for-loop on tensors so small that the host never waits for the GPU."""
    params = [torch.ones(8, device=device, requires_grad=True) for _ in range(_TENSORS)]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = torch.optim.AdamW(params, foreach=False)
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    return round(_REFERENCE_S * _TENSORS / statistics.median(seconds), 2)
