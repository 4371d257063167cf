"""What the fits of kernels share: least squares, errors, and timing a kernel."""

import json
import time
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from stepbench.base.gpus import GPUS, datasheet

COEFFICIENTS = Path(__file__).parents[2] / "src/stepbench/simulator/time/coefficients"
OWN = Path(__file__).with_name("h100")  # the times that each script's `measure` wrote there
AICONFIGURATOR = "aic-core/src/aiconfigurator_core/systems/data"


def fit(predict, start, bounds, seconds, weights=1.0):
    """Return `start`, a dict, with the terms in `bounds` fitted so that `predict(terms)` is near `seconds`.

    The loss is robust, and on the logarithm, so that every kernel counts by its relative error.
    """

    def terms(values):
        return start | dict(zip(bounds, map(float, values), strict=True))

    seconds = np.asarray(seconds)

    def residuals(values):
        return np.log(np.array(predict(terms(values))) / seconds) * weights

    low, high = np.array(list(bounds.values()), float).T
    first = np.clip([start[name] for name in bounds], low, high)
    found = least_squares(
        residuals, first, bounds=(low, high), loss="soft_l1", f_scale=0.05, x_scale=high - low, ftol=1e-4
    )
    return {name: float(f"{value:.3g}") for name, value in terms(found.x).items()}


def errors(predicted, seconds):
    """Return the relative errors in percent: the median with its sign, and two quantiles of their size."""
    relative = 100 * (np.array(predicted) / np.array(seconds) - 1)
    found = {"bias": np.median(relative), "median": np.median(abs(relative))}
    found["p90"] = np.quantile(abs(relative), 0.9)
    return {"kernels": len(relative)} | {name: round(float(value), 1) for name, value in found.items()}


def key_of(device_name):
    """Return the key in GPUS for the driver's name of a GPU, or None."""
    return next((key for key, gpu in GPUS.items() if gpu == datasheet(device_name)), None)


def write(name, contents):
    """Write coefficients/NAME.json, with each innermost table on one line."""

    def text(value, indent):
        if not isinstance(value, dict) or all(isinstance(item, int | float) for item in value.values()):
            return json.dumps(value)
        lines = [f"{indent}  {json.dumps(key)}: {text(item, indent + '  ')}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"

    (COEFFICIENTS / f"{name}.json").write_text(text(contents, "") + "\n")


def kernel_seconds(call, device, repeats=5):
    """Return the median time of the kernels that `call` launches. On a CPU, its wall time."""
    import torch

    call()
    if device == "cpu":
        start = time.perf_counter()
        call()
        return time.perf_counter() - start
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
    events = profile.profiler.kineto_results.events()
    kernels = sorted((e.start_ns(), e.duration_ns()) for e in events if e.device_type().name == "CUDA")
    calls = np.array_split([ns for _, ns in kernels], repeats)
    return float(np.median([sum(durations) for durations in calls])) / 1e9
