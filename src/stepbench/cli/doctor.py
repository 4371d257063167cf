"""Say what this machine can run, and how to get the rest."""

import argparse
import platform

from stepbench.core.errors import StepbenchError
from stepbench.core.version import __version__

_TIMEOUT_S = 300


def add_arguments(parser: argparse.ArgumentParser) -> list[str]:
    return []


def execute(arguments: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.table import Table

    from stepbench.core.job import DoctorJob
    from stepbench.report.tables import plain
    from stepbench.study.launcher import Launcher

    with Launcher() as launcher:
        outcome = launcher.run(DoctorJob(), _TIMEOUT_S)
    if outcome.status != "ok":
        raise StepbenchError(f"a worker cannot start here: {outcome.reason}\n{outcome.log or ''}".strip())

    table = Table.grid(padding=(0, 2))
    table.add_row(plain("ok", "green"), "stepbench", f"{__version__} on Python {platform.python_version()}")
    for finding in outcome.findings:
        table.add_row(
            plain("ok", "green") if finding.ok else plain("no", "yellow"), finding.name, plain(finding.detail)
        )
    table.add_row(plain("ok", "green"), "workers", f"start by {launcher.start_method}")
    Console(highlight=False).print(table)
    return 0
