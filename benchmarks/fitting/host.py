"""Fit simulator/time/coefficients/host.json: the host's time for each launch.

python benchmarks/fitting/host.py     with torch 2.11 and transformers 5.17, which the steps ran with

No kernel measurement gives these costs, since much of them is the model's Python. So they start from the
times of operators in public traces, and move as little as is needed to fit the launch-bound steps of
h100/host.jsonl, each at its host's measured speed. record_steps.py measures them. They judge no prediction.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import scipy.optimize

sys.path.insert(0, str(Path(__file__).parents[1]))
from common import Bench, in_fork, recorded, table

from stepbench.base.gpus import GPUS
from stepbench.commands.estimate import task
from stepbench.commands.estimate.job import EstimateJob
from stepbench.simulator import time as models
from stepbench.simulator.time import host, kernels, timeline

SOURCES = [
    "start: operators' times in AMD-AGI/TraceLens 171dd747, tests/traces/h100 (MIT)",
    "fit: our launch-bound steps in benchmarks/fitting/h100/host.jsonl",
    "not fitted: collectives, which those steps lack",
]
START_US = {
    "kernel": 10,
    "matmul": 35,
    "attention": 60,
    "cudnn_attention": 150,
    "convolution": 70,
    "grouped_mm": 60,
    "scaled_mm": 300,
    "gemm_4bit": 150,
    "view": 2,
    "module": 8,
    "autograd node": 6,
    "tensor in a list": 1,
    "sync": 20,
    "backward": 150,
    "saved-tensor hook": 10,
    "collective": 60,
    "python kernel": 60,
    "inductor kernel": 12,
    "inductor matmul": 25,
    "inductor::call": 100,
    "inductor::call inputs": 3,
    "inductor::replay": 100,
    "inductor::replay inputs": 8,
    "cuda::graph_launch": 20,
    "cuda::graph_launch kernels": 0.2,
}
PULL = 0.07  # the weight of a cost's distance from its start, against a step's error


def traced(job):
    with mock.patch.object(task, "predict_time") as predict:
        (outcome,) = task.estimate_row(job)
    return outcome, predict.call_args.args[1]


class Tracing(Bench):
    """Keeps the phases of the latest estimate."""

    def run(self, job, *arguments, **more):
        if not isinstance(job, EstimateJob):
            return super().run(job, *arguments, **more)
        outcome, self.phases = in_fork(traced, job)
        return outcome


def steps():
    """Yield each step's line, its phases, and their kernels' times."""
    with Tracing() as bench:
        for case in recorded("fitting/h100/host"):
            bench.run_grid(case["model"], "estimate", gpu="h100", **case["options"])
            on_gpu = [[kernels.seconds(op, GPUS["h100"]) for op in phase.ops] for phase in bench.phases]
            yield case, bench.phases, on_gpu


def predicted_ms(case, phases, on_gpu, costs):
    timed = [
        list(map(timeline.Timed, phase.ops, host.seconds(phase.ops, costs), seconds))
        for phase, seconds in zip(phases, on_gpu, strict=True)
    ]
    by_phase = timeline.phase_seconds(timed, host_scale=1 / case["host_speed"])
    return 1000 * sum(phase.repeats * seconds for phase, seconds in zip(phases, by_phase, strict=True))


def main():
    cases, start = list(steps()), np.log(list(START_US.values()))

    def costs(logs):
        return dict(zip(START_US, np.exp(logs).tolist(), strict=True))

    def residuals(logs):
        errors = [np.log(predicted_ms(*step, costs(logs)) / step[0]["step_ms"]) for step in cases]
        return np.concatenate([errors, PULL * (logs - start)])

    best = costs(scipy.optimize.least_squares(residuals, start, diff_step=0.01, max_nfev=8).x)
    table(
        ["model", "options", "measured ms", "fitted ms"],
        [
            [
                *(str(step[0][key]) for key in ("model", "options", "step_ms")),
                f"{predicted_ms(*step, best):.1f}",
            ]
            for step in cases
        ],
    )
    text = json.dumps(
        {"sources": SOURCES, "microseconds": {key: round(us, 2) for key, us in best.items()}}, indent=1
    )
    (Path(models.__file__).with_name("coefficients") / "host.json").write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    main()
