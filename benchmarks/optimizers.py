"""`stepbench optim` against AdamW's step in plain PyTorch scripts, on an H100.

python benchmarks/optimizers.py [--rounds N]

The recorded times are for fp32 with torch 2.11. Those that wait for kernel launches move by about 15%
between hosts, and are held to 25%; the others are held to 5%. Without NVIDIA Apex its rows are misses.
"""

import argparse
import sys

from common import Bench

TENSORS = {"bert-base": 202, "resnet50": 161, "gpt2-large": 436}
RECORDED_MS = {
    "bert-base": {"loop": 15.6, "foreach": 3.35, "fused": 1.18, "apex": 1.23, "compiled": 1.16},
    "resnet50": {"loop": 12.6, "foreach": 1.86, "fused": 0.59, "apex": 0.78},
    "gpt2-large": {"loop": 33.9, "foreach": 23.4, "fused": 8.32, "apex": 8.69},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, missed = parser.parse_args().rounds, 0
    print(
        "| model | implementation | ms | recorded | off by | kernels | of copy rate | check |\n"
        + "|---" * 8
        + "|"
    )
    with Bench() as bench:
        for model, recorded in RECORDED_MS.items():
            for row in bench.run_grid(model, "optim", optimizer_impl=list(recorded), rounds=rounds).rows:
                impl = row.variant["optimizer_impl"]
                if row.status != "ok":
                    missed += 1
                    print(f"| {model} | {impl} | {row.status}: {row.reason} | MISSED")
                    continue
                error = row.step_ms.median / recorded[impl] - 1
                allowed = 0.25 if impl == "loop" or model == "resnet50" else 0.05
                met = (
                    abs(error) <= allowed
                    and row.observed["tensors"] == TENSORS[model]
                    and not row.failed_check
                )
                missed += not met
                print(
                    f"| {model} | {impl} | {row.step_ms.median:.2f} | {recorded[impl]} | {error:+.1%} "
                    f"| {row.kernel_launches} | {row.share_of_copy_rate:.0%} | {row.check.verdict} |"
                    + " MISSED"
                    * (not met),
                    flush=True,
                )
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
