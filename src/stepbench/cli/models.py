"""List the presets, which are built with no network."""

import argparse

from stepbench.core.presets import PRESETS


def add_arguments(parser: argparse.ArgumentParser) -> list[str]:
    return []


def execute(arguments: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False, header_style="dim")
    for header in ("preset", "architecture", "parameters", "batch × seq", "pretrained"):
        table.add_column(header, justify="right" if header in ("parameters", "batch × seq") else "left")
    for name, preset in PRESETS.items():
        shape = f"{preset.batch} × {preset.seq}"
        table.add_row(
            name, preset.architecture, f"{preset.parameters:,}", shape, "yes" if preset.hub_id else "no"
        )
    console = Console(highlight=False)
    console.print(table)
    console.print("\nMODEL may also be a Hub id, a model folder, a config.json, or file.py:function.")
    return 0
