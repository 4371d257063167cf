"""What the benchmark scripts share."""

import concurrent.futures
import json
import multiprocessing
import operator
import os
import statistics
from pathlib import Path
from pkgutil import resolve_name

from stepbench.commands import COMMANDS
from stepbench.study.launcher import Launcher
from stepbench.study.progress import Listener
from stepbench.study.request import make_request

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the scripts fork, so they must not start CUDA

RELATIONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


class Bench(Launcher):
    """`stepbench.run`, with the imports paid once for all calls."""

    def run_grid(self, model, command="run", **options):
        request = make_request([model], options, COMMANDS[command])
        return resolve_name(request.command.study)(request, Listener()).run(self)


def recorded(name):
    return [json.loads(line) for line in (Path(__file__).parent / f"{name}.jsonl").read_text().splitlines()]


def model_of(case):
    """The MODEL of a recorded step. A function's file is in this folder."""
    return str(Path(__file__).resolve().parent / case["model"]) if ".py:" in case["model"] else case["model"]


def options(case):
    """The flags for a line of h100-steps.jsonl."""
    train = "all"
    if "lora" in case:
        train = f"lora:{case['lora']}:q_proj+v_proj"
    if "train_only" in case:
        train = "only:" + "+".join(case["train_only"])
    same_names = {key: case[key] for key in ("batch", "seq", "precision", "attention", "optimizer")}
    return {
        **same_names,
        "optimizer_impl": case["impl"],
        "checkpointing": case.get("checkpointing"),
        "train": train,
    }


def in_fork(function, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def table(header, rows):
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(row) + " |")


class Targets:
    """Figures, each beside its target."""

    def __init__(self):
        self.rows = []

    def add(self, what, figure, relation, bound, unit):
        """`relation` is a key of RELATIONS. A figure or a bound of None was not measured."""
        shown = ["?" if value is None else f"{value:.2f}{unit}" for value in (figure, bound)]
        verdict = "UNKNOWN" if "?" in shown else "met" if RELATIONS[relation](figure, bound) else "MISSED"
        self.rows.append([what, shown[0], f"{relation} {shown[1]}", verdict])

    def report(self):
        """Print them. Returns the exit status."""
        table(["what", "figure", "target", ""], self.rows)
        return any(row[-1] != "met" for row in self.rows)


def geometric_mean(figures):
    """None, unless every figure is known."""
    return None if None in figures else statistics.geometric_mean(figures)
