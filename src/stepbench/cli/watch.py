"""Run a training script unchanged, and show where the time of its steps goes."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stepbench.core import parse
from stepbench.core.errors import UsageError
from stepbench.core.settings import SETTINGS, flag
from stepbench.core.watch_protocol import DEFAULT_WARMUP

_OPTIONS: dict[str, tuple[parse.Parser, str, str]] = {
    "steps": (parse.integer(1), "N", "stop the script after N measured steps (default: let it finish)"),
    "warmup": (
        parse.integer(0),
        "N",
        f"steps to leave out (default: {DEFAULT_WARMUP}, and any later one in which torch.compile compiles)",
    ),
    "out": (SETTINGS["out"].parse, "FILE.json", "save the results"),
}


def add_arguments(parser: argparse.ArgumentParser) -> list[str]:
    parser.usage = "stepbench watch [--steps N] [--warmup N] [--out FILE.json] SCRIPT.py [ARG...]"
    parser.epilog = "Everything after SCRIPT.py is the script's own. So are the output and the exit status."
    for name, (_, metavar, help) in _OPTIONS.items():
        parser.add_argument(flag(name), metavar=metavar, help=help)
    return [flag(name) for name in _OPTIONS]


def split_arguments(arguments: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Ours, and the script with its own, which argparse must not see."""
    place = 0
    while place < len(arguments) and arguments[place].startswith("-"):
        if arguments[place] == "--":
            return arguments[:place], arguments[place + 1 :]
        place += 2 if arguments[place] in map(flag, _OPTIONS) else 1
    return arguments[:place], arguments[place:]


def _option(arguments: argparse.Namespace, name: str) -> Any:
    raw = getattr(arguments, name)
    try:
        return None if raw is None else _OPTIONS[name][0](raw)
    except UsageError as error:
        raise UsageError(f"{flag(name)}: {error}") from None


def execute(arguments: argparse.Namespace) -> int:
    from rich.console import Console

    from stepbench.report.labels import printable
    from stepbench.report.watch import print_watch
    from stepbench.study.out_file import OutFile
    from stepbench.study.watch import WatchStudy, require_script

    steps, warmup, path = (_option(arguments, name) for name in _OPTIONS)
    if not arguments.passed_on:
        raise UsageError("name a training script, as in `stepbench watch train.py --its-own-flag`.")
    script, *theirs = arguments.passed_on
    require_script(script)
    out = OutFile(path, False, lambda text: print(printable(text), file=sys.stderr)) if path else None
    if path and path.resolve() == Path(script).resolve():
        raise UsageError(f"--out {path} is the script itself.")
    results = WatchStudy(script, theirs, steps, warmup).run()
    try:
        if out:
            out.save(results)
    finally:
        console = Console(highlight=False)
        console.print()
        print_watch(results, console)
    watch = results.rows[0].watch
    return watch.exit_status if watch and watch.ending != "stopped" else 0
