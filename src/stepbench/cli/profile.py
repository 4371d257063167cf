"""Why one variant's step is slow: time by kernel and by module, a Chrome trace, and a diagnosis."""

import argparse

from stepbench.cli import grid_command

_HELP = {"trace": "write a Chrome trace, for ui.perfetto.dev", "out": "save the profile"}


def add_arguments(parser: argparse.ArgumentParser) -> list[str]:
    parser.epilog = "example: stepbench profile gpt2 --batch 1 --seq 128 --trace step.json"
    return grid_command.add_arguments(parser, "profile", _HELP)


def execute(arguments: argparse.Namespace) -> int:
    return grid_command.execute(arguments, "profile")
