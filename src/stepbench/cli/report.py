"""Saved results as an HTML page, Markdown or CSV, or in the terminal again."""

import argparse
import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from stepbench.core.collector import collector_paused
from stepbench.core.errors import StepbenchError, UsageError, summary
from stepbench.core.settings import SETTINGS

if TYPE_CHECKING:
    from stepbench.core.results import Results
    from stepbench.report.outline import Report
    from stepbench.study.out_file import OutFile


def add_arguments(parser: argparse.ArgumentParser) -> list[str]:
    parser.usage = "stepbench report FILE... [--out FILE.html|.md|.csv] [--wandb PROJECT]"
    parser.epilog = "example: stepbench report r.json --out r.html"
    parser.add_argument("files", nargs="*", metavar="FILE", help="results that a command's --out saved")
    parser.add_argument("--out", metavar="FILE", help="its ending gives the form (default: print the tables)")
    parser.add_argument("--wandb", metavar="PROJECT", help="log each file as a run in Weights & Biases")
    return ["--out", "--wandb"]


def execute(arguments: argparse.Namespace) -> int:
    from stepbench.core.store import load
    from stepbench.report.wandb_log import log_or_warn, require_wandb

    if not arguments.files:
        raise UsageError("name a results file, as in `stepbench report r.json --out r.html`.")
    path = None if arguments.out is None else SETTINGS["out"].parse(arguments.out)
    out = _destination(path, arguments.files) if path else None
    project = None if arguments.wandb is None else SETTINGS["wandb"].parse(arguments.wandb)
    if project:
        require_wandb()
    with collector_paused():
        saved = {file: load(file) for file in arguments.files}
        if path and out:
            out.put(_text(saved, path.suffix.lower()))
        else:
            _print(saved)
    logged = [log_or_warn(results, project) for results in saved.values() if project]
    return 0 if all(logged) else 1


def _forms() -> dict[str, Callable[[Sequence["Report"]], str]]:
    from stepbench.report.csv_text import csv_text
    from stepbench.report.markdown import markdown
    from stepbench.report.page.html import page

    return {".html": page, ".htm": page, ".md": markdown, ".markdown": markdown, ".csv": csv_text}


def _destination(out: Path, files: Sequence[str]) -> "OutFile":
    from stepbench.report.labels import tell
    from stepbench.study.out_file import OutFile

    for file in files:
        with contextlib.suppress(OSError):
            if out.samefile(file):
                raise UsageError(f"--out {out} is one of the results files, which it would replace.")
    if out.suffix.lower() not in _forms():
        raise UsageError(f"--out {out}: the name must end in .html, .md or .csv, which gives the form.")
    return OutFile(out, False, tell)


def _text(saved: dict[str, "Results"], ending: str) -> str:
    from stepbench.report.outline import report_of

    # A report travels, so it has folders only where they tell the files apart.
    unique = len({Path(file).name for file in saved}) == len(saved)
    reports = []
    for file, results in saved.items():
        with _as_bad_input(file):
            reports.append(report_of(results, Path(file).name if unique else file))
    with _as_bad_input(" or ".join(saved)):
        return _forms()[ending](reports)


def _print(saved: dict[str, "Results"]) -> None:
    from rich.console import Console

    from stepbench.report.tables import plain
    from stepbench.report.terminal import print_results

    console = Console(highlight=False)
    for place, (file, results) in enumerate(saved.items()):
        if len(saved) > 1:
            console.print(plain("\n" * bool(place) + f"== {file}", "bold"), soft_wrap=True)
        with _as_bad_input(file):
            print_results(results, console)


@contextlib.contextmanager
def _as_bad_input(file: str) -> Iterator[None]:
    """For an edit that loading did not notice."""
    try:
        yield
    except (StepbenchError, OSError):
        raise
    except Exception as error:
        raise UsageError(
            f"cannot report {file} ({summary(error, 200)}). If stepbench wrote it and it is unedited, "
            "this is a bug in stepbench."
        ) from error
