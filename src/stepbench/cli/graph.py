"""The whole step as one graph: cost by node, activation lifetimes, and a plan for a memory budget."""

import argparse

from stepbench.cli import grid_command

_HELP = {
    "phases": "all (default) or forward+backward",
    "optimizer": "adamw (default), adam or sgd",
    "memory_budget": "a bound on the peak, such as 8GB, to meet by recomputing, or off (default)",
    "out": "save the analysis, and beside it each graph as code",
}


def add_arguments(parser: argparse.ArgumentParser) -> list[str]:
    parser.epilog = "example: stepbench graph gpt2 --batch 8 --seq 1024 --memory-budget off,9GB --out g.json"
    return grid_command.add_arguments(parser, "graph", _HELP)


def execute(arguments: argparse.Namespace) -> int:
    return grid_command.execute(arguments, "graph")
