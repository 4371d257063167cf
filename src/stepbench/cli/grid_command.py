"""What the commands over a grid share: a grid's flags, running it, and the exit status."""

import argparse
import time
from collections.abc import Mapping

from stepbench.axes import AXES
from stepbench.cli.quiet import import_numerics_without_threads
from stepbench.core.settings import SETTINGS, flag
from stepbench.core.torchrun import Torchrun
from stepbench.study.commands import AXES_OF, SETTINGS_OF, Command

_LISTS = "Each takes a comma list. The grid is their product."
_OF_ONE_MODEL = {
    "profile": "Each takes one value.",
    "tune": "One value pins an axis, and a comma list gives the values to search.",
}


def add_arguments(
    parser: argparse.ArgumentParser, command: Command, own_help: Mapping[str, str] | None = None
) -> list[str]:
    parser.usage = f"stepbench {command} MODEL{'...' * (command not in _OF_ONE_MODEL)} [axes] [settings]"
    parser.add_argument(
        "models",
        nargs="*",
        metavar="MODEL",
        help="a preset, a Hub id, a model folder, a config.json, hf:Class, timm:name, torchbench:name, "
        "file.py:function, @file or @suite:name",
    )
    axes = parser.add_argument_group("axes", _OF_ONE_MODEL.get(command, _LISTS))
    for name in AXES_OF[command]:
        _add(axes, name, AXES[name].metavar, (own_help or {}).get(name, AXES[name].help), "append")
    settings = parser.add_argument_group("settings")
    for name in SETTINGS_OF[command]:
        metavar = "FILE.json" if (command, name) == ("profile", "trace") else SETTINGS[name].metavar
        _add(settings, name, metavar, (own_help or {}).get(name, SETTINGS[name].help), "store")
    _add(settings, "config", "FILE.yaml", "the same keys as the flags; flags win", "store")
    return [flag(name) for name in (*AXES_OF[command], *SETTINGS_OF[command], "config")]


def _add(group: "argparse._ArgumentGroup", name: str, metavar: str | None, help: str, action: str) -> None:
    if metavar is None:
        group.add_argument(flag(name), action="store_true", default=None, help=help)
    else:
        group.add_argument(flag(name), action=action, metavar=metavar, help=help)


def execute(arguments: argparse.Namespace, command: Command) -> int:
    started = time.monotonic()
    import_numerics_without_threads()
    from rich.console import Console

    from stepbench.report.progress import ConsoleProgress
    from stepbench.report.terminal import print_plan, print_results
    from stepbench.report.wandb_log import log_or_warn, require_wandb
    from stepbench.study.follower import follow
    from stepbench.study.kinds import STUDY_OF
    from stepbench.study.launcher import Launcher
    from stepbench.study.request import make_request

    options = vars(arguments)
    request = make_request(options.pop("models"), options, command)
    if (torchrun := Torchrun.here()) and torchrun.rank:
        if request.starts_ranks:
            follow(torchrun)
        return 0
    if request.settings.wandb:
        require_wandb()
    console, progress = Console(highlight=False), ConsoleProgress()
    study = STUDY_OF[command](request, progress, started)
    try:
        with progress, Launcher(torchrun if request.starts_ranks else None) as launcher:
            results = study.run(launcher)
    except BaseException as error:
        # Whatever stopped the run, show what it had measured.
        if any(row.status == "ok" for row in study.results.rows):
            print_results(study.results, console)
        if isinstance(error, KeyboardInterrupt):
            saved = request.settings.out and study.results.rows and "resume" in SETTINGS_OF[command]
            progress.notice(
                "Interrupted." + (" Run the same command with --resume to finish." if saved else "")
            )
        raise
    if request.settings.dry_run:
        print_plan(study.planned_rows, console, results.tuning)
        return 0 if any(row.status == "ok" for row in study.planned_rows) else 1
    if results.rows:
        print_results(results, console)
        if request.settings.wandb:
            log_or_warn(results, request.settings.wandb)
    if results.tuning:  # that some set-ups fail is what a search is for
        return 0 if results.best else 1
    measured = [row for row in results.rows if row.status == "ok"]
    return 0 if measured and not any(row.failed_check for row in measured) else 1
