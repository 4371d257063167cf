"""Measure the steps of a file such as step-times.jsonl on this machine's GPU, as `run` does.

python benchmarks/record_steps.py STEPS.jsonl OUT.jsonl [--lanes N] [--seconds S]

Each line of OUT has the step's time and memory, the host's speed as `--host-speed measure` gives it, and
for an eager step the time of its kernels. Steps whose `reserved_gb` fit on the GPU together are built and
warmed up at once, and all others are paused while one is timed.
"""

import argparse
import functools
import json
import os
import queue
import sys
import tempfile
import time
from pathlib import Path

import turns
from common import Bench, model_of

from stepbench.base.gpus import GPUS, parse_gpu
from stepbench.spec.protocol import INSIDE_WORKER

_FOLDER = "RECORD_STEPS_FOLDER"  # in which each worker leaves its figures
_LIBRARIES = ("peft", "timm", "diffusers.models", "torch._inductor.compile_fx")
_OUTSIDE_TENSORS_GB, _SPARE = 1.5, 0.92
_HOST_ROUNDS = 7


def profile_step(step):
    """Return the profile of one step. The first profile of a process is slow, so it is not in the turn."""
    import torch

    activities = torch.profiler.supported_activities()
    with torch.profiler.profile(activities=activities):
        torch.ones(1, device=step.device)
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile, turns.alone():
        step()
        torch.get_device_module(step.device).synchronize()
    return profile


def kernel_ms(profile):
    events = profile.profiler.kineto_results.events()
    on_gpu = (event for event in events if event.device_type().name == "CUDA")
    return sum(event.duration_ns() for event in on_gpu if not event.is_user_annotation()) / 1e6


def add_figures_to_workers():
    from stepbench.commands.run import task
    from stepbench.simulator.time import calibration
    from stepbench.worker.measure import timing

    time_window, inspect_step, figures = timing._time_window.__wrapped__, task.inspect_step, {}

    def timed_beside_the_host(step, *arguments):
        with turns.alone():
            figures["host_speed"] = calibration.host_speed(step.device, _HOST_ROUNDS)
            return time_window(step, *arguments)

    def inspected_and_profiled(row, step, *arguments, **options):
        inspect_step(row, step, *arguments, **options)
        if row.variant["compile"] == "off":  # the inspection has dropped the graphs of other steps
            figures["kernel_ms"] = round(kernel_ms(profile_step(step)), 2)
        Path(os.environ[_FOLDER], str(os.getpid())).write_text(json.dumps(figures))

    timing._time_window, task.inspect_step = timed_beside_the_host, inspected_and_profiled


class Recorder(Bench):
    def record(self, case, launchers, out):
        launcher = launchers.get()
        try:
            results = Bench.run_grid(launcher, model_of(case), rounds=1, **case["options"])
        finally:
            launchers.put(launcher)
        (row,) = results.rows
        print(case["model"], case["options"], row.reason or f"{row.step_ms.median:.1f} ms", flush=True)
        if row.status != "ok":
            return
        name = results.environment["device_name"]
        line = {"gpu": parse_gpu(name) if row.memory.reserved_bytes else name}
        line |= {"model": case["model"], "options": case["options"], "step_ms": round(row.step_ms.median, 2)}
        line |= json.loads(Path(os.environ[_FOLDER], str(row.processes[0].pid)).read_text())
        sizes = {"peak_gb": row.memory.peak_bytes, "reserved_gb": row.memory.reserved_bytes}
        line |= {key: round(count / 1e9, 3) for key, count in sizes.items() if count}
        with out.open("a") as file:
            print(json.dumps(line), file=file)

    def record_all(self, cases, args):
        launchers, room_gb = queue.SimpleQueue(), _SPARE * GPUS[args.gpu].memory_bytes / 1e9
        self.preload([*_LIBRARIES, Path(__file__).stem, *args.preload])
        self.deadline = time.monotonic() + args.seconds
        with self.copies(args.lanes) as copies:
            for copy in copies:
                launchers.put(copy)
            jobs = [
                (
                    case.get("reserved_gb", room_gb) + _OUTSIDE_TENSORS_GB,
                    functools.partial(self.record, case, launchers, args.out),
                )
                for case in cases
            ]
            turns.run_jobs(jobs, args.lanes, room_gb)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("steps", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--lanes", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=3600)
    parser.add_argument("--gpu", choices=GPUS, default="h100", help="whose memory the steps share")
    parser.add_argument("--preload", nargs="*", default=[], metavar="MODULE", help="for all workers")
    args = parser.parse_args()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with turns.taking_turns(), tempfile.TemporaryDirectory() as os.environ[_FOLDER], Recorder() as recorder:
        recorder.record_all(list(map(json.loads, args.steps.read_text().splitlines())), args)


if __name__ == "__main__":
    sys.exit(main())
elif INSIDE_WORKER in os.environ:
    add_figures_to_workers()
