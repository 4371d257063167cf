"""The optimizer's step alone, in each implementation, over a model's parameter shapes."""

import argparse

from stepbench.cli import grid_command

_HELP = {
    "precision": "the weights' type: fp32 (default), bf16-true, fp16-true",
    "optimizer_impl": "loop, foreach, fused, compiled, apex (default: all that exist here)",
}


def add_arguments(parser: argparse.ArgumentParser) -> list[str]:
    parser.epilog = "example: stepbench optim bert-base resnet50 --optimizer adamw,sgd --trace traces"
    return grid_command.add_arguments(parser, "optim", _HELP)


def execute(arguments: argparse.Namespace) -> int:
    return grid_command.execute(arguments, "optim")
