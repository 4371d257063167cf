"""Time and memory by phase for every variant of a grid, compared with a baseline."""

import argparse

from stepbench.cli import grid_command


def add_arguments(parser: argparse.ArgumentParser) -> list[str]:
    parser.epilog = "example: stepbench run gpt2 --batch 8 --seq 512,1024 --attention eager,sdpa --out r.json"
    return grid_command.add_arguments(parser, "run")


def execute(arguments: argparse.Namespace) -> int:
    return grid_command.execute(arguments, "run")
