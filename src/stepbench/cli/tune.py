"""The fastest set-up that fits and is correct, as code to paste."""

import argparse

from stepbench.cli import grid_command

_HELP = {
    "batch": "micro-batch size, or auto (default: the preset's, else 4)",
    "attention": "as in `run` (default: the model's, and the kernels that this machine has)",
    "compile": "as in `run` (default: all that can gain here, but max-autotune)",
    "optimizer_impl": "as in `run` (default: fused and foreach, where they exist)",
    "checkpointing": "gradient checkpointing (default: both)",
    "memory_budget": "a bound on the peak of tensor memory, such as 8GB",
    "gpu": "take this GPU's memory as the cap, such as l4 or a100-40gb",
    "rounds": "processes for each side of the final proof (default: 3 to 10, until it is clear)",
}


def add_arguments(parser: argparse.ArgumentParser) -> list[str]:
    parser.epilog = "example: stepbench tune tinyllama --seq 2048 --gpu-memory 40GB --time-limit 600"
    return grid_command.add_arguments(parser, "tune", _HELP)


def execute(arguments: argparse.Namespace) -> int:
    return grid_command.execute(arguments, "tune")
