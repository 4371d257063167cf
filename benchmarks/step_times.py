"""How right `estimate`'s predicted step times are.

python benchmarks/step_times.py                   against the steps of h100-steps.jsonl and step-times.jsonl
python benchmarks/step_times.py --neusight DIR    also against the A100 and L4 steps that NeuSight published

Run it with torch 2.11 and transformers 5.17, which the steps ran with. record_steps.py measures more.
The steps of h100-steps.jsonl, and those marked `in_view`, were seen while the models were written. They count
towards no target.
DIR is a checkout of github.com/sitar-lab/NeuSight (MIT).
"""

import argparse
import json
import math
import re
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from common import Bench, Targets, model_of, options, recorded, table

from stepbench.results.row import Row

BUSY = 0.9  # the share of a step in which kernels run, if the GPU binds it


class Judged(NamedTuple):
    name: str
    row: Row
    measured_ms: float
    kernel_ms: float | None = None

    @property
    def bound_by(self):
        """By the measured time of its kernels if that was recorded, and else by its prediction."""
        if self.kernel_ms is None:
            return self.row.prediction.bound_by
        return "gpu" if self.kernel_ms >= BUSY * self.measured_ms else "launches"

    @property
    def error(self):
        return self.row.step_ms.median / self.measured_ms - 1

    @property
    def is_held(self):
        return self.row.step_ms.low <= self.measured_ms <= self.row.step_ms.high

    @property
    def width(self):
        """The larger side of the interval, as a share of the prediction."""
        time = self.row.step_ms
        return max(time.high / time.median - 1, 1 - time.low / time.median)


def neusight_steps(checkout):
    """Its fp32 forward and backward passes on one GPU. It patches its Switch model, so that is left out."""
    root = checkout / "scripts/asplos"
    for path in sorted(root.glob("label/NVIDIA_[AL]*/*-train-*.json")):
        match = re.fullmatch(r"(\w+)-train-(\d+)-(\d+)", path.stem)
        if match and "switch" not in path.stem:
            model = "bert-base" if "bert" in match[1] else str(root / f"data/DLmodel_configs/{match[1]}.json")
            flags = {"seq": int(match[2]), "batch": int(match[3]), "precision": "fp32", "attention": "eager"}
            if "bert" in match[1]:  # its config names another head than the one that it trains
                config = json.loads((root / "data/DLmodel_configs/bert_large.json").read_text())
                sizes = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
                flags["set"] = {size: config[size] for size in sizes}
            yield {
                "gpu": path.parent.name.replace("_", " "),
                "name": path.stem,
                "model": model,
                "options": flags | {"phases": "forward+backward"},
                "step_ms": json.loads(path.read_text())["e2e_latency"],
            }


def judge(bench, title, cases):
    judged, peak_errors = [], []
    for case in cases:
        row = bench.run_grid(model_of(case), "estimate", gpu=case["gpu"], **case["options"]).rows[0]
        flags = " ".join(f"{key}={value}" for key, value in case["options"].items() if value)
        name = case.get("name") or f"{case['model']} {flags}"
        if not row.step_ms:
            sys.exit(f"{name} has no prediction: {row.reason or row.warnings}")
        judged.append(Judged(name, row, case["step_ms"], case.get("kernel_ms")))
        if "peak_gb" in case:
            peak_errors.append((abs(row.memory.peak_bytes / 1e9 / case["peak_gb"] - 1), name))
    print(f"\n{title}")
    table(
        ["GPU", "step", "bound by", "measured ms", "error", "interval", ""],
        [
            [
                *(step.row.gpu, step.name, step.bound_by, f"{step.measured_ms:.1f}"),
                *(f"{step.error:+.1%}", f"{step.row.step_ms.low:.1f} to {step.row.step_ms.high:.1f}"),
                "" if step.is_held else "outside",
            ]
            for step in judged
        ],
    )
    if peak_errors:
        median, (worst, name) = statistics.median(error for error, _ in peak_errors), max(peak_errors)
        print(f"\n{len(peak_errors)} peaks: median error {median:.2%}, worst {worst:.2%} ({name}).")
    return judged


def percent(summary, figures):
    figures = [100 * abs(figure) for figure in figures]
    return summary(figures) if figures else None


def report(steps):
    targets = Targets()
    launch_bound = [step for step in steps if step.bound_by == "launches"]
    gpu_bound = [step for step in steps if step not in launch_bound]
    h100, h200 = ([step for step in gpu_bound if step.row.gpu == gpu] for gpu in ("h100", "h200"))
    published = [step for step in steps if step.row.gpu.startswith(("a100", "l4"))]
    for name, group, bound in [
        ("bound by an H100", h100, 4),
        ("bound by launches", launch_bound, 15),
        ("bound by an H200", h200, 7),
        ("on an A100 or L4", published, 12),
    ]:
        median = percent(statistics.median, [step.error for step in group])
        targets.add(f"median error of {len(group)} steps {name}", median, "at most", bound, "%")
    targets.add("steps bound by an H100", len(h100), "at least", 40, "")
    targets.add("their worst error", percent(max, [step.error for step in h100]), "at most", 15, "%")
    widths = [step.width for step in h100]
    targets.add("their median interval", percent(statistics.median, widths), "at most", 12, "%")
    targets.add(
        "those within 12%", percent(statistics.fmean, [w <= 0.12 for w in widths]), "at least", 100, "%"
    )
    targets.add("their widest interval", percent(max, widths), "at most", 12, "%")
    held = percent(statistics.fmean, [step.is_held for step in steps])
    targets.add(f"of {len(steps)} intervals, those that hold the measured time", held, "at least", 90, "%")
    return targets.report()


def summarize(title, steps):
    errors, held = [step.error for step in steps], sum(step.is_held for step in steps)
    median, worst = percent(statistics.median, errors), percent(max, errors)
    print(
        f"\n{len(steps)} {title}: median error {median:.1f}%, worst {worst:.1f}%. The interval holds {held}."
    )


def with_host_speed(cases):
    """Those cases that wait for a host whose speed was measured, each with `--host-speed`."""
    waiting = (case for case in cases if case.get("kernel_ms", math.inf) < BUSY * case["step_ms"])
    return [case | {"options": case["options"] | {"host_speed": case["host_speed"]}} for case in waiting]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--neusight", type=Path, metavar="DIR")
    args = parser.parse_args()
    seen = [
        case | {"gpu": "h100", "options": options(case)}
        for case in recorded("h100-steps")
        if case["status"] == "ok"
    ]
    seen += [case for case in recorded("step-times") if case.get("in_view")]
    held_out = [case for case in recorded("step-times") if not case.get("in_view")]
    with Bench() as bench:
        for title, cases in (("steps in view", seen), ("steps with --host-speed", with_host_speed(held_out))):
            summarize(title, judge(bench, title.capitalize(), cases))
        steps = judge(bench, "Held-out steps", held_out)
        if args.neusight:
            steps += judge(bench, "Published steps", neusight_steps(args.neusight))
    return report(steps)


if __name__ == "__main__":
    sys.exit(main())
