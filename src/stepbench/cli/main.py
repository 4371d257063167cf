"""The entry point. Commands import what they need when they run, so that --help is quick."""

import argparse
import errno
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from stepbench.cli import diff, doctor, estimate, graph, models, optim, profile, report, run, tune, watch
from stepbench.core.errors import StepbenchError, UsageError, unknown
from stepbench.core.redaction import without_secrets
from stepbench.core.version import __version__

_COMMANDS = {
    "run": run,
    "optim": optim,
    "estimate": estimate,
    "graph": graph,
    "profile": profile,
    "watch": watch,
    "tune": tune,
    "report": report,
    "diff": diff,
    "models": models,
    "doctor": doctor,
}
_BROKEN_PIPE = 128 + 13
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation would stop working when a later flag made it ambiguous.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def _parse(arguments: Sequence[str]) -> tuple[Any, argparse.Namespace]:
    top = _Parser(prog="stepbench", description="Measure and compare PyTorch training steps.")
    top.add_argument("--version", action="version", version=f"stepbench {__version__}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND")
    parsers = {
        name: commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        for name, command in _COMMANDS.items()
    }
    if not arguments or arguments[0].startswith("-"):
        top.parse_args(arguments[:1])
        top.print_help(sys.stderr)
        sys.exit(2)
    name, *rest = arguments
    if name not in _COMMANDS:
        raise unknown("command", name, _COMMANDS)
    flags = _COMMANDS[name].add_arguments(parsers[name])
    ours, passed_on = watch.split_arguments(rest) if name == "watch" else (rest, None)
    parsed, extra = parsers[name].parse_known_intermixed_args(ours)
    if extra:
        raise unknown("option", extra[0].partition("=")[0], flags, f"See `stepbench {name} --help`.")
    if passed_on is not None:
        parsed.passed_on = passed_on
    return _COMMANDS[name], parsed


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    # Set outright, since a shell starts background jobs with SIGINT ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        command, parsed = _parse(sys.argv[1:] if arguments is None else arguments)
        status: int = command.execute(parsed)
    except StepbenchError as error:
        return _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        what = error.filename or "a temporary file or the output"
        return _fail(f"cannot write {what}: {error.strerror}.", 1)
    return status


def _fail(message: str, status: int) -> int:
    from stepbench.report.labels import printable

    print(f"stepbench: error: {printable(without_secrets(message))}", file=sys.stderr)
    return status
