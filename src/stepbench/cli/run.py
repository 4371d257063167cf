"""Time and memory by phase for every variant of a grid, compared with a baseline."""

import argparse
import time

from stepbench.axes import AXES
from stepbench.cli.quiet import import_numerics_without_threads
from stepbench.core.settings import SETTINGS, flag


def add_arguments(parser: argparse.ArgumentParser) -> list[str]:
    parser.usage = "stepbench run MODEL... [axes] [settings]"
    parser.epilog = "example: stepbench run gpt2 --batch 8 --seq 512,1024 --attention eager,sdpa --out r.json"
    parser.add_argument(
        "models",
        nargs="*",
        metavar="MODEL",
        help="a preset, a Hub id, a model folder, a config.json, or file.py:function",
    )
    axes = parser.add_argument_group("axes", "Each takes a comma list. The grid is their product.")
    for name, axis in AXES.items():
        _add(axes, name, axis.metavar, axis.help, "append")
    settings = parser.add_argument_group("settings")
    for name, option in SETTINGS.items():
        _add(settings, name, option.metavar, option.help, "store")
    _add(settings, "config", "FILE.yaml", "the same keys as the flags; flags win", "store")
    return [flag(name) for name in (*AXES, *SETTINGS, "config")]


def _add(group: "argparse._ArgumentGroup", name: str, metavar: str | None, help: str, action: str) -> None:
    if metavar is None:
        group.add_argument(flag(name), action="store_true", default=None, help=help)
    else:
        group.add_argument(flag(name), action=action, metavar=metavar, help=help)


def execute(arguments: argparse.Namespace) -> int:
    started = time.monotonic()
    import_numerics_without_threads()
    from rich.console import Console

    from stepbench.report.progress import ConsoleProgress
    from stepbench.report.terminal import print_plan, print_results
    from stepbench.study.request import make_request
    from stepbench.study.runner import Study

    options = vars(arguments)
    request = make_request(options.pop("models"), options)
    console, progress = Console(highlight=False), ConsoleProgress()
    study = Study(request, progress, started)
    try:
        with progress:
            results = study.run()
    except BaseException as error:
        # Whatever stopped the run, show what it had measured.
        if any(row.status == "ok" for row in study.results.rows):
            print_results(study.results, console)
        if isinstance(error, KeyboardInterrupt):
            saved = request.settings.out and study.results.rows
            progress.notice(
                "Interrupted." + (" Run the same command with --resume to finish." if saved else "")
            )
        raise
    if request.settings.dry_run:
        print_plan(study.planned_rows, console)
        return 0
    print_results(results, console)
    measured = [row for row in results.rows if row.status == "ok"]
    return 0 if measured and not any(row.failed_check for row in measured) else 1
