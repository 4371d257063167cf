"""The command line of `watch`: it parses the arguments and runs the command."""

import argparse
import functools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepbench.base import parse
from stepbench.base.errors import UsageError
from stepbench.spec.settings import SETTINGS, flag
from stepbench.spec.watch_protocol import DEFAULT_WARMUP
from stepbench.study.script import arguments as script_arguments

if TYPE_CHECKING:
    from stepbench.results.results import Results

_OPTIONS: dict[str, tuple[parse.Parser, str, str]] = {
    "steps": (parse.integer(1), "N", "stop the script after N measured steps (default: let it finish)"),
    "warmup": (
        parse.integer(0),
        "N",
        f"steps to exclude (default: {DEFAULT_WARMUP}, and any later one in which torch.compile compiles)",
    ),
    "out": (SETTINGS["out"].parse, "FILE.json", "save the results"),
    "wandb": (SETTINGS["wandb"].parse, "PROJECT", SETTINGS["wandb"].help),
}
split_arguments = functools.partial(script_arguments.split, list(map(flag, _OPTIONS)))


def add_arguments(parser: argparse.ArgumentParser) -> list[str]:
    """Add the options of `watch` to `parser`, and return their flags."""
    script_arguments.describe(parser, "watch")
    for name, (_, metavar, help) in _OPTIONS.items():
        parser.add_argument(flag(name), metavar=metavar, help=help)
    parser.add_argument(
        "--live", action="store_true", help="show the latest figures at the bottom of the terminal"
    )
    return [*map(flag, _OPTIONS), "--live"]


def _option(arguments: argparse.Namespace, name: str) -> Any:
    """Parse the option `name`, or return None if it was not given."""
    raw = getattr(arguments, name)
    try:
        return None if raw is None else _OPTIONS[name][0](raw)
    except UsageError as error:
        raise UsageError(f"{flag(name)}: {error}") from None


def execute(arguments: argparse.Namespace) -> int:
    """Watch the script and print the report. Return the script's exit status, or 0 if --steps stopped it."""
    from rich.console import Console

    from stepbench.commands.views import print_results
    from stepbench.commands.watch.ranks_study import watch_rank
    from stepbench.commands.watch.study import WatchStudy
    from stepbench.report.formats.wandb_log import log_or_warn, require_wandb
    from stepbench.report.labels import notify, tell
    from stepbench.spec.torchrun import Torchrun
    from stepbench.study.out_file import OutFile

    steps, warmup, path, project = (_option(arguments, name) for name in _OPTIONS)
    ours = [word for name in _OPTIONS if (raw := getattr(arguments, name)) for word in (flag(name), raw)]
    script = script_arguments.require_script("watch", ours, arguments.passed_on)
    torchrun = Torchrun.here()
    is_rank_zero = not torchrun or torchrun.rank == 0
    out = OutFile(path, False, tell) if path and is_rank_zero else None
    if path and path.resolve() == Path(script).resolve():
        raise UsageError(f"--out {path} is the script itself.")
    if project and is_rank_zero:
        require_wandb()
    is_live = arguments.live and not torchrun and sys.stderr.isatty()
    if arguments.live and not is_live and is_rank_zero:
        notify("--live needs a terminal and a single process, so the figures come only at the end.")
    published: list[Results] = []

    def publish(results: "Results") -> None:
        published.append(results)
        try:
            if out:
                out.save(results)
        finally:
            console = Console(highlight=False, stderr=not is_rank_zero)
            with console:  # in one write, since ranks share a terminal
                console.print()
                print_results(results, console)

    study = WatchStudy(script, arguments.passed_on[1:], steps, warmup, torchrun)
    if torchrun:
        own = watch_rank(study, torchrun, publish)
    else:
        publish(own := study.run_live(sys.stderr.fileno()) if is_live else study.run())
    if project and is_rank_zero:  # only now, since a rank's script may outlast the report
        log_or_warn(published[0], project)
    watch = own.rows[0].watch
    return (watch.exit_status or 0) if watch and watch.ending != "stopped" else 0
