"""How far a predicted time may be off. The interval is meant to hold 9 measured times in 10.

Errors have independent sources: the kernels' times, the host's speed, and the links between ranks. The
timeline is run with each at its extremes, and the changes are added in quadrature. The factors here come from
the errors that benchmarks/step_times.py measures.
"""

import math
from collections.abc import Mapping, Sequence

from stepbench.base.gpus import GPUS, Datasheet
from stepbench.results.row import Timing

# The host's time against the reference host's, on a quick and on a slow one.
_ANY_HOST, _KNOWN_HOST = (0.65, 1.6), (0.78, 1.4)
# Relative errors of the sum of a step's kernels.
_BY_GPU, _WITH_MEASURED_KERNELS, _WITH_A_DATASHEET = {GPUS["h100"]: 0.08, GPUS["h200"]: 0.09}, 0.25, 0.35
# Nine in ten of llm-foundry's runs are inside the interval with this further factor on the slow side.
WITH_RANKS = 1.25
# The error that is added for a step that consists only of kernels of this kind.
_LESS_CERTAIN = {"convolution": 0.15, "fp32 convolution": 0.7, "library": 0.2, "compiled": 0.15}


def host_scales(host_speed: float | None) -> tuple[float, float, float]:
    """Return the factors on the reference host's times: the likeliest, the lowest and the highest."""
    likeliest = 1 / (host_speed or 1)
    low, high = _KNOWN_HOST if host_speed else _ANY_HOST
    return likeliest, likeliest * low, likeliest * high


def kernel_factor(gpu: Datasheet, has_measured_kernels: bool, shares: Mapping[str, float]) -> float:
    """Return the factor by which the kernels may be slower or quicker. `shares` split their time by kind."""
    by_gpu = _WITH_MEASURED_KERNELS if has_measured_kernels else _WITH_A_DATASHEET
    by_kind = (error * shares.get(kind, 0) for kind, error in _LESS_CERTAIN.items())
    return 1 + math.hypot(_BY_GPU.get(gpu, by_gpu), *by_kind)


def timing(seconds: float, extremes: Sequence[float]) -> Timing:
    """Return the time with its interval, from the times at each source's extremes."""
    logs = [math.log(other / seconds) for other in extremes if other > 0] if seconds > 0 else []
    down, up = math.hypot(*(min(log, 0) for log in logs)), math.hypot(*(max(log, 0) for log in logs))
    return Timing(median=1e3 * seconds, low=1e3 * seconds / math.exp(down), high=1e3 * seconds * math.exp(up))
