"""`tune` against the exhaustive grid over its own space, and against the best whole-step modes."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import Bench

from stepbench.report.labels import differences

ROUNDS = 3
GRIDS = {"gpt2": {"batch": 8, "seq": 1024}, "resnet50": {}}
WORKLOADS = {
    "gpt2-small-batch": ("gpt2", {"batch": 4, "seq": 256}),
    "bert": ("bert-base", {"batch": 16, "seq": 128}),
    "smollm2": ("smollm2-135m", {"batch": 4, "seq": 512}),
    "gpt2": ("gpt2", {"batch": 8, "seq": 1024}),
    "7b": ("llama-2-7b", {"batch": 4, "seq": 500, "precision": "bf16-true"}),
}


def timed(model, command, **options):
    """With imports and compiler caches of its own, as from a shell."""
    start = time.monotonic()
    with Bench() as bench:
        results = bench.run_grid(model, command, **options)
    return results, time.monotonic() - start


def changes(row, results):
    return differences(row.variant, results.rows[0].variant) or "the defaults"


def script_ms(path, step_ms):
    steps = max(10, round(3000 / step_ms))
    printed = subprocess.check_output([sys.executable, path, str(steps)], text=True)
    return float(re.search(r"([\d.]+) ms a step", printed)[1])


def against_the_grid(model, shape):
    tuned, tune_s = timed(model, "tune", rounds=ROUNDS, **shape)
    usual = tuned.rows[0].variant
    axes = {name: [one or usual[name] for one in values] for name, values in tuned.tuning.space.items()}
    grid, grid_s = timed(model, "run", rounds=ROUNDS, **shape, **axes)
    sound = {row.id: row for row in grid.rows if row.status == "ok" and not row.failed_check}
    best = min(sound.values(), key=lambda row: row.step_ms.median)
    behind = sound[tuned.best.id].step_ms.median / best.step_ms.median - 1  # both as the grid measured them
    print(
        f"{model}: tune chose {changes(tuned.best, tuned)} after {len(tuned.rows)} trials in {tune_s:.0f} s. "
        f"The grid's best of {len(grid.rows)} is {changes(best, grid)}, in {grid_s:.0f} s. "
        f"Behind it: {behind:.1%} (target 3%). Share of its time: {tune_s / grid_s:.0%} (target 33%)."
    )


def against_the_modes(model, shape):
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        tuned, tune_s = timed(model, "tune", time_limit=300, emit=script, **shape)
        step_ms = tuned.best.step_ms.median
        emitted = script_ms(script, step_ms) / step_ms - 1
    modes, _ = timed(model, "run", compile="reduce-overhead,step", rounds=ROUNDS, **shape)
    better = min(row.step_ms.median for row in modes.rows if row.status == "ok")
    print(
        f"{model} {shape}: {changes(tuned.best, tuned)} in {tune_s:.0f} s (target 300), "
        f"{'proven' if tuned.tuning.proven else 'not proven'}, {step_ms:.2f} ms. Against the better mode: "
        f"{better / step_ms:.2f}× (target 0.97). The emitted script: {emitted:+.1%} (target ±5%)."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["grid", "modes"])
    parser.add_argument(
        "names", nargs="*", help=f"of {[*GRIDS]} or {[*WORKLOADS]}, or any model (default: all)"
    )
    arguments = parser.parse_args()
    if arguments.part == "grid":
        for name in arguments.names or GRIDS:
            against_the_grid(name, GRIDS.get(name, {}))
    else:
        for name in arguments.names or WORKLOADS:
            against_the_modes(*WORKLOADS.get(name, (name, {})))
