"""What stepbench itself costs: --help, a 12-row grid with its imports, and the parent's CPU while it waits.

python benchmarks/overhead.py [MODEL] [flags of `stepbench run`]
"""

import statistics
import subprocess
import sys
import time

import psutil

STEPBENCH = [sys.executable, "-m", "stepbench"]
GRID = "--set n_positions=2048 --batch 1,4 --seq 512,1024,2048 --attention eager,sdpa --rounds 3"


def help_seconds(*command):
    def once():
        start = time.perf_counter()
        subprocess.run([*STEPBENCH, *command, "--help"], check=True, capture_output=True)
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(5))


def main():
    start = time.perf_counter()
    parent = psutil.Popen([*STEPBENCH, "run", *GRID.split(), *(sys.argv[1:] or ["gpt2"])])
    cpu_s = 0.0
    while parent.poll() is None:
        cpu_s = sum(parent.cpu_times()[:2])  # its own, without its children's
        time.sleep(0.1)
    wall_s, slowest_help = time.perf_counter() - start, max(help_seconds(), help_seconds("run"))
    print(f"grid: {wall_s:.1f} s (target 120 on an H100)")
    print(f"parent: {cpu_s / wall_s:.1%} of a core, its own imports included (target 5%)")
    print(f"--help: {slowest_help:.2f} s (target 0.5)")
    return bool(parent.returncode or wall_s > 120 or cpu_s / wall_s > 0.05 or slowest_help > 0.5)


if __name__ == "__main__":
    sys.exit(main())
