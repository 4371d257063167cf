"""On an H100: whether `profile` sees what limits gpt2, and whether its kernels add up to `run`'s step."""

import sys

from common import Bench

WITHIN = 0.05


def main():
    with Bench() as bench:
        small, large = (
            bench.run_grid("gpt2", "profile", batch=batch, seq=seq).rows[0]
            for batch, seq in ((1, 128), (8, 1024))
        )
        step_ms = bench.run_grid("gpt2", batch=8, seq=1024, rounds=1).rows[0].step_ms.median
    for row in (small, large):
        profile = row.profile
        print(f"batch {row.variant['batch']}: {row.step_ms.median:.1f} ms, idle {profile.idle_share:.0%}")
        print(", ".join(f"{kind} {ms:.2f}" for kind, ms in profile.by_kind.items()))
        print("".join(f"  {found.rule}: {found.evidence}\n" for found in profile.diagnoses))
    error = large.profile.kernel_ms / step_ms - 1
    print(f"8×1024: kernels {large.profile.kernel_ms:.1f} ms, run's step {step_ms:.1f} ms, {error:+.1%}")
    is_launch_bound = [row.profile.diagnoses[0].rule == "launch-bound" for row in (small, large)]
    return is_launch_bound != [True, False] or abs(error) > WITHIN


if __name__ == "__main__":
    sys.exit(main())
