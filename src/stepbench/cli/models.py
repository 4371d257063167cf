"""List the presets, which are built with no network."""

import argparse

from stepbench.core.model_spec import FORMS
from stepbench.core.presets import ALIASES, PRESETS
from stepbench.core.suites import SUITES


def add_arguments(parser: argparse.ArgumentParser) -> list[str]:
    return []


def execute(arguments: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False, header_style="dim")
    for header in ("preset", "architecture", "parameters", "batch × seq", "weights"):
        table.add_column(header, justify="right" if header in ("parameters", "batch × seq") else "left")
    for name, preset in PRESETS.items():
        shape = f"{preset.batch} × {preset.seq}" if preset.seq else str(preset.batch)
        table.add_row(
            name, preset.architecture, f"{preset.parameters:,}", shape, "yes" if preset.hub_id else "no"
        )
    console = Console(highlight=False)
    console.print(table)
    console.print(
        "\nweights: whether --weights pretrained has any. moondream2 is its Phi text decoder alone."
    )
    console.print("\nAliases: " + ", ".join(f"{alias} ({name})" for alias, name in ALIASES.items()) + ".")
    suites = (f"@suite:{name} ({len(lines)} models)" for name, lines in SUITES.items())
    console.print(f"\nLists: {', '.join(suites)}.\n\n{FORMS}", emoji=False)
    return 0
