"""How much room the numerical check leaves: honest variants must pass it, and planted faults must not.

python benchmarks/check_margins.py [--seeds N] [PRESET...]
"""

import argparse
import sys
from pathlib import Path

from common import Bench

from stepbench.report.labels import Labels

HONEST = (
    {"precision": "fp32,bf16-mixed,bf16-true,fp16-mixed", "attention": "eager,sdpa"},
    {"precision": "bf16-true", "attention": "eager,sdpa", "train": "lora:8", "padding": 0.3},
    {"optimizer": "adamw,sgd", "optimizer_impl": "loop,fused", "clip": 1},
    {"checkpointing": "off,on", "accumulate": "1,3", "loss": "logits-sum"},
)
FAULTS = {"fp32": [0, 0.001, 0.05], "bf16-mixed": [0, 0.05, 0.25]}
QUICK = {"rounds": 1, "warmup": 0, "steps": 1, "batch": 2, "seq": 128}


def used(row):
    """The largest error as a share of its tolerance, with the quantity that it is in."""
    found = {name: getattr(row.check, name) for name in ("loss", "gradients", "update")}
    return max(((d.error / d.tolerance, d.tensor or name) for name, d in found.items() if d), default=(0, ""))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=["mini-gpt2", "mini-llama", "mini-bert"])
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    planted, wrong, shares = f"{Path(__file__).with_name('planted.py')}:build", 0, []
    with Bench() as bench:
        for preset in args.presets:
            for seed in range(args.seeds):
                for grid in HONEST:
                    rows = bench.run_grid(preset, seed=seed, **QUICK, **grid).rows
                    labels = Labels(rows)
                    for row in rows[1:]:
                        share, where = used(row)
                        shares.append(share)
                        wrong += row.check.verdict != "match"
                        print(f"{preset} {labels.variant(row):36} {row.check.verdict:9} {share:5.2f} {where}")
            for precision, faults in FAULTS.items():
                rows = bench.run_grid(
                    planted, set={"preset": preset, "fault": faults}, precision=precision, **QUICK
                )
                for row in rows.rows[1:]:
                    fault, found = row.variant["set"]["fault"], row.check.gradients
                    wrong += precision == "fp32" and row.check.verdict != "mismatch"
                    print(
                        f"{preset} {precision} fault {fault:.1%}: {row.check.verdict}, "
                        f"error {found.error:.2%}, tolerance {found.tolerance:.3%}"
                    )
    print(
        f"{len(shares)} honest variants used at most {max(shares):.2f} of a tolerance; {wrong} wrong verdicts"
    )
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
