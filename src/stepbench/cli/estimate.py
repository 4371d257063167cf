"""Peak GPU memory and whether it fits, with no GPU and no weights."""

import argparse

from stepbench.cli import grid_command

_HELP = {
    "precision": "fp32, tf32, bf16-mixed, bf16-true, fp16-mixed, fp16-true (default: mixed)",
    "compile": "as in `run`; such rows get the eager figure, and say so",
    "world_size": "ranks for --parallel, each with its own batch (default: 1). The figures are per rank",
}


def add_arguments(parser: argparse.ArgumentParser) -> list[str]:
    parser.epilog = (
        "example: stepbench estimate llama-2-7b --batch 4 --seq 500 --precision bf16-true --gpu h100"
    )
    return grid_command.add_arguments(parser, "estimate", _HELP)


def execute(arguments: argparse.Namespace) -> int:
    return grid_command.execute(arguments, "estimate")
