"""How right `estimate`'s predicted step times are.

python benchmarks/step_times.py                   against the steps of h100-steps.jsonl and step-times.jsonl
python benchmarks/step_times.py --neusight DIR    also against the A100 and L4 steps that NeuSight published
python benchmarks/step_times.py --record          on a GPU: add its times of TO_RECORD to step-times.jsonl

Run it with torch 2.11 and transformers 5.17, which the steps ran with. The steps of h100-steps.jsonl were in
view while the models were written, and some are in the host's fit, so they count towards no target.
DIR is a checkout of github.com/sitar-lab/NeuSight (MIT).
"""

import argparse
import json
import re
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from common import Bench, Targets, model_of, options, recorded, table

from stepbench.base.gpus import parse_gpu
from stepbench.results.row import Row

HERE = Path(__file__).resolve().parent
BF16 = {"precision": "bf16-true"}
MOE = {"num_hidden_layers": 4, "hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 4}
# Steps that keep an H100 busy, beyond those that step-times.jsonl has.
TO_RECORD = [
    *(("qwen3-0.6b", {"batch": 4, "seq": 2048, **more}) for more in ({}, BF16, {"checkpointing": "on"})),
    ("qwen3-0.6b", {"batch": 8, "seq": 2048, "kernels": "liger"}),
    ("smollm2-135m", {"batch": 16, "seq": 2048}),
    ("smollm2-135m", {"batch": 8, "seq": 1024, "precision": "tf32"}),
    ("llama-3-8b", {"batch": 2, "seq": 2048, "train": "lora:16", **BF16}),
    ("llama-3-8b", {"batch": 4, "seq": 2048, "train": "lora:16", "quantize": "nf4", "checkpointing": "on"}),
    ("tinyllama", {"batch": 1, "seq": 16384, "set": {"max_position_embeddings": 16384}, **BF16}),
    ("tinyllama", {"batch": 4, "seq": 2048, "attention": "sdpa:flash", "accumulate": 2, "clip": 1}),
    ("tinyllama", {"batch": 4, "seq": 2048, "padding": 0.3, "optimizer": "muon"}),
    ("hf:ModernBertForMaskedLM", {"batch": 32, "seq": 1024}),
    ("hf:RobertaForSequenceClassification", {"batch": 128, "seq": 256, "padding": 0.2}),
    ("hf:BartForConditionalGeneration", {"batch": 32, "seq": 512}),
    ("hf:OPTForCausalLM", {"batch": 16, "seq": 2048}),
    ("hf:WhisperForConditionalGeneration", {"batch": 128, "seq": 128}),
    ("hf:MixtralForCausalLM", {"batch": 8, "seq": 1024, "set": MOE | {"intermediate_size": 4096}, **BF16}),
    ("hf:Qwen3MoeForCausalLM", {"batch": 8, "seq": 2048, "set": MOE | {"num_experts": 64}, **BF16}),
    ("hf:Qwen2MoeForCausalLM", {"batch": 8, "seq": 1024, "set": MOE | {"num_experts": 16}, **BF16}),
    ("hf:OlmoeForCausalLM", {"batch": 8, "seq": 1024, "set": MOE | {"intermediate_size": 1024}, **BF16}),
    ("clip", {"batch": 512}),
    ("dit-xl", {"batch": 64}),
    ("sd-1.5", {"batch": 16}),
    *((f"timm:{name}", {"batch": 256}) for name in ("resnet50", "convnext_tiny", "efficientnet_b0", "vgg16")),
    *((f"timm:{name}_224", {"batch": 256}) for name in ("swin_tiny_patch4_window7", "deit_small_patch16")),
]


class Judged(NamedTuple):
    name: str
    row: Row
    measured_ms: float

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
    judged = []
    for case in cases:
        row = bench.run_grid(model_of(case), "estimate", gpu=case["gpu"], **case["options"]).rows[0]
        flags = " ".join(f"{key}={value}" for key, value in case["options"].items() if value)
        name = case.get("name") or f"{case['model']} {flags}"
        if not row.step_ms:
            sys.exit(f"{name} has no prediction: {row.reason or row.warnings}")
        judged.append(Judged(name, row, case["step_ms"]))
    print(f"\n{title}")
    table(
        ["GPU", "step", "bound by", "measured ms", "error", "interval", ""],
        [
            [
                *(step.row.gpu, step.name, step.row.prediction.bound_by, f"{step.measured_ms:.1f}"),
                *(f"{step.error:+.1%}", f"{step.row.step_ms.low:.1f} to {step.row.step_ms.high:.1f}"),
                "" if step.is_held else "outside",
            ]
            for step in judged
        ],
    )
    return judged


def percent(summary, figures):
    figures = [100 * abs(figure) for figure in figures]
    return summary(figures) if figures else None


def report(steps):
    """A step counts as bound by what its prediction names, since the GPU's idle time was not recorded."""
    targets = Targets()
    launch_bound = [step for step in steps if step.row.prediction.bound_by == "launches"]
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
    targets.add("their widest interval", percent(max, widths), "at most", 12, "%")
    held = percent(statistics.fmean, [step.is_held for step in steps])
    targets.add(f"of {len(steps)} intervals, those that hold the measured time", held, "at least", 90, "%")
    return targets.report()


def record(bench):
    for model, flags in TO_RECORD:
        results = bench.run_grid(model, rounds=1, **flags)
        (row,) = results.rows
        print(model, flags, row.reason or row.step_ms, flush=True)
        if row.step_ms:
            gpu, ms = parse_gpu(results.environment["device_name"]), round(row.step_ms.median, 1)
            with (HERE / "step-times.jsonl").open("a") as file:
                print(json.dumps({"gpu": gpu, "model": model, "options": flags, "step_ms": ms}), file=file)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--neusight", type=Path, metavar="DIR")
    parser.add_argument("--record", action="store_true")
    args = parser.parse_args()
    seen = [case for case in recorded("h100-steps") if case["status"] == "ok"]
    with Bench() as bench:
        if args.record:
            return record(bench)
        judge(
            bench,
            "Steps that were in view",
            [{**case, "gpu": "h100", "options": options(case)} for case in seen],
        )
        steps = judge(bench, "Held-out steps", recorded("step-times"))
        if args.neusight:
            steps += judge(bench, "Published steps", neusight_steps(args.neusight))
    return report(steps)


if __name__ == "__main__":
    sys.exit(main())
